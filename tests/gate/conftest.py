import json
from pathlib import Path

import gate_models
import pytest

DEFAULTS = "[defaults]\nrandom_weights = true\ninput_shapes = [2, 3, 8, 8]\nformats = []\nload_bundle = false\n"


@pytest.fixture
def zoo(cli):
    """Writes zoo.toml. Each argument is a factory of gate_models, with more lines for its table after a semicolon."""
    Path("nets.py").write_text(Path(gate_models.__file__).read_text())

    def write(*models):
        tables = [model.split("; ") for model in models]
        texts = ["\n".join(["[[model]]", f'name = "nets.py:{name}"', *lines, ""]) for name, *lines in tables]
        Path("zoo.toml").write_text("\n".join([DEFAULTS, *texts]))

    return write


@pytest.fixture
def gate(cli):
    """Runs the gate on zoo.toml, and returns the JSON of its entries by factory name."""

    def run(options="", status=0):
        document = json.loads(cli(f"gate zoo.toml --json {options}", status).stdout)
        assert document["passed"] == (status == 0)
        return {entry["id"].removeprefix("nets.py:").replace(" cpu", ""): entry for entry in document["entries"]}

    return run

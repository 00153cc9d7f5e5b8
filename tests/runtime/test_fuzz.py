"""`make test-asan` sets NORMOPT_FUZZ_ROUNDS. NORMOPT_FUZZ_SEEDS names a folder with more files to start from."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from runtime.cases import CASES, make

from normopt_runtime import kernels


@pytest.fixture(scope="module")
def seeds(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeds")
    for name in CASES:
        table, _ = make(name)
        for view in (*table.table["inputs"], *table.table["outputs"]):
            view[1] = view[1].replace("bfloat16", "int16")  # which numpy has
        table.write(folder / f"{name}.normopt", metadata={"labels": ["cat"], "preprocessing": {"mean": [0.5]}})
    return folder


@pytest.mark.parametrize("instruction_set", kernels.runnable())
def test_no_mutant_crashes(seeds, tmp_path, instruction_set):
    rounds, mutant = int(os.environ.get("NORMOPT_FUZZ_ROUNDS", 1500)), tmp_path / "mutant"
    folders = filter(None, [seeds, os.environ.get("NORMOPT_FUZZ_SEEDS")])
    command = [sys.executable, Path(__file__).with_name("fuzz.py"), *folders, f"--rounds={rounds}", f"--keep={mutant}"]
    environment = os.environ | {"NORMOPT_INSTRUCTION_SET": instruction_set}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{mutant}, round {mutant.with_suffix('.round').read_text()}:\n{done.stderr}"
    outcomes = json.loads(done.stdout)
    assert min(outcomes["ran"], outcomes["bad file"]) > rounds / 10  # or the kernels would go untested

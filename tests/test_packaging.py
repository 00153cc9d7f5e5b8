import importlib.metadata
import tomllib
from pathlib import Path

import normopt

ROOT = Path(__file__).parents[1]


def test_every_package_is_listed_for_the_wheel():
    folders = [path.parent for top in ("normopt", "kernels") for path in (ROOT / top).rglob("__init__.py")]
    found = {".".join(folder.relative_to(ROOT).parts).removeprefix("normopt.") for folder in folders}
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert found | {"recipes", "sample_models"} == {name.removeprefix("normopt.") for name in listed}


def test_the_install_is_one_typed_and_licensed_package():
    installed = importlib.metadata.distribution("normopt")
    assert installed.read_text("top_level.txt").split() == ["normopt"]
    assert installed.metadata["License-Expression"] == "MIT"
    assert (Path(normopt.__file__).parent / "py.typed").exists()

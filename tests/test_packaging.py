import ast
import importlib.metadata
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

from packaging.markers import Marker

import normopt

ROOT = Path(__file__).parents[1]


def test_every_package_is_listed_for_the_wheel():
    folders = [
        path.parent for top in ("normopt", "normopt_runtime", "kernels") for path in (ROOT / top).rglob("__init__.py")
    ]
    found = {".".join(folder.relative_to(ROOT).parts).removeprefix("normopt.") for folder in folders}
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    assert found | {"recipes", "sample_models"} == {name.removeprefix("normopt.") for name in listed}


def test_the_install_is_typed_and_licensed():
    installed = importlib.metadata.distribution("normopt")
    assert installed.read_text("top_level.txt").split() == ["normopt", "normopt_runtime"]
    assert installed.metadata["License-Expression"] == "MIT"
    assert (Path(normopt.__file__).parent / "py.typed").exists()


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [names for extra, names in project["optional-dependencies"].items() if extra not in ("test", "dev")]
    declared = {re.match(r"[\w-]+", name)[0] for names in (project["dependencies"], *extras) for name in names}
    imported = set()
    for path in (path for top in ("normopt", "kernels", "sample_models") for path in (ROOT / top).rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom) and not getattr(node, "level", 0):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported |= {name.partition(".")[0] for name in names}
    distributions = {"PIL": "pillow", "distributed": "dask", "torch_xla": "torch-xla", "yaml": "pyyaml"}
    assert {
        distributions.get(name, name) for name in imported - sys.stdlib_module_names - {"normopt", "normopt_runtime"}
    } <= declared


def test_an_extra_that_cannot_be_had_costs_one_line_and_stops_nothing(monkeypatch, capsys):
    def pip(command, **_):
        absent = any(word.startswith("libtpu") for word in command)
        return subprocess.CompletedProcess(command, absent, "", "ERROR: No libtpu\nERROR: ResolutionImpossible\n")

    monkeypatch.setattr(subprocess, "run", pip)
    monkeypatch.setattr(Marker, "evaluate", lambda *_: True)
    runpy.run_path(str(ROOT / ".ci/extras.py"))["main"](["xla", "tpu-compiler", "dask"])
    assert capsys.readouterr() == (
        "xla\ndask\n",
        "Going on without the optional tpu-compiler, which pip cannot get: No libtpu\n",
    )


def test_an_extra_for_another_system_is_not_called_whole(monkeypatch, capsys):
    monkeypatch.setattr(Marker, "evaluate", lambda *_: False)
    runpy.run_path(str(ROOT / ".ci/extras.py"))["main"](["xla"])
    assert capsys.readouterr() == ("", "Going on without the optional xla, which is not for this system or Python\n")


def test_both_wheels_have_one_version():
    projects = (tomllib.loads((folder / "pyproject.toml").read_text()) for folder in (ROOT, ROOT / "wheels/runtime"))
    assert {project["project"]["version"] for project in projects} == {normopt.__version__}

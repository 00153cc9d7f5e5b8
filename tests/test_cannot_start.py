"""Where normopt cannot work, it says so at once."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

FAULTS = {
    "sys.platform = 'win32'; sys.modules['fcntl'] = None": "normopt needs Linux. On Windows, install it in WSL 2.\n",
    "sys.modules['normopt_runtime'] = None": "`pip uninstall normopt_runtime`. Reinstall normopt.\n",
}
pytestmark = pytest.mark.parametrize(("fault", "message"), FAULTS.items(), ids=["windows", "no runtime"])


@pytest.fixture
def python(fault, tmp_path):
    # The standard library is imported first, since it would believe the pretence.
    (tmp_path / "sitecustomize.py").write_text(f"import ctypes, difflib, importlib.abc, pathlib, sys\n{fault}\n")
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, sys.path)])}
    return lambda *words: subprocess.run(
        [sys.executable, *words], cwd=tmp_path, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("command", [[Path(sys.executable).with_name("normopt")], ["-m", "normopt"]])
def test_the_command_prints_one_line(python, command, message):
    done = python(*command, "convert", "resnet18")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (1, "", 1) and done.stderr.endswith(message)


def test_a_program_can_catch_the_failed_import(python, message):
    assert python("-c", "try: import normopt\nexcept ImportError as error: print(error)").stdout.endswith(message)

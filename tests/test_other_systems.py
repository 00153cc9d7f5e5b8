"""Off Linux, normopt says so at once."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

MESSAGE = "normopt needs Linux. Use WSL 2 on Windows, or a Linux container on macOS.\n"
# The standard library is imported first, since it would believe the pretence.
PRETENCE = "import ctypes, difflib, importlib.abc, pathlib, sys\nsys.platform = {!r}\nsys.modules['fcntl'] = None\n"


@pytest.fixture(params=["win32", "darwin"])
def python(request, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PRETENCE.format(request.param))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, sys.path)])}
    return lambda *words: subprocess.run(
        [sys.executable, *words], cwd=tmp_path, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("command", [[Path(sys.executable).with_name("normopt")], ["-m", "normopt"]])
def test_the_command_prints_one_line(python, command):
    done = python(*command, "convert", "resnet18")
    assert (done.returncode, done.stdout, done.stderr) == (1, "", MESSAGE)


def test_a_program_can_catch_the_failed_import(python):
    assert python("-c", "try: import normopt\nexcept ImportError as error: print(error)").stdout == MESSAGE

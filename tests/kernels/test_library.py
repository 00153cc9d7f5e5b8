"""What wheels/library.py tells ninja to do. Nothing is compiled."""

import importlib.util
import os
import re
import shlex
import subprocess
import sysconfig
from pathlib import Path

import pytest


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """Gives the words of the command for a target."""
    spec = importlib.util.spec_from_file_location("library", Path(__file__).parents[2] / "wheels" / "library.py")
    library = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(library)
    library.ROOT = tmp_path / "a böse checkout"
    for folder, status in ("pip", 7), ("environment", 8):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "ninja").write_text(f"#!/bin/sh\nexit {status}\n")
        (tmp_path / folder / "ninja").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "pip"), prepend=os.pathsep)
    monkeypatch.setattr(sysconfig, "get_path", lambda _: str(tmp_path / "environment"))
    monkeypatch.delenv("NORMOPT_SANITIZE", raising=False)

    def command(target, **options):
        with pytest.raises(subprocess.CalledProcessError) as raised:
            library.build(tmp_path, **options)
        assert raised.value.returncode == 7  # the ninja that pip has put first in PATH
        text = (raised.value.cmd[2] / "build.ninja").read_text()
        rule, flags = re.search(rf"^build {target}: (\w+) .*\n  flags = (.*)", text, re.MULTILINE).groups()
        values = dict(re.findall(r"^(\w+) = (.*)", text, re.MULTILINE), flags=flags)
        line = re.search(rf"rule {rule}\n.*\n  command = (.*)", text)[1]
        return shlex.split(re.sub(r"\$(\w+)", lambda name: values.get(name[1], ""), line))

    return command


def test_the_environment_cannot_make_the_kernels_slow_or_inexact(commands, monkeypatch):
    monkeypatch.setenv("CXXFLAGS", "-O0 -ffast-math\n-DOWN")
    words = commands("portable.h.gch")
    probe = [*words[: words.index("-x")], "-dM", "-E", "-x", "c++", os.devnull]
    macros = set(subprocess.check_output(probe, text=True).replace("#define ", "").splitlines())
    assert {"OWN 1", "__OPTIMIZE__ 1", "__FINITE_MATH_ONLY__ 0"} <= macros and "__FAST_MATH__ 1" not in macros


def test_the_library_and_the_extension_share_one_unwinder(commands, monkeypatch):
    static = {"-static-libstdc++", "-static-libgcc"}
    monkeypatch.setenv("LDFLAGS", " ".join([*static, "-s"]))
    assert static < set(commands("libnormopt.so", extension=False))
    for target in "libnormopt.so", "_binding.abi3.so":
        assert {*static, "-s"} & set(commands(target)) == {"-s"}

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from normopt import kernels

ROOT = Path(__file__).parents[2]


def test_every_build_that_the_processor_supports_is_installed():
    # The kernels are optional, so a compile error would otherwise show only as fewer tests.
    expected = ["neon", "portable"] if platform.machine() == "aarch64" else ["portable"]
    if platform.machine() == "x86_64" and "ATEN_CPU_CAPABILITY" not in os.environ:
        expected = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(torch.backends.cpu.get_cpu_capability(), [])
        expected.append("portable")
    assert kernels.runnable()[-len(expected) :] == expected
    assert [kernels.load(name).INSTRUCTION_SET for name in expected] == expected
    assert kernels.load() is kernels.load(kernels.runnable()[0])


def test_an_unknown_instruction_set_lists_the_choices():
    with pytest.raises(ImportError, match=r"choose from .*portable"):
        kernels.load("sse9")


def test_the_binding_rejects_wrong_arguments():
    with pytest.raises(TypeError, match="expected 10 arguments"):
        kernels.load().renorm(0)
    with pytest.raises(TypeError):
        kernels.load().renorm(*["text"] * 10)


def test_the_runtime_of_another_version_is_not_trusted(monkeypatch):
    monkeypatch.setattr(kernels.builds.binding(), "STAMP", "another")
    kernels._require_own_library.cache_clear()
    with pytest.raises(ImportError, match="pip uninstall normopt_runtime"):
        kernels.load()


def test_without_a_compiler_the_package_builds_and_runs_on_the_reference(tmp_path):
    source, built = tmp_path / "source", tmp_path / "built"
    for name in ("normopt", "normopt_runtime", "kernels", "recipes", "sample_models", "wheels"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    missing = str(tmp_path / "no-compiler")
    environment = {**os.environ, "CC": missing, "CXX": missing, "PYTHONPATH": str(built)}
    build = [sys.executable, "setup.py", "--quiet", "build", "--build-lib", str(built)]
    subprocess.run(build, cwd=source, env=environment, check=True)

    program = """
import sys
# An editable install's finder would supply the missing extensions.
sys.meta_path[:] = [finder for finder in sys.meta_path if "editable" not in repr(finder)]
import torch
from normopt import ops
print(ops.native_status().available, ops.std(torch.tensor([1.0, 2.0, 3.0])).item())
try:
    ops.use_backend("native").__enter__()
except ops.BackendError as error:
    print(error)
"""
    output = subprocess.check_output([sys.executable, "-P", "-c", program], env=environment, text=True)
    assert output.splitlines() == [
        "False 1.0",
        "the CPU kernels were not built; on Linux, install g++ and Python's headers, then reinstall normopt "
        "(with -v, pip shows what fails)",
    ]

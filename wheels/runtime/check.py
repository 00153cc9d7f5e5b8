"""Checks a wheel of normopt_runtime, in an environment that has it installed. Takes the wheel's path."""

import importlib.metadata
import os
import sys
from pathlib import Path

import numpy as np

import normopt_runtime
from normopt_runtime import kernels

SAMPLE = Path(__file__).parents[2] / "tests" / "runtime" / "version_1"

wheel = Path(sys.argv[1])
assert "-cp311-abi3-manylinux" in wheel.name and wheel.stat().st_size < 10_000_000
assert [name.partition(">")[0] for name in importlib.metadata.requires("normopt_runtime") or ()] == ["numpy"]
assert Path(normopt_runtime.__file__).is_relative_to(sys.prefix)
assert "portable" in kernels.runnable()

expected = np.load(SAMPLE / "expected.npz")
for os.environ["NORMOPT_INSTRUCTION_SET"] in kernels.runnable():
    model = normopt_runtime.load(SAMPLE)
    for actual, name in zip(model(expected["image"]), ("features", "scores"), strict=True):
        np.testing.assert_allclose(actual, expected[name], atol=3e-5)
print(f"{wheel.name} works on Python {sys.version.split()[0]}, with {', '.join(kernels.runnable())}")

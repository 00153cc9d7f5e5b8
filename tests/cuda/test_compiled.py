"""Tier 2: the kernels compile for A100 and H100, and the code is what a memory-bound kernel needs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton", reason="Triton is not installed; torch has none for this platform")

# These read a few numbers for each slice, and no tensor.
MERGES = {"moments_merge", "renorm_merge"}
WRITE_A_TENSOR = {"normalize_tiles", "standardize_whole", "backward_tiles", "pool_windows", "pool_gather"}
WRITE_A_TENSOR |= {"pointwise_tiles", "convolution_tiles", "window_strips", "layer_norm_rows"}
# Several threads sum each window, so none has 16 bytes to store. It writes about 1% of what it reads.
SHARED_WINDOWS = "uneven pooling", "pool_windows"


def launched_kernels():
    """Every kernel that the source passes to `launch`."""
    from normopt.kernels import cuda

    source = "".join(path.read_text() for path in Path(cuda.__file__).parent.glob("*.py"))
    return set(re.findall(r"\blaunch\(\s*(\w+),", source)) - {"kernel"}


def test_every_kernel_compiles_well():
    # One test, so that parallel workers do not each compile everything.
    command = [sys.executable, str(Path(__file__).with_name("compiling.py"))]
    command += ["--all"] if os.environ.get("NORMOPT_THOROUGH") else []
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    found = json.loads(done.stdout)

    expected = {(kernel, architecture) for kernel in launched_kernels() for architecture in (80, 90)}
    assert {(row["kernel"], row["architecture"]) for row in found["kernels"]} == expected
    for row in found["kernels"]:
        assert row["registers"] > 0, row
        assert row["spilled_bytes"] == row["atomics"] == row["half_arithmetic"] == 0, row
        assert bool(row["tensor_cores"]) == (row["kernel"] == "convolution_tiles" and "16" in row["dtype"]), row
        if row["kernel"] not in MERGES and not row["call"].startswith("unaligned"):
            assert row["wide_loads"], row
            if (row["call"], row["kernel"]) != SHARED_WINDOWS:
                assert row["wide_stores"] or row["kernel"] not in WRITE_A_TENSOR, row
    assert found["relaunches"] == {"same": True, "launches": 8, "compilations": 4}

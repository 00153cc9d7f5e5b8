"""Compiles, without a GPU, the kernels that real calls launch, and prints what is in each as JSON.

It needs a process of its own, in which Triton does not interpret. `--all` adds every dtype, and unaligned input.
"""

import itertools
import json
import math
import re
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import triton
from normopt.kernels import cuda
from normopt.kernels.cuda import launching
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import get_cache_manager

from normopt import ops
from normopt.ops.triton import bias_act_, guards

ARCHITECTURES = (80, 90)
NCHW, NHWC = torch.contiguous_format, torch.channels_last


class Driver:
    """All that Triton asks of a GPU. Each architecture is a device, with its own cache. Launches are only noted."""

    def __init__(self):
        self.architecture = None
        self.launches = []
        self.utils = self

    def get_current_device(self):
        return self.architecture

    def get_current_stream(self, device):
        return 7

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": 163 * 1024}

    def load_binary(self, name, cubin, shared, device):
        return None, cubin, 0, 0, 1024  # the module, the function, registers, spills, and the most threads

    def launcher_cls(self, source, metadata):
        ptx = Path(get_cache_manager(metadata.hash).get_file(f"{metadata.name}.ptx")).read_text()

        def note(x, y, z, stream, cubin, packed, launch_metadata, enter, leave, *arguments):
            passed = [a.data_ptr() if isinstance(a, torch.Tensor) else a for a in arguments]
            self.launches.append(Launch(metadata.name, cubin, ptx, (x, y, z), stream, passed))

        return note


class Launch(NamedTuple):
    kernel: str
    cubin: bytes
    ptx: str
    grid: tuple
    stream: int
    arguments: list


def with_backward(function, *inputs):
    y = function(*(x.requires_grad_() for x in inputs))
    torch.autograd.grad(y, inputs, torch.empty_like(y))


def training_step(empty, layout, act, shape=(16, 256, 56, 56)):
    def step(x, residual, weight, bias):
        return ops.batch_norm_act(x, *torch.ones(2, shape[1]), weight, bias, True, residual=residual, act=act)

    with_backward(step, *(empty(shape, memory_format=layout) for _ in "xr"), *(torch.empty(shape[1]) for _ in "wb"))


def pooling(empty, layout, size, shape=(16, 256, 64, 64)):
    with_backward(partial(ops.adaptive_avg_pool2d, output_size=size), empty(shape, memory_format=layout))


def epilogue(empty, rows, columns, formula="add 0 1,add 3 2,gelu 4"):
    """With a bias and a residual."""
    tensors = empty(rows, columns), empty(columns), empty(rows, columns)
    align, down = math.gcd(columns, 16 // tensors[0].itemsize), ((columns,), (), (columns,))
    return cuda.Epilogue(rows, columns, tensors, (), down, ((1,),) * 3, (), formula, (align,) * 4)


def sweep(channels, window, side=56):
    pitches = side * side * channels, side * channels, channels
    return cuda.Sweep(side, side, *pitches, side, side, 1, 1, *[window // 2] * 2, 1, 1, window, window)


def convolution(empty, inputs, outputs, window, batch=16):
    x, weight = empty(batch, 56, 56, inputs), empty(outputs, window, window, inputs)
    for tile in cuda.tiles_for(batch * 56 * 56, inputs, outputs, 1, window**2, x.itemsize):
        cuda.convolution(x, weight, sweep(inputs, window), tile, epilogue(empty, batch * 56 * 56, outputs))


def windows(empty, kind, strip):
    weight = empty(96, 5, 5) if kind == "weighted" else None
    cuda.windows(empty(1, 56, 56, 96), weight, kind, sweep(96, 5), strip, epilogue(empty, 56 * 56, 96))


# Each makes its tensors with `empty`, which has the dtype. Nothing runs, so their memory is never touched.
EVERY_KERNEL = {
    "std of rows": (torch.float32, lambda empty: ops.std(empty(4096, 4096), 1)),
    "training step NHWC": (torch.float16, lambda empty: training_step(empty, NHWC, "relu")),
    "standardize_weight": (torch.bfloat16, lambda empty: ops.standardize_weight(empty(1536, 768))),
    "pooling": (torch.float16, lambda empty: pooling(empty, NHWC, 32)),
    "renorm": (torch.float32, lambda empty: ops.renorm(empty(8, 1 << 20), 2, 0, 1)),
    "formula": (torch.float16, lambda empty: cuda.pointwise(epilogue(empty, 50000, 72, "mul 1 2,tanh 3,div 4 1"))),
    "convolution": (torch.float16, lambda empty: convolution(empty, 72, 24, 3)),
    "max pooling": (torch.bfloat16, lambda empty: windows(empty, "max", cuda.Strip(1, 8))),
    "layer norm": (
        torch.float16,
        lambda empty: cuda.layer_norm(empty(4096, 96), 96, 0.1, True, epilogue(empty, 4096, 96)),
    ),
}
MORE = {
    "1x1 convolution": lambda empty: convolution(empty, 256, 512, 1),
    "wide convolution": lambda empty: convolution(empty, 128, 128, 3),
    "small convolution": lambda empty: convolution(empty, 256, 256, 3, batch=1),
    "unaligned convolution": lambda empty: convolution(empty, 3, 64, 7),
    "depthwise convolution": lambda empty: windows(empty, "weighted", cuda.Strip(4, 8)),
    "average pooling": lambda empty: windows(empty, "padded mean", cuda.Strip(1, 8)),
    "std of all": lambda empty: ops.std(empty(10**8)),
    "std of columns": lambda empty: ops.var_mean(empty(10000, 10000), 0),
    "std of short rows": lambda empty: ops.var(empty(10**5, 96), 1),
    "training step NCHW": lambda empty: training_step(empty, NCHW, "gelu"),
    "training step 24 channels": lambda empty: training_step(empty, NHWC, "silu", (32, 24, 56, 56)),
    "inference": lambda empty: ops.batch_norm_act(
        empty(32, 512, 28, 28, memory_format=NHWC), *empty(4, 512), act="hardswish"
    ),
    "epilogue": lambda empty: bias_act_(
        empty(32, 256, 56, 56, memory_format=NHWC), empty(256), empty(32, 256, 56, 56, memory_format=NHWC), "relu6"
    ),
    "group norm": lambda empty: with_backward(
        lambda x, weight: ops.group_norm_act(x, 32, weight, act="relu"),
        empty(8, 256, 56, 56, memory_format=NHWC),
        empty(256),
    ),
    "standardize_weight with backward": lambda empty: with_backward(
        ops.standardize_weight, empty(1536, 128, 3, 3), empty(1536)
    ),
    "uneven pooling": lambda empty: pooling(empty, NHWC, 7),
    "global pooling": lambda empty: pooling(empty, NHWC, 1),
    "renorm of columns": lambda empty: ops.renorm(empty(2048, 64), 3, 1, 1),
    "renorm by maximum": lambda empty: ops.renorm(empty(4096, 4096), float("inf"), 0, 1),
    "unaligned training step": lambda empty: training_step(empty, NCHW, "gelu", (64, 2047, 7, 7)),
    "unaligned training step NHWC": lambda empty: training_step(empty, NHWC, "silu", (64, 67, 31, 31)),
    "unaligned pooling": lambda empty: pooling(empty, NCHW, 7),
    "unaligned pooling NHWC": lambda empty: pooling(empty, NHWC, 5, (16, 67, 31, 33)),
    "unaligned renorm": lambda empty: ops.renorm(empty(50, 51, 49), 2.5, 2, 1),
}


def describe(launch):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(launch.cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = dict(re.findall(r"(\w+):(\d+)", subprocess.check_output(command, text=True)))
    ptx = launch.ptx

    def wide(instruction):
        return len(re.findall(rf"\b{instruction}\.global\S*\.(?:v4\.\w32|v2\.\w64)", ptx))

    return {
        "kernel": launch.kernel,
        "architecture": int(re.search(r"\.target sm_(\d+)", ptx)[1]),
        "registers": int(usage["REG"]),
        "spilled_bytes": int(usage["STACK"]) + int(usage["LOCAL"]),
        "wide_loads": wide("ld") + len(re.findall(r"\bcp\.async\.cg\.shared\.global", ptx)),
        "tensor_cores": len(re.findall(r"\b(?:wg)?mma(?:\.mma_async)?\.sync", ptx)),
        "wide_stores": wide("st"),
        "atomics": len(re.findall(r"\b(?:atom|red)\.", ptx)),
        "half_arithmetic": len(re.findall(r"\b(?:add|sub|mul|fma|max|min)(?:\.\w+)*\.b?f16", ptx)),
    }


def pretend():
    """From here on, a launch on CPU tensors compiles for `driver.architecture` and runs nothing."""
    driver = Driver()
    triton.runtime.driver.set_active(driver)
    guards.why_not_on = lambda device: None
    return driver


def relaunches(driver):
    """Whether a launch from normopt's own cache is the one that Triton makes, also for a neighbouring call."""
    memory = torch.empty(2 * 64 * 4 + 8)
    aligned, shifted = (memory[start:][:512].view(2, 64, 4) for start in (0, 1))
    calls = [partial(bias_act_, x, None, None, "relu") for x in (aligned, shifted, aligned[:1], aligned.bfloat16())]

    def launches(forget):
        driver.launches.clear()
        for call in calls * 2:
            if forget:
                launching._launched.clear()
            call()
        return list(driver.launches)

    direct, cached = launches(forget=True), launches(forget=False)
    return {"same": direct == cached, "launches": len(cached), "compilations": len({one.cubin for one in cached})}


def main(everything):
    calls = [(name, dtype, call) for name, (dtype, call) in EVERY_KERNEL.items()]
    if everything:
        every = {name: call for name, _, call in calls} | MORE
        dtypes = torch.float32, torch.float16, torch.bfloat16
        calls = [(name, dtype, call) for (name, call), dtype in itertools.product(every.items(), dtypes)]
    driver, rows = pretend(), []
    for architecture, (name, dtype, call) in itertools.product(ARCHITECTURES, calls):
        driver.architecture = architecture
        driver.launches.clear()
        launching._launched.clear()  # to it, the CPU is one device
        with ops.use_backend("triton"):
            call(partial(torch.empty, dtype=dtype))
        rows += [{"call": name, "dtype": str(dtype), **describe(launch)} for launch in driver.launches]
    print(json.dumps({"kernels": rows, "relaunches": relaunches(driver)}))


if __name__ == "__main__":
    main("--all" in sys.argv)

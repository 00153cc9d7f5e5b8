"""Where the Triton kernels run in this test run: in the interpreter, or on a GPU under `make test-gpu`."""

import os

import pytest
import torch
from gpu import emulation

from normopt import ops

ON_GPU = os.environ.get("TRITON_INTERPRET") == "0"
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
THOROUGH = bool(os.environ.get("NORMOPT_THOROUGH"))

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU: make test-gpu")
large = pytest.mark.skipif(not (ON_GPU or THOROUGH), reason="slow to interpret: make test-gpu, or make test-cuda")


def prepare(monkeypatch):
    if reason := ops.triton_status().reason:
        (pytest.fail if ON_GPU or "not installed" not in reason else pytest.skip)(reason)
    if not ON_GPU:
        emulation.watch(monkeypatch)


class Move(torch.autograd.Function):
    """A copy on another device with the same strides and alignment, gaps and overlaps included."""

    @staticmethod
    def forward(ctx, x, device):
        ctx.home = x.device
        memory = torch.empty(0, dtype=x.dtype, device=x.device).set_(x.untyped_storage()).to(device, copy=True)
        return memory.new_empty(0).set_(memory.untyped_storage(), x.storage_offset(), x.shape, x.stride())

    @staticmethod
    def backward(ctx, grad):
        return grad.to(ctx.home), None


def on_device(run):
    """`backend.run` for tensors on the CPU, so that the tests of the CPU kernels serve for the GPU as they are."""

    def moving(native, reference, *arguments):
        if ops.backend.chosen_backend() != "triton":
            return run(native, reference, *arguments)
        moved = [Move.apply(x, DEVICE) if type(x) is torch.Tensor else x for x in arguments]
        result = run(native, reference, *moved)
        if reference is ops.reference.batch_norm_act and arguments[5]:
            for running, updated in zip(arguments[1:3], moved[1:3], strict=True):
                if running is not None:
                    running.copy_(updated)
        return tuple(Move.apply(y, "cpu") for y in result) if isinstance(result, tuple) else Move.apply(result, "cpu")

    return moving

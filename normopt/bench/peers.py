"""What people use instead of normopt. Each takes the original and its inputs, and returns the call to time."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normopt import trees
from normopt.formats import onnx
from normopt.graph.modules import duplicate

Call = Callable[[], Any]


def _jit_optimize(model: nn.Module, inputs: tuple[Any, ...]) -> Call:
    optimized = torch.jit.optimize_for_inference(torch.jit.trace(model, inputs, strict=False, check_trace=False))
    return functools.partial(optimized, *inputs)


def _compile(model: nn.Module, inputs: tuple[Any, ...]) -> Call:
    from torch._inductor import config

    torch.compiler.reset()
    call = functools.partial(torch.compile(model, dynamic=False), *inputs)
    with config.patch(freezing=True):  # not an option of torch.compile, which would come too late for dynamo
        call()
    return call


def _plain_onnx(model: nn.Module, inputs: tuple[Any, ...]) -> Call:
    tensors = trees.tensors(inputs)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plain.onnx")
        torch.onnx.export(model, inputs, path, input_names=onnx.input_names(len(tensors)), dynamo=True, verbose=False)
        return functools.partial(onnx.load(path), *tensors)


PEERS: dict[str, Callable[[nn.Module, tuple[Any, ...]], Call]] = {
    "jit optimize": _jit_optimize,
    "torch.compile": _compile,
    "plain ONNX": _plain_onnx,
}


def prepare(name: str, model: nn.Module, inputs: tuple[Any, ...]) -> Call:
    """Raises whatever the peer does."""
    with torch.no_grad():
        return PEERS[name](duplicate(model), inputs)

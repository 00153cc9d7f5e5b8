"""What people use instead of normopt. Each takes the original and its inputs, and returns the call to time."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normopt import trees
from normopt.formats.onnx.runtimes import OPENVINO, load
from normopt.formats.subject import Runner
from normopt.graph.calls import split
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


def _plain_onnx(load: Callable[[Path], Runner], model: nn.Module, inputs: tuple[Any, ...]) -> Call:
    args, keywords, method = split(inputs)
    if method != "forward":
        vars(model)["forward"] = getattr(model, method)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plain.onnx")
        torch.onnx.export(model, args, path, kwargs=keywords, dynamo=True, verbose=False, external_data=False)
        call = functools.partial(load(path), *trees.tensors(inputs))
    call()
    return call


_ON_OPENVINO = f"plain ONNX on {OPENVINO.name}"
PEERS: dict[str, Callable[[nn.Module, tuple[Any, ...]], Call]] = {
    "jit optimize": _jit_optimize,
    "torch.compile": _compile,
    "plain ONNX": functools.partial(_plain_onnx, load),
    _ON_OPENVINO: functools.partial(_plain_onnx, OPENVINO.load),
}


def installed_peers() -> list[str]:
    return [name for name in PEERS if name != _ON_OPENVINO or OPENVINO.installed()]


def precision(name: str, model: nn.Module) -> str:
    """The arithmetic in which a peer runs the model. On a CPU, ONNX Runtime widens float16."""
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
    if name == _ON_OPENVINO or (name == "plain ONNX" and dtype == torch.float16):
        dtype = torch.float32
    return str(dtype).removeprefix("torch.")


def prepare(name: str, model: nn.Module, inputs: tuple[Any, ...]) -> Call:
    """Raises whatever the peer does."""
    with torch.no_grad():
        return PEERS[name](duplicate(model), inputs)

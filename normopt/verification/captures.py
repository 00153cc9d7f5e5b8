"""Sample what each module of a model returns."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from normopt import trees
from normopt.graph.calls import invoke


@dataclass(frozen=True)
class Capture:
    path: str
    call: int  # which call of the module this is
    sample: Tensor
    shape: tuple[int, ...]
    activated: bool  # whether it comes straight from an activation layer


def _sample(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Two items and four rows, borders included. Axis 2 is spatial in NCHW and in NHWC, so every channel stays."""
    x = x[: 2 if x.dim() > 2 else 8] if x.dim() > 1 else x
    for axis in range(2, x.dim() - 1):
        if (size := x.shape[axis]) > 4:
            x = x.index_select(axis, torch.tensor([0, size // 3, size // 2, size - 1], device=x.device))
    return x.to("cpu", torch.promote_types(dtype, torch.float32), copy=True)


def _is_activation(module: nn.Module) -> bool:
    home = type(module).__module__
    return home.startswith(("torch.nn.modules.activation", "timm.layers.activations")) and not module._modules


def watchable(model: Any) -> dict[str, nn.Module]:
    """The submodules that take hooks, by path."""
    if not isinstance(model, nn.Module):
        return {}
    return {path: m for path, m in model.named_modules() if path and not isinstance(m, torch.jit.ScriptModule)}


def capturing(
    paths: Collection[str], dtype: torch.dtype, arguments: bool = False, call: Callable[..., Any] = invoke
) -> Callable[..., list[Capture]]:
    """A function `(model, *inputs)` that returns the first float output of each call of these modules, in order.

    With `arguments`, it returns the first float argument instead. `dtype` is the one being judged: samples of a
    float64 run are kept no wider than it needs.
    """

    def captured(model: nn.Module, *inputs: Any) -> list[Capture]:
        captures: list[Capture] = []
        calls: Counter[str] = Counter()
        last: list[Any] = [None, None, None, False]  # containers return their last child's tensor: sample it once

        def hook(path: str, module: nn.Module, output: Any) -> None:
            x = next((t for t in trees.tensors(output) if t.is_floating_point() and t.numel()), None)
            if x is not None and x.layout == torch.strided and not x.is_nested:
                version = 0 if x.is_inference() else x._version
                if last[0] is not x or last[1] != version or x.is_inference():
                    last[:] = x, version, _sample(x, dtype), False
                last[3] = last[3] or _is_activation(module)
                captures.append(Capture(path, calls[path], last[2], tuple(x.shape), last[3]))
            calls[path] += 1

        def watch(path: str, module: nn.Module) -> Any:
            if arguments:
                return module.register_forward_pre_hook(lambda module, given: hook(path, module, given))
            return module.register_forward_hook(lambda module, _, output: hook(path, module, output))

        handles = [watch(path, module) for path, module in watchable(model).items() if path in paths]
        try:
            call(model, *inputs)
        finally:
            for handle in handles:
                handle.remove()
        return captures

    return captured

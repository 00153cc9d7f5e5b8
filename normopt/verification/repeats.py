"""Spare a model the arithmetic that it has just done, as when several entry points share one trunk."""

import contextlib
import functools
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normopt.ops import seals

_LAYERS = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d
_MOST_BYTES = 1 << 28


class _Results:
    """The last of each layer, with the contents of the input and of the weights that gave it."""

    def __init__(self) -> None:
        self._known: dict[nn.Module, tuple[Hashable, Tensor]] = {}

    def forward(self, layer: nn.Module, /, *args: Any, **keywords: Any) -> Any:
        compute = functools.partial(type(layer).forward, layer, *args, **keywords)
        tensors: list[Any] = [*args, *(x for x in layer._parameters.values() if x is not None)]
        is_plain = len(args) == 1 and all(isinstance(x, Tensor) and seals.is_plain(x) and x.is_cpu for x in tensors)
        is_pruned = "weight" in vars(layer) or "bias" in vars(layer)
        if not is_plain or is_pruned or torch.is_grad_enabled() or torch._C._is_any_autocast_enabled():
            return compute()
        settings = [repr(x) for x in vars(layer).values() if isinstance(x, int | str | tuple)]
        key = *settings, *map(seals.contents, tensors)
        if (known := self._known.get(layer)) and known[0] == key:
            return known[1].clone()
        self._known.pop(layer, None)
        y = compute()
        if y.nbytes + sum(kept.nbytes for _, kept in self._known.values()) <= _MOST_BYTES:
            self._known[layer] = key, y.clone()
        return y


@contextlib.contextmanager
def sparing_repeats(*models: nn.Module) -> Iterator[None]:
    """Within this, a convolution or Linear layer that gets the same input again returns a copy of its result."""
    results, modules = _Results(), [module for model in models for module in model.modules()]
    is_patched = any("forward" in vars(module) for module in modules)  # as by guards, which would notice
    layers = set() if is_patched else {module for module in modules if type(module) in _LAYERS}
    for layer in layers:
        vars(layer)["forward"] = functools.partial(results.forward, layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]

"""What can choose a path through a model's code, short of the data: as a value that can be looked up."""

import enum
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_VALUES = (bool, str, bytes, type(None), torch.dtype, torch.device, nn.Module)
_DEEPEST = 4


def describe(x: Any, shapes: list[Any], numbers: bool = True, depth: int = 0) -> Hashable:
    """The shapes of its tensors are added to `shapes`, as they matter only to code that reads them."""
    if isinstance(x, Tensor):
        shapes.append(x.shape)
        return x.dtype, x.device, x.dim(), x.layout is torch.strided and (x.dim() < 2 or x.stride(-1) == 1)
    if isinstance(x, _VALUES):
        return x
    kind = type(x).__qualname__  # not the class, which may not pickle
    if isinstance(x, enum.Enum | type | slice | range):
        return repr(x)
    if isinstance(x, int | float):
        return x if numbers else kind
    if depth == _DEEPEST:
        return kind
    if isinstance(x, tuple | list | set | frozenset):
        return kind, *[describe(item, shapes, numbers, depth + 1) for item in x]
    if hasattr(x, "__array_interface__"):  # NumPy's numbers and arrays
        return x.dtype, x.shape, x.tobytes() if x.size <= 16 else None
    members = x if isinstance(x, Mapping) else {} if callable(x) else getattr(x, "__dict__", {})
    described = [(key, describe(item, shapes, numbers, depth + 1)) for key, item in members.items()]
    return kind, getattr(x, "__qualname__", None), *described

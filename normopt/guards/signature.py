"""What can choose a path through a model's code, short of the data: as a value that can be looked up."""

import enum
from collections.abc import Hashable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

_VALUES = (bool, str, bytes, type(None), torch.dtype, torch.device, nn.Module)
DEEPEST = 4


def describe(x: Any, shapes: list[Any], values: bool = True, depth: int = 0) -> Hashable:
    """The shapes of its tensors are added to `shapes`, as they matter only to code that reads them.

    Without `values`, numbers and texts count by their types alone.
    """
    if isinstance(x, Tensor):
        shapes.append(x.shape)
        return x.dtype, x.device, x.dim(), x.layout is torch.strided and (x.dim() < 2 or x.stride(-1) == 1)
    if isinstance(x, str | bytes) and not values:
        return str
    if isinstance(x, _VALUES):
        return x
    kind = type(x).__qualname__  # not the class, which may not pickle
    if isinstance(x, enum.Enum | type | slice | range):
        return repr(x)
    if isinstance(x, int | float):
        return x if values else kind
    if depth == DEEPEST:
        return kind
    if isinstance(x, tuple | list | set | frozenset):
        return kind, *[describe(item, shapes, values, depth + 1) for item in x]
    if hasattr(x, "__array_interface__"):  # NumPy's numbers and arrays
        return x.dtype, x.shape, x.tobytes() if x.size <= 16 else None
    members = x if isinstance(x, Mapping) else members_of(x)
    described = [(key, describe(item, shapes, values, depth + 1)) for key, item in members.items()]
    return kind, getattr(x, "__qualname__", None), *described


def members_of(x: Any) -> dict[str, Any]:
    """An object's own `__dict__`, or else what is in its slots."""
    if callable(x) or isinstance(x, Tensor | enum.Enum | ModuleType):
        return {}
    slots = [name for kind in type(x).__mro__ for name in getattr(kind, "__slots__", ())]
    return vars(x) if hasattr(x, "__dict__") else {name: getattr(x, name, None) for name in slots}

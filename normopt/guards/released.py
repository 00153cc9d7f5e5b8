"""Open the pickles of release f282c0b, which hold that release's guards, and no recipe to convert them again with."""

import enum
from collections.abc import Hashable, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from normopt.graph.profiling import Ran
from normopt.guards.obstacles import Obstacles
from normopt.guards.premises import Premise, Premises
from normopt.guards.survey import opened, still_read


class Watch:
    """It and `Changes` only hold what was stored."""


class Changes: ...


class Children(dict[str, Any]): ...


def members(base: type) -> dict[str, Any]:
    return {}


def premises(stored: dict[str, Any]) -> Premises:
    """They take the model as it is now, but for what that release's guard would have found changed."""
    original, ledger, watch, suspects = stored["original"], stored["_ledger"], stored["_watch"], stored["_suspects"]
    original.take_snapshots()
    for (module, (table, name)), old in original._samples.items():
        x = (vars(module)[table] if table else vars(module)).get(name)
        if name in original.snapshots.get(module, {}) and not _is_alike(x, _sample(x), old):
            original.accepted[module, name] = x.detach().cpu().clone()
            original.snapshots[module][name] = torch.empty(0)
    inner, found = {*ledger.passes, *stored["_obstacles"]._bypassed}, {}
    for module, children in watch.children.items():
        kind, bakes = original.kinds.get(module, type(module)), module in ledger.recoded or module in inner
        premise = found[module] = Premise(module, kind, module in inner, module in ledger.recoded)
        premise.children, premise.hooks = children, watch._hooks[module]
        if bakes or module in suspects:
            forward = kind.forward
            premise.ran = Ran({forward.__code__: forward.__globals__} if hasattr(forward, "__globals__") else {})
            premise.holders, premise.bakes = opened(module, kind, premise.ran), bakes
            premise.live = () if module in inner else still_read(module, not ledger.recoded)
    for (module, name), old in watch._tensors.items():
        x = getattr(module, name, None)
        is_alike = isinstance(x, Tensor) and _is_alike(x, x.detach().flatten()[:: 1 + x.numel() // 4096], old)
        if module in found:
            found[module].constants[name] = x.detach().cpu().clone() if is_alike and x is not None else torch.empty(0)
    result = Premises(list(found.values()), original, Obstacles(original, ledger), inner)
    for (module, name), old in watch._described.items():
        x, shapes = vars(module).get(name, getattr(type(module), name, None)), list[Any]()
        if name != "forward" and module in found and (_describe(x, shapes), *shapes) != old:
            found[module].settings = (found[module].settings or {}) | {(module, name): "as it was converted"}
    result.forget()
    return result


def _sample(x: Tensor) -> Tensor:
    rows = x.detach().movedim(1, -1) if x.dim() == 4 else x.detach()
    return rows.flatten()[:: max(1, x.numel() // 64) | 1]


def _is_alike(x: Tensor, new: Tensor, old: Tensor) -> bool:
    casts = (old.dtype, torch.float16, torch.bfloat16) if old.is_floating_point() else (old.dtype,)
    return any(torch.equal(new.cpu(), old.cpu().to(dtype).to(x.dtype)) for dtype in casts)


def _describe(x: Any, shapes: list[Any], depth: int = 0) -> Hashable:
    """As that release described an attribute."""
    if isinstance(x, Tensor):
        shapes.append(x.shape)
        return x.dtype, x.device, x.dim(), x.layout is torch.strided and (x.dim() < 2 or x.stride(-1) == 1)
    if isinstance(x, enum.Enum | type | slice | range):
        return repr(x)
    if x is None or isinstance(x, int | float | str | bytes | torch.dtype | torch.device | nn.Module):
        return x
    kind = type(x).__qualname__
    if depth == 4:
        return kind
    if isinstance(x, tuple | list | set | frozenset):
        return kind, *[_describe(item, shapes, depth + 1) for item in x]
    if hasattr(x, "__array_interface__"):
        return x.dtype, x.shape, x.tobytes() if x.size <= 16 else None
    slots = {name: getattr(x, name, None) for base in type(x).__mro__ for name in getattr(base, "__slots__", ())}
    own = {} if callable(x) or isinstance(x, ModuleType) else getattr(x, "__dict__", slots)
    items = [(key, _describe(item, shapes, depth + 1)) for key, item in (x if isinstance(x, Mapping) else own).items()]
    return kind, getattr(x, "__qualname__", None), *items

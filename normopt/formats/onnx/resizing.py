"""Resizing with torch's own sizes and pixels.

ONNX's Resize divides by a scale where torch multiplies by its inverse, and finds the new size in 32 bits. At some
sizes it takes the neighbouring pixel, or makes another row. It is kept only where it is torch's at every size.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normopt.formats.resizing import RESIZERS, nearest_agrees

_CUBIC = -0.75
_SMALL_IMAGE = 128  # the height plus the width, up to which torch has another kernel


def stand_in(node: Any) -> Callable[..., Tensor] | None:
    if node.target not in RESIZERS:
        return None
    name, factors = node.target.__name__, node.args[-1]
    old, new = node.args[0].meta["val"].shape[2:], node.meta["val"].shape[2:]
    whole = factors is not None and all(isinstance(f, int | float) and float(f).is_integer() for f in factors)
    if "nearest_exact" in name:
        return functools.partial(_nearest, 0.5)
    if "nearest" in name:
        if whole:
            same = all(nearest_agrees(2**14, 2**14 * int(factor)) for factor in factors)
        else:
            fixed = factors is None and all(isinstance(size, int) for size in (*old, *new))
            same = fixed and all(map(nearest_agrees, old, new))
        return None if same else functools.partial(_nearest, 0.0)
    if factors is None or whole:
        return None
    if node.args[2]:  # with aligned corners, the factor only gives the size
        return functools.partial(_by_size, node.target)
    return functools.partial(_antialiased if "_aa" in name else _weighted, "cubic" in name)


def _new_sizes(x: Tensor, sizes: Any, factors: Any) -> list[Any]:
    return sizes or [math.trunc(size * factor) for size, factor in zip(x.shape[2:], factors, strict=True)]


def _by_size(resize: Any, x: Tensor, sizes: None, aligned: bool, factors: list[float]) -> Tensor:
    return resize(x, _new_sizes(x, sizes, factors), aligned, None)


def _number(value: Any, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.scalar_tensor(value, dtype=dtype)


def _step(old: Any, new: Any, factor: Any) -> Tensor:
    """From one new pixel to the next, in old pixels."""
    return _number(old) / _number(new) if factor is None else _number(1 / factor)


def _changing(x: Tensor, sizes: Any, factors: Any) -> list[tuple[int, Any, Any]]:
    """Each axis with its new size and its factor."""
    axes = zip(range(2, x.dim()), _new_sizes(x, sizes, factors), factors or [None] * len(sizes), strict=True)
    return [(axis, new, factor) for axis, new, factor in axes if factor != 1]


def _nearest(offset: float, x: Tensor, sizes: Any, factors: Any) -> Tensor:
    small = _number(sum(_new_sizes(x, sizes, factors))) <= _SMALL_IMAGE
    for axis, new, factor in reversed(_changing(x, sizes, factors)):
        old = x.shape[axis]
        step = _step(old, new, factor)
        for times in (1, 2) if factor and not offset and x.dim() == 4 else ():  # torch then disregards the factor
            step = torch.where((_number(new) == _number(old * times)) & small, 1 / times, step)
        rows = ((torch.arange(new).float() + offset) * step).long()
        x = x.index_select(axis, torch.minimum(rows, _number(old - 1, torch.int64)))
    return x


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _mixed(x: Tensor, axis: int, rows: Tensor, weights: Tensor) -> Tensor:
    """`rows` and `weights` are (tap, new pixel)."""
    inside = torch.minimum(rows.long().clamp(min=0), _number(x.shape[axis] - 1, torch.int64))
    taps = x.index_select(axis, inside.flatten()).unflatten(axis, rows.shape)
    return (taps * weights.to(x.dtype)[(..., *[None] * (x.dim() - 1 - axis))]).sum(axis)


def _weighted(cubic: bool, x: Tensor, sizes: None, _aligned: bool, factors: list[float]) -> Tensor:
    for axis, new, factor in _changing(x, sizes, factors):
        old, places = x.shape[axis], torch.arange(new).float()
        # In 64 bits and then rounded, as torch's fused multiply-add has it.
        source = ((places.double() + 0.5) * _step(old, new, factor).double() - 0.5).float()
        if not cubic:  # torch copies an axis that keeps its length
            source = torch.where(_number(old) == _number(new), places, source.clamp(min=0))
        rows = source.floor() + (torch.arange(-1, 3) if cubic else torch.arange(2)).float()[:, None]
        distance = (source - rows).abs()
        x = _mixed(x, axis, rows, _cubic(distance, _CUBIC) if cubic else 1 - distance)
    return x


def _antialiased(cubic: bool, x: Tensor, sizes: None, _aligned: bool, factors: list[float]) -> Tensor:
    for axis, new, factor in _changing(x, sizes, factors):
        old = x.shape[axis]
        step = torch.where(_number(old) == _number(new), 1.0, _step(old, new, factor))
        centres, reach = (torch.arange(new).float() + 0.5) * step, math.ceil(max(1 / factor, 1) * (2 if cubic else 1))
        rows = centres.floor() + torch.arange(-reach, reach + 1).float()[:, None]
        distance = (rows + 0.5 - centres).abs() / step.clamp(min=1)
        weights = _cubic(distance, -0.5) if cubic else (1 - distance).clamp(min=0)
        weights = torch.where((rows >= 0) & (rows < _number(old)), weights, 0)
        x = _mixed(x, axis, rows, weights / weights.sum(0))
    return x

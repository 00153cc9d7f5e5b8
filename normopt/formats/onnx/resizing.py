"""Resizing with torch's own sizes and pixels.

ONNX's Resize divides by a scale where torch multiplies by its inverse, and finds the new size in 32 bits. At some sizes it
therefore takes the neighbouring pixel, or makes another row. It is kept only where it is torch's at every size.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normopt.formats.resizing import RESIZERS, nearest_agrees

_CUBIC = -0.75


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


def _nearest(offset: float, x: Tensor, sizes: Any, factors: Any) -> Tensor:
    for axis, new in reversed(list(enumerate(_new_sizes(x, sizes, factors), 2))):
        old, places = x.shape[axis], torch.arange(new).float()
        rows = ((places + offset) * _step(old, new, factors and factors[axis - 2])).long()
        x = x.index_select(axis, torch.minimum(rows, _number(old - 1, torch.int64)))
    return x


def _cubic(distance: Tensor, a: float) -> Tensor:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    return torch.where(distance < 1, near, torch.where(distance < 2, far, 0))


def _mixed(x: Tensor, axis: int, rows: list[Tensor], weights: list[Tensor]) -> Tensor:
    last, shape = _number(x.shape[axis] - 1, torch.int64), (-1, *[1] * (x.dim() - 1 - axis))
    taps = (x.index_select(axis, torch.minimum(row.long().clamp(min=0), last)) for row in rows)
    return functools.reduce(torch.add, (tap * w.to(x.dtype).view(shape) for tap, w in zip(taps, weights, strict=True)))


def _weighted(cubic: bool, x: Tensor, sizes: None, _aligned: bool, factors: list[float]) -> Tensor:
    for axis, new in enumerate(_new_sizes(x, sizes, factors), 2):
        old, places = x.shape[axis], torch.arange(new).float()
        # In 64 bits and then rounded, as torch's fused multiply-add has it.
        source = ((places.double() + 0.5) * _step(old, new, factors[axis - 2]).double() - 0.5).float()
        if not cubic:  # torch copies an axis that keeps its length
            source = torch.where(_number(old) == _number(new), places, source.clamp(min=0))
        rows = [source.floor() + tap for tap in (range(-1, 3) if cubic else range(2))]
        distances = [(source - row).abs() for row in rows]
        x = _mixed(x, axis, rows, [_cubic(d, _CUBIC) if cubic else 1 - d for d in distances])
    return x


def _antialiased(cubic: bool, x: Tensor, sizes: None, _aligned: bool, factors: list[float]) -> Tensor:
    for axis, new in enumerate(_new_sizes(x, sizes, factors), 2):
        old, places, factor = x.shape[axis], torch.arange(new).float(), factors[axis - 2]
        centres, width = (places + 0.5) * _step(old, new, factor), max(float(np.float32(1 / factor)), 1.0)
        kept, reach = _number(old) == _number(new), math.ceil(width * (2 if cubic else 1))
        centres = torch.where(kept, places + 0.5, centres)
        rows = [centres.floor() + tap for tap in range(-reach, reach + 1)]
        weights = []
        for row in rows:
            distance = (row + 0.5 - centres).abs() / torch.where(kept, 1.0, _number(width))
            weight = _cubic(distance, -0.5) if cubic else (1 - distance).clamp(min=0)
            weights.append(torch.where((row >= 0) & (row < _number(old)), weight, 0))
        total = functools.reduce(torch.add, weights)
        x = _mixed(x, axis, rows, [weight / total for weight in weights])
    return x

"""Bicubic resizing as a weighted gather along each axis, which XLA lowers."""

import math
from typing import Any

import torch
from torch import Tensor

Taps = list[tuple[int, float]]  # the inputs of one output, with their weights


def _cubic(distance: float, a: float) -> float:
    """Keys' convolution kernel."""
    d = abs(distance)
    return ((a + 2) * d - (a + 3)) * d * d + 1 if d <= 1 else a * (((d - 5) * d + 8) * d - 4) if d < 2 else 0.0


def _plain_taps(place: int, size: int, step: float, corners: bool) -> Taps:
    centre = place * step if corners else (place + 0.5) * step - 0.5
    first = math.floor(centre) - 1
    return [(min(max(i, 0), size - 1), _cubic(centre - i, -0.75)) for i in range(first, first + 4)]


def _antialiased_taps(place: int, size: int, step: float) -> Taps:
    """As in Pillow: another kernel, widened when shrinking, and cut off at the border instead of repeating it."""
    centre, width = (place + 0.5) * step, max(step, 1.0)
    reach = range(max(int(centre - 2 * width + 0.5), 0), min(int(centre + 2 * width + 0.5), size))
    weights = [_cubic((i + 0.5 - centre) / width, -0.5) for i in reach]
    return [(i, weight / sum(weights)) for i, weight in zip(reach, weights, strict=True)]


def _resample(x: Tensor, axis: int, rows: list[Taps]) -> Tensor:
    longest = max(map(len, rows))
    taps = [tap for row in rows for tap in row + [(row[-1][0], 0.0)] * (longest - len(row))]
    index = torch.tensor([i for i, _ in taps], device=x.device)
    weights = torch.tensor([weight for _, weight in taps], device=x.device, dtype=x.dtype)
    products = x.index_select(axis, index) * weights.view(-1, *(1,) * (x.dim() - 1 - axis))
    return products.unflatten(axis, (len(rows), longest)).sum(axis + 1)


def _pair(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value] * 2


def interpolate(
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor | None:
    if mode != "bicubic" or input.dim() != 4 or not input.is_floating_point() or torch.jit.is_tracing():
        return None
    if (size is None) == (scale_factor is None) or (antialias and align_corners):
        return None
    sizes = *input.shape[2:], *_pair(size), *_pair(scale_factor)
    if any(isinstance(n, torch.SymInt | torch.SymFloat) for n in sizes):
        return None  # an export would freeze these open sizes
    factors: list[Any] = [None, None] if size is not None else _pair(scale_factor)
    counts = [int(n) for n in _pair(size)] if size is not None else []
    counts = counts or [math.floor(n * factor) for n, factor in zip(input.shape[2:], factors, strict=True)]
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    for axis, count, factor in zip((2, 3), counts, factors, strict=True):
        length = x.shape[axis]
        if antialias and count == length:
            continue
        if align_corners:
            step = (length - 1) / (count - 1) if count > 1 else 0.0
        else:
            step = length / count if factor is None or recompute_scale_factor else 1 / factor
        rows = [
            _antialiased_taps(place, length, step)
            if antialias
            else _plain_taps(place, length, step, bool(align_corners))
            for place in range(count)
        ]
        x = _resample(x, axis, rows)
    return input.clone() if x is input else x.to(input.dtype)


BICUBIC = {"interpolate": interpolate}

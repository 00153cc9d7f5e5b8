# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def"
"""`act((x - mean) / sqrt(var + eps) * weight + bias + residual)`: all the norms, and a convolution's epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activations import activate
from .launching import launch
from .moments import Results, accumulate, in_parts, publish
from .tiles import SIZES, load, place, store, tile
from .tiling import View, tiling_for


@triton.jit
def read_statistics(statistics, mean, var, eps, index, channel, live):
    """The mean's two parts and the reciprocal standard deviation: measured, or running, or those of no norm at all."""
    high = tl.zeros(channel.shape, tl.float32)
    low = high
    rstd = high + 1
    if statistics is not None:
        high = tl.load(statistics + 3 * index, live, 0.0)
        low = tl.load(statistics + 3 * index + 1, live, 0.0)
        rstd = tl.rsqrt(tl.load(statistics + 3 * index + 2, live, 0.0) + eps)
    elif mean is not None:
        high = load(mean + channel, live)
        rstd = tl.rsqrt(load(var + channel, live) + eps)
    return high, low, rstd


@triton.jit
def slice_index(item, channel, channels, group, GROUPED: tl.constexpr):
    """Which row of the statistics a channel uses."""
    return item * (channels // group) + channel.to(tl.int32) // group if GROUPED else item * channels + channel


@triton.jit
def affine(low, rstd, weight, bias, channel, live):
    """The scale and shift that follow the subtraction of the mean's high part."""
    scale = rstd
    if weight is not None:
        scale *= load(weight + channel, live)
    shift = -low * scale
    if bias is not None:
        shift += load(bias + channel, live)
    return scale, shift


@triton.jit
def _write(x, residual, y, high, scale, shift, walk, first, last, ACT: tl.constexpr):
    index = first
    while index < last:
        offsets, mask, _ = tile(walk, index)
        z = (load(x + offsets, mask) - high) * scale + shift
        if residual is not None:
            z += load(residual + offsets, mask)
        store(y + offsets, activate(z, ACT), mask)
        index += 1


@triton.jit(do_not_specialize=["group", *SIZES])
def normalize_tiles(
    x, residual, y, weight, bias, eps, ACT: tl.constexpr, statistics, mean, var, group, GROUPED: tl.constexpr,
    outer, channels, inner, steps, splits, BO: tl.constexpr, BC: tl.constexpr, BI: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    item, _, channel, live, first, last, walk = place(outer, channels, inner, steps, splits, BO, BC, BI, ALIGN)
    index = slice_index(item, channel, channels, group, GROUPED)
    high, low, rstd = read_statistics(statistics, mean, var, eps, index, channel, live)
    scale, shift = affine(low, rstd, weight, bias, channel, live)
    _write(x, residual, y, high, scale, shift, walk, first, last, ACT)


@triton.jit(do_not_specialize=SIZES)
def standardize_whole(
    x, residual, y, weight, bias, eps, ACT: tl.constexpr,
    statistics, mean, spread, factor, momentum, KIND: tl.constexpr,
    outer, channels, inner, steps, splits, BO: tl.constexpr, BC: tl.constexpr, BI: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    item, _, channel, live, first, last, walk = place(outer, channels, inner, steps, splits, BO, BC, BI, ALIGN)
    count, high, low, scatter = accumulate(x, walk, first, last)
    var = scatter / count
    publish(item * channels + channel, live, high, low, var, 1.0, statistics, mean, spread, factor, momentum, KIND)
    scale, shift = affine(low, tl.rsqrt(var + eps), weight, bias, channel, live)
    _write(x, residual, y, high, scale, shift, walk, first, last, ACT)


def normalize(
    x: Tensor, residual: Tensor | None, y: Tensor, view: View, weight: Tensor | None, bias: Tensor | None,
    act: str | None, mean: Tensor | None = None, var: Tensor | None = None, eps: float = 0.0,
) -> None:  # fmt: skip
    """With running statistics, or with none. `y` may be `x`."""
    tiling = tiling_for(view, x.element_size(), False)
    arguments = x, residual, y, weight, bias, eps, act, None, mean, var, 1, False
    launch(normalize_tiles, tiling.programs, tiling.warps, *arguments, *tiling.arguments)


def standardize(
    x: Tensor, residual: Tensor | None, y: Tensor, view: View, weight: Tensor | None, bias: Tensor | None,
    act: str | None, mean: Tensor | None, var: Tensor | None, eps: float, momentum: float, group: int, keep: bool,
) -> Tensor | None:  # fmt: skip
    """With the statistics of each `group` channels of `x`, which are blended into `mean` and `var` if given.

    With `keep`, returns them for the backward pass.
    """
    tiling = tiling_for(view, x.element_size(), True)
    whole = tiling.splits == 1 and group == 1
    slices, count = view.batch * view.channels // group, view.outer * view.inner * group
    statistics = x.new_empty((slices, 3), dtype=torch.float32) if keep or not whole else None
    results = Results(statistics, mean, var, count / max(count - 1, 1), momentum, "running")
    arguments = x, residual, y, weight, bias, eps, act
    if whole:
        launch(standardize_whole, tiling.programs, tiling.warps, *arguments, *results, *tiling.arguments)
    else:
        in_parts(x, view, tiling, group, results)
        tiling = tiling_for(view, x.element_size(), False)
        measured = statistics, None, None, group, group > 1
        launch(normalize_tiles, tiling.programs, tiling.warps, *arguments, *measured, *tiling.arguments)
    return statistics

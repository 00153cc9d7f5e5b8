# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def"
"""`act((x - mean) / sqrt(var + eps) * weight + bias + residual)`: all the norms, and a convolution's epilogue."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .activations import activate
from .launching import launch
from .moments import REGISTERS, Results, accumulate, measure, narrowed, publish, reciprocal_std
from .tiles import SIZES, STAGES, bound, load, place, store, tile
from .tiling import MULTIPROCESSORS, View, tiling_for, tiling_whole


@triton.jit
def read_statistics(statistics, mean, var, eps, index, channel, live):
    """The mean's two parts and the reciprocal standard deviation: measured, or running, or those of no norm at all."""
    high = tl.zeros(channel.shape, tl.float32)
    low = high
    rstd = high + 1
    if statistics is not None:
        high = tl.load(statistics + 3 * index, live, 0.0)
        low = tl.load(statistics + 3 * index + 1, live, 0.0)
        rstd = tl.load(statistics + 3 * index + 2, live, 0.0)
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
def _write(x, residual, y, high, scale, shift, walk, first, last, ACT: tl.constexpr, AHEAD: tl.constexpr):
    for index in tl.range(bound(first), bound(last), num_stages=AHEAD):
        offsets, mask, _ = tile(walk, index)
        z = (load(x + offsets, mask) - high) * scale + shift
        if residual is not None:
            z += load(residual + offsets, mask)
        store(y + offsets, activate(z, ACT), mask)


@triton.jit(do_not_specialize=["group", *SIZES])
def normalize_tiles(
    x, residual, y, weight, bias, eps, ACT: tl.constexpr, statistics, mean, var, group, GROUPED: tl.constexpr,
    outer, channels, inner, steps, splits, BO: tl.constexpr, BC: tl.constexpr, BI: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    item, _, channel, live, first, last, walk = place(outer, channels, inner, steps, splits, BO, BC, BI, ALIGN)
    index = slice_index(item, channel, channels, group, GROUPED)
    high, low, rstd = read_statistics(statistics, mean, var, eps, index, channel, live)
    scale, shift = affine(low, rstd, weight, bias, channel, live)
    _write(x, residual, y, high, scale, shift, walk, first, last, ACT, 1)


@triton.jit
def _group_mean(values, GROUP: tl.constexpr):
    """Each channel gets that of its group. Not for a loop, where Triton would give each thread a copy of the tile."""
    groups = tl.reshape(values, (values.shape[1] // GROUP, GROUP))
    return tl.reshape(tl.broadcast_to(tl.sum(groups, 1, keep_dims=True) * (1 / GROUP), groups.shape), values.shape)


@triton.jit(do_not_specialize=SIZES)
def standardize_whole(
    x, residual, y, weight, bias, ACT: tl.constexpr, GROUP: tl.constexpr,
    statistics, mean, spread, factor, momentum, eps, KIND: tl.constexpr,
    outer, channels, inner, steps, splits, BO: tl.constexpr, BC: tl.constexpr, BI: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    item, _, channel, live, first, last, walk = place(outer, channels, inner, steps, splits, BO, BC, BI, ALIGN)
    count, high, low, scatter, unit = accumulate(x, walk, first, last, KIND)
    var = scatter / count
    if GROUP > 1:
        own, units = high.to(tl.float64) + low.to(tl.float64), unit.to(tl.float64)
        common = _group_mean(own, GROUP)
        pooled = _group_mean(var.to(tl.float64) * units * units + (own - common) * (own - common), GROUP)
        high, low, var, unit = narrowed(common, 0.0, pooled, KIND)
    index, leads = (item * channels + channel) // GROUP, live & (channel % GROUP == 0)
    publish(index, leads, high, low, var, unit, statistics, mean, spread, factor, momentum, eps, KIND)
    scale, shift = affine(low, reciprocal_std(var, unit, eps), weight, bias, channel, live)
    _write(x, residual, y, high, scale, shift, walk, first, last, ACT, STAGES)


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
    # In NCHW, a group is one long channel.
    slices, joined = (view.grouped(group), 1) if view.inner > 1 else (view, group)
    by_groups = tiling_whole(view, x.element_size(), group) if joined > 1 else None
    tiling = by_groups or tiling_for(slices, x.element_size(), True)
    whole, count = by_groups or (tiling.splits == 1 and group == 1), view.outer * view.inner * group
    statistics = x.new_empty((x.numel() // count, 3), dtype=torch.float32) if keep or not whole else None
    results = Results(statistics, mean, var, count / max(count - 1, 1), momentum, eps, "running")
    tensors = x, residual, y, weight, bias
    if whole:
        # Where strips must share a multiprocessor, the assembler's own aim is the right one.
        registers = None if by_groups and tiling.programs > MULTIPROCESSORS else REGISTERS
        arguments = *tensors, act, group, *results, *tiling.arguments
        launch(standardize_whole, tiling.programs, tiling.warps, *arguments, maxnreg=registers)
    else:
        measure(x, slices, tiling, results, joined)
        tiling = tiling_for(view, x.element_size(), False)
        measured = eps, act, statistics, None, None, group, group > 1
        launch(normalize_tiles, tiling.programs, tiling.warps, *tensors, *measured, *tiling.arguments)
    return statistics

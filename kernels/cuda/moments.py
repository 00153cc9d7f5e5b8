# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def"
"""Mean and variance in one pass over memory, without atomics, so that a result is the same from run to run.

A program sums deviations from a pivot, the mean of its first tile, in float32. Where a slice takes several programs,
a second kernel merges their parts in float64. A mean is kept as `high + low`: as one float32, a mean of 1e5 would be
off by 0.004 standard deviations of 1.

A slice whose squares leave float32 is read again, in a `unit` in which they fit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import launch
from .tiles import SIZES, STAGES, bound, load, place, store, tile, total
from .tiling import Tiling, View, merging, tiling_for, tiling_whole

# Powers of two, so that changing to them rounds nothing. Between them they reach every float32.
_LARGE_UNIT, _SMALL_UNIT = tl.constexpr(2.0**80), tl.constexpr(2.0**-90)
_LEAST_VARIANCE, _MOST_VARIANCE = tl.constexpr(2.0**-100), tl.constexpr(2.0**100)
# Left to itself, the assembler aims at the next lower step of occupancy, and spills a few to get there.
REGISTERS, _PARTS_REGISTERS = 192, 168


class Results(NamedTuple):
    """Where the moments go. Any tensor may be None."""

    statistics: Tensor | None  # float32 rows of high, low and the reciprocal standard deviation
    mean: Tensor | None
    spread: Tensor | None
    factor: float  # from the biased variance to the one in `spread`
    momentum: float
    eps: float
    kind: str  # "mean", "var", "std", or "running" to blend into `mean` and `spread`


@triton.jit
def _finite(values):
    return tl.where(tl.abs(values) < float("inf"), values, 0.0)


@triton.jit
def _unit(scatter, count, may_be_small, KIND: tl.constexpr):
    """A norm needs no small one: so small a variance vanishes beside its eps."""
    unit = tl.where(scatter < count * _MOST_VARIANCE, 1.0, _LARGE_UNIT)
    if KIND == "var" or KIND == "std":
        unit = tl.where(may_be_small & (scatter < count * _LEAST_VARIANCE), _SMALL_UNIT, unit)
    return unit


@triton.jit
def _reciprocal(unit):
    return tl.where(unit > 1, 1 / _LARGE_UNIT, tl.where(unit < 1, 1 / _SMALL_UNIT, 1.0))


@triton.jit
def _about(pivot, scale, x, walk, first, last, zeros):
    """The count, and the mean and scatter of the deviations of `x * scale` from `pivot`."""
    sums, squares, count = zeros, zeros, 0
    for index in tl.range(bound(first), bound(last), num_stages=STAGES):
        offsets, mask, more = tile(walk, index)
        deviations = tl.where(mask, load(x + offsets, mask) * scale - pivot, 0.0)
        sums += deviations
        squares += deviations * deviations
        count += more
    summed = total(sums)
    low = summed / count
    return count.to(tl.float32), low, total(squares) - summed * low


@triton.jit
def accumulate(x, walk, first, last, KIND: tl.constexpr):
    """For each channel: the count, the mean's two parts, the sum of squared deviations, and the unit of those."""
    if KIND == "mean":
        zeros = tl.zeros(tile(walk, first)[0].shape, tl.float32)
        count, mean, _ = _about(0.0, 1.0, x, walk, first, last, zeros)
        return count, tl.zeros_like(mean), mean, tl.zeros_like(mean), tl.zeros_like(mean) + 1
    else:
        return _around_a_pivot(x, walk, first, last, KIND)


@triton.jit
def _around_a_pivot(x, walk, first, last, KIND: tl.constexpr):
    offsets, mask, size = tile(walk, first)
    values, live = load(x + offsets, mask), walk[3]
    # Through one of the values, so that a constant is its own pivot. Finite, so that an infinite mean stays so.
    start = _finite(load(x + walk[0], live))
    high = _finite(start + total(tl.where(mask, values - start, 0.0)) / size)
    count, low, scatter = size.to(tl.float32), tl.zeros_like(high), tl.zeros_like(high)
    scale, turn = low + 1, 0
    while turn < 3:  # nearly always once
        high = _finite(high + low)
        count, low, scatter = _about(high, scale, x, walk, first, last, tl.zeros_like(values))
        # If the first tile was unlike the others, the scatter has cancelled. Among a few tiles, it cannot by much.
        again = (count * low * low > scatter) & ((last - first > 4) | (turn > 0))
        if turn == 0:
            # Beside a mean that is not small, so small a scatter is that of a constant.
            scale = _reciprocal(_unit(scatter, count, live & (tl.abs(high) < 1e-3), KIND))
            high, low, again = high * scale, low * scale, again | (scale != 1)
        turn = tl.where(tl.max(again.to(tl.int32)) > 0, turn + 1, 3)
    unit = tl.where(scale < 1, _LARGE_UNIT, tl.where(scale > 1, _SMALL_UNIT, 1.0))
    return count, high * unit, low * unit, tl.where(scatter < 0, 0.0, scatter), unit


@triton.jit
def reciprocal_std(var, unit, eps):
    """`var` is in the square of `unit`."""
    return tl.where(unit > 1, tl.rsqrt(var) * (1 / _LARGE_UNIT), tl.rsqrt(var + eps))


@triton.jit
def narrowed(pivot, shift, var, KIND: tl.constexpr):
    """From float64, where the mean is `pivot + shift`: its two parts, the variance, and the unit of that."""
    unit = _unit(var, 1.0, True, KIND).to(tl.float32)
    scale = _reciprocal(unit).to(tl.float64)
    high = _finite((pivot + shift).to(tl.float32))
    low = (pivot - high.to(tl.float64) + shift).to(tl.float32)
    return high, low, (tl.where(var < 0, 0.0, var) * scale * scale).to(tl.float32), unit


@triton.jit
def publish(index, live, high, low, var, unit, statistics, mean, spread, factor, momentum, eps, KIND: tl.constexpr):
    if statistics is not None:
        tl.store(statistics + 3 * index, high, live)
        tl.store(statistics + 3 * index + 1, low, live)
        tl.store(statistics + 3 * index + 2, reciprocal_std(var, unit, eps), live)
    if mean is not None:
        value = high + low
        if KIND == "running":
            value = momentum * value + (1 - momentum) * load(mean + index, live)
        store(mean + index, value, live)
    if spread is not None:
        value = var * factor
        if KIND == "running":
            value = momentum * value * unit * unit + (1 - momentum) * load(spread + index, live)
        elif KIND == "std":
            value = tl.sqrt_rn(value) * unit
        else:
            value = value * unit * unit
        store(spread + index, value, live)


@triton.jit(do_not_specialize=SIZES)
def moments_whole(
    x, statistics, mean, spread, factor, momentum, eps, KIND: tl.constexpr,
    outer, channels, inner, steps, splits, BO: tl.constexpr, BC: tl.constexpr, BI: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    item, _, channel, live, first, last, walk = place(outer, channels, inner, steps, splits, BO, BC, BI, ALIGN)
    count, high, low, scatter, unit = accumulate(x, walk, first, last, KIND)
    index = item * channels + channel
    publish(index, live, high, low, scatter / count, unit, statistics, mean, spread, factor, momentum, eps, KIND)


@triton.jit(do_not_specialize=SIZES)
def moments_parts(
    x, parts, KIND: tl.constexpr,
    outer, channels, inner, steps, splits, BO: tl.constexpr, BC: tl.constexpr, BI: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    item, split, channel, live, first, last, walk = place(outer, channels, inner, steps, splits, BO, BC, BI, ALIGN)
    count, high, low, scatter, unit = accumulate(x, walk, first, last, KIND)
    part = parts + 5 * ((item * channels + channel) * splits + split)
    tl.store(part, count, live)
    tl.store(part + 1, high, live)
    tl.store(part + 2, low, live)
    tl.store(part + 3, scatter, live)
    tl.store(part + 4, unit, live)


@triton.jit(do_not_specialize=["slices", "length"])
def moments_merge(
    parts, statistics, mean, spread, factor, momentum, eps, KIND: tl.constexpr,
    slices, length, BS: tl.constexpr, BP: tl.constexpr,
):  # fmt: skip
    index = tl.program_id(0).to(tl.int64) * BS + tl.arange(0, BS)
    live = index < slices
    row = parts + 5 * index * length
    pivot = tl.load(row + 1, live, 0.0).to(tl.float64)
    counts = tl.zeros((BS, BP), tl.float64)
    sums = tl.zeros((BS, BP), tl.float64)
    squares = tl.zeros((BS, BP), tl.float64)
    for done in range(0, bound(length), BP):
        column = done + tl.arange(0, BP)[None, :]
        part, mask = row[:, None] + 5 * column, live[:, None] & (column < length)
        count = tl.load(part, mask, 0.0).to(tl.float64)
        own = tl.load(part + 1, mask, 0.0).to(tl.float64) + tl.load(part + 2, mask, 0.0).to(tl.float64)
        scatter, units = tl.load(part + 3, mask, 0.0).to(tl.float64), tl.load(part + 4, mask, 0.0).to(tl.float64)
        deviation = own - pivot[:, None]
        counts += count
        sums += count * deviation
        squares += scatter * units * units + count * deviation * deviation
    share = 1 / tl.sum(counts, 1)
    shift = tl.sum(sums, 1) * share
    high, low, var, unit = narrowed(pivot, shift, tl.sum(squares, 1) * share - shift * shift, KIND)
    publish(index, live, high, low, var, unit, statistics, mean, spread, factor, momentum, eps, KIND)


def measure(x: Tensor, view: View, tiling: Tiling, results: Results, group: int = 1) -> None:
    """The moments of each `group` neighbouring channels, in one launch or two."""
    if tiling.splits == 1 and group == 1:
        launch(moments_whole, tiling.programs, tiling.warps, x, *results, *tiling.arguments, maxnreg=REGISTERS)
        return
    slices, length = view.batch * view.channels // group, group * tiling.splits
    parts = x.new_empty((slices, length, 5), dtype=torch.float32)
    launch(
        moments_parts,
        tiling.programs,
        tiling.warps,
        x,
        parts,
        results.kind,
        *tiling.arguments,
        maxnreg=_PARTS_REGISTERS,
    )
    programs, warps, *blocks = merging(slices, length)
    launch(moments_merge, programs, warps, parts, *results, slices, length, *blocks)


def variance(x: Tensor, view: View, mean: Tensor | None, spread: Tensor | None, factor: float, root: bool) -> None:
    """Writes each slice's mean, and its biased variance times `factor` or the root of that."""
    tiling = (spread is None and tiling_whole(view, x.element_size(), 1)) or tiling_for(view, x.element_size(), True)
    kind = "mean" if spread is None else "std" if root else "var"
    measure(x, view, tiling, Results(None, mean, spread, factor, 0.0, 0.0, kind))

# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def"
"""renorm. A norm is kept as its largest magnitude and a sum of powers relative to that, so no power overflows."""

from math import inf

import torch
import triton
import triton.language as tl
from torch import Tensor

from .launching import launch
from .normalize import normalize
from .tiles import SIZES, bound, load, place, store, tile, total
from .tiling import View, merging, tiling_for

_POWERS = {1: "one", 2: "two", inf: "inf"}
_REGISTERS = 128  # left to itself, the assembler aims at 72 for bfloat16 on sm_90, and spills


@triton.jit
def _relative(small, large, p, POWER: tl.constexpr):
    """`(small / large) ** p`, which is one for two zeros or two infinities."""
    ratio = tl.where(small == large, 1.0, small / large)
    if POWER == "two":
        ratio *= ratio
    elif POWER == "any":
        ratio = tl.exp2(p * tl.log2(ratio))
    return ratio


@triton.jit
def _combine(peak, powers, other_peak, other_powers, p, POWER: tl.constexpr):
    higher = other_peak > peak  # never for a NaN, which therefore reaches `powers` through the ratio
    top = tl.where(higher, other_peak, peak)
    ratio = _relative(tl.where(higher, peak, other_peak), top, p, POWER)
    return top, tl.where(higher, powers * ratio + other_powers, powers + other_powers * ratio)


@triton.jit
def _collapse(peak, powers, p, POWER: tl.constexpr):
    top = tl.max(tl.max(peak, 2, keep_dims=True), 0, keep_dims=True)
    return top, total(powers * _relative(peak, top, p, POWER))


@triton.jit
def _factor(peak, powers, norms, channel, live, p, maxnorm, POWER: tl.constexpr):
    if POWER == "two":
        powers = tl.sqrt_rn(powers)
    elif POWER == "any":
        powers = tl.exp2(tl.log2(powers) / p)
    elif POWER == "inf":
        powers = tl.where(powers == powers, 1.0, powers)
    norm = peak * powers
    if norms is not None:
        tl.store(norms + channel, norm, live)
    return tl.where(norm > maxnorm, maxnorm / (norm + 1e-7), 1.0)


@triton.jit(do_not_specialize=SIZES)
def renorm_tiles(
    x, y, parts, norms, p, maxnorm, POWER: tl.constexpr,
    outer, channels, inner, steps, splits, BO: tl.constexpr, BC: tl.constexpr, BI: tl.constexpr, ALIGN: tl.constexpr,
):  # fmt: skip
    """Writes its part of each norm to `parts`; or, if it has whole slices, the result to `y`."""
    _item, split, channel, live, first, last, walk = place(outer, channels, inner, steps, splits, BO, BC, BI, ALIGN)
    peak = tl.zeros((BO, BC, BI), tl.float32)
    powers = tl.zeros((BO, BC, BI), tl.float32)
    for index in range(bound(first), bound(last)):
        offsets, mask, _count = tile(walk, index)
        peak, powers = _combine(peak, powers, tl.abs(load(x + offsets, mask)), 1.0, p, POWER)
    top, summed = _collapse(peak, powers, p, POWER)
    if parts is not None:
        tl.store(parts + 2 * (channel * splits + split), top, live)
        tl.store(parts + 2 * (channel * splits + split) + 1, summed, live)
    else:
        factor = _factor(top, summed, norms, channel, live, p, maxnorm, POWER)
        for index in range(bound(first), bound(last)):
            offsets, mask, _count = tile(walk, index)
            store(y + offsets, load(x + offsets, mask) * factor, mask)


@triton.jit(do_not_specialize=["slices", "length"])
def renorm_merge(
    parts, factors, norms, p, maxnorm, POWER: tl.constexpr, slices, length, BS: tl.constexpr, BP: tl.constexpr
):
    channel = tl.program_id(0).to(tl.int64) * BS + tl.arange(0, BS)[None, :, None]
    live = channel < slices
    peak = tl.zeros((1, BS, BP), tl.float32)
    powers = tl.zeros((1, BS, BP), tl.float32)
    for done in range(0, bound(length), BP):
        column = done + tl.arange(0, BP)[None, None, :]
        part, mask = parts + 2 * (channel * length + column), live & (column < length)
        peak, powers = _combine(peak, powers, tl.load(part, mask, 0.0), tl.load(part + 1, mask, 0.0), p, POWER)
    top, summed = _collapse(peak, powers, p, POWER)
    tl.store(factors + channel, _factor(top, summed, norms, channel, live, p, maxnorm, POWER), live)


def renorm(x: Tensor, y: Tensor, view: View, p: float, maxnorm: float, norms: Tensor | None) -> None:
    """`view` has a batch of one. `norms`, if given, receives each slice's norm in float32."""
    tiling = tiling_for(view, x.element_size(), True)
    settings = p, maxnorm, _POWERS.get(p, "any")
    if tiling.splits == 1:
        launch(renorm_tiles, tiling.programs, tiling.warps, x, y, None, norms, *settings, *tiling.arguments)
        return
    parts = x.new_empty((view.channels, tiling.splits, 2), dtype=torch.float32)
    factors = parts.new_empty(view.channels)
    arguments = x, None, parts, None, *settings, *tiling.arguments
    launch(renorm_tiles, tiling.programs, tiling.warps, *arguments, maxnreg=_REGISTERS)
    programs, warps, *blocks = merging(view.channels, tiling.splits)
    launch(renorm_merge, programs, warps, parts, factors, norms, *settings, view.channels, tiling.splits, *blocks)
    normalize(x, None, y, view, factors, None, None)

# mypy: disable-error-code="import-untyped, import-not-found, no-untyped-def, assignment, var-annotated"
"""What reads a window of an NHWC image for each channel alone: pooling and depthwise convolution, with an epilogue."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .formulas import Epilogue, block_of, blocks_for, finish
from .launching import launch
from .tiles import bound, load
from .tiling import SMALL, alignment, ceil_div

_POOL_REGISTERS = 80  # left to itself, the assembler aims at 40, and spills


class Sweep(NamedTuple):
    """How windows move over a batch of images."""

    height: int
    width: int
    image_pitch: int
    row_pitch: int
    pixel_pitch: int
    out_height: int
    out_width: int
    stride_y: int
    stride_x: int
    pad_y: int
    pad_x: int
    gap_y: int
    gap_x: int
    window_height: int
    window_width: int

    def align(self, channels: int, itemsize: int) -> int:
        """How many channels one load may take."""
        return min(alignment(n, itemsize) for n in (channels, self.image_pitch, self.row_pitch, self.pixel_pitch) if n)


@triton.jit
def is_inside(y, x, height, width):
    return (y.to(tl.uint32) < height.to(tl.uint32)) & (x.to(tl.uint32) < width.to(tl.uint32))


@triton.jit
def _take(result, values, weights, FIRST: tl.constexpr, WIDTH: tl.constexpr, GAP: tl.constexpr, KIND: tl.constexpr):
    """One row of one window."""
    for j in tl.static_range(WIDTH):
        value = values[FIRST + j * GAP]
        if KIND == "max":
            result = tl.where((value > result) | (value != value), value, result)
        elif KIND == "weighted":
            result += value * weights[j]
        else:
            result += value
    return result


@triton.jit
def _covered(start, length, size, padding, KIND: tl.constexpr):
    """How many places of a window count in its mean, along one axis."""
    if KIND == "padded mean":
        return tl.minimum(start + length, size + padding) - start
    else:
        return tl.minimum(start + length, size) - tl.maximum(start, 0)


@triton.jit(do_not_specialize=[*Sweep._fields, "rows", "columns"])
def window_strips(
    x, weight, KIND: tl.constexpr,
    height, width, image_pitch, row_pitch, pixel_pitch, out_height, out_width, stride_y, STRIDE_X: tl.constexpr,
    pad_y, pad_x, gap_y, GAP_X: tl.constexpr, window_height, WINDOW_WIDTH: tl.constexpr,
    rows, columns, tensors, sizes, down, across, numbers, FORMULA: tl.constexpr, ALIGNS: tl.constexpr,
    BR: tl.constexpr, BC: tl.constexpr, ALIGN: tl.constexpr, STRIP: tl.constexpr,
):  # fmt: skip
    """A thread computes STRIP neighbours in a line, whose windows share their loads."""
    strips = (out_width + STRIP - 1) // STRIP
    strip, channel, live_strips, live = block_of(rows // out_width * strips, columns, BR, BC, ALIGNS[0])
    image_pitch, row_pitch = image_pitch // ALIGN * ALIGN, row_pitch // ALIGN * ALIGN
    line, first, pixel_pitch = strip // strips, strip % strips * STRIP, pixel_pitch // ALIGN * ALIGN
    top, left = line % out_height * stride_y - pad_y, first * STRIDE_X - pad_x
    corner = x + (line // out_height * image_pitch + top * row_pitch + left * pixel_pitch + channel)
    outside: tl.constexpr = float("-inf") if KIND == "max" else 0.0
    results = ()
    for _ in tl.static_range(STRIP):
        results += (tl.full((BR, BC), outside, tl.float32),)
    for i in range(bound(window_height)):
        values, weights, updated = (), (), ()
        for p in tl.static_range((STRIP - 1) * STRIDE_X + (WINDOW_WIDTH - 1) * GAP_X + 1):
            inside = live_strips & is_inside(top + i * gap_y, left + p, height, width)
            value = load(corner + (i * gap_y * row_pitch + p * pixel_pitch), inside & live)
            values += (tl.where(inside, value, outside) if KIND == "max" else value,)
        for j in tl.static_range(WINDOW_WIDTH if KIND == "weighted" else 0):
            weights += (load(weight + (channel * window_height + i) * WINDOW_WIDTH + j, live),)
        for n in tl.static_range(STRIP):
            updated += (_take(results[n], values, weights, n * STRIDE_X, WINDOW_WIDTH, GAP_X, KIND),)
        results = updated
    for n in tl.static_range(STRIP):
        result, row, live_rows = results[n], line * out_width + first + n, live_strips & (first + n < out_width)
        if KIND == "mean" or KIND == "padded mean":
            tall = _covered(top, window_height, height, pad_y, KIND)
            area = tall * _covered(left + n * STRIDE_X, WINDOW_WIDTH, width, pad_x, KIND)
            result = tl.div_rn(*tl.broadcast(result, area.to(tl.float32)))
        finish(result, row, channel, live_rows, live, tensors, sizes, down, across, numbers, FORMULA, ALIGNS)


class Strip(NamedTuple):
    """What one thread computes."""

    pixels: int
    channels: int


def strips_for(sweep: Sweep, elements: int, weighted: bool) -> list[Strip]:
    """Those that are worth a trial; none for a window that is too wide to unroll."""
    if (sweep.window_width - 1) * sweep.gap_x > 32 or sweep.stride_x > 8:
        return []
    if not weighted:
        return [Strip(1, 8)]
    long = 7 if sweep.out_width % 7 == 0 else 8
    if elements <= SMALL:
        return [Strip(4, 2)] + [Strip(long, 2)] * (sweep.window_width > 5)
    return [Strip(long, 4), Strip(2 if sweep.stride_x > 1 else 4, 8)]


def windows(x: Tensor, weight: Tensor | None, kind: str, sweep: Sweep, strip: Strip, epilogue: Epilogue) -> None:
    """`kind` is "max", "mean", "padded mean", which counts the padding, or "weighted", by a dense `weight`."""
    strips = epilogue.rows // sweep.out_width * ceil_div(sweep.out_width, strip.pixels)
    programs, *blocks = blocks_for(strips, epilogue.columns, strip.channels, 64)
    align = sweep.align(epilogue.columns, x.element_size())
    arguments = x, weight, kind, *sweep, *epilogue, *blocks, align, strip.pixels
    launch(window_strips, programs, 4, *arguments, maxnreg=_POOL_REGISTERS if weight is None else None)

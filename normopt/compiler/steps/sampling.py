"""Reading an image at computed places: `grid_sample`, its affine grids, and deformable convolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from normopt.compiler.sizes import Int, larger, usual
from normopt.compiler.steps.base import (
    LOWERINGS,
    Builder,
    Call,
    Operand,
    Step,
    as_view,
    follows_a_layer,
    lowers,
    may_round,
    require,
    split,
)
from normopt.compiler.steps.indexing import arange, placed
from normopt.compiler.steps.pointwise import Formula, Pointwise, assign, computed
from normopt.compiler.steps.rows import joined
from normopt.compiler.views import View

MOST_TERMS = 256
_MANY_CHANNELS = 8  # from which it pays to transpose an image first


def _has_pixels(x: View) -> bool:
    return x.is_simple() and x.strides[-1] == 1


@dataclass(frozen=True, eq=False)
class Sample(Step):
    needs: ClassVar = dict.fromkeys(("x", "grid", "gains", "y"), View.is_simple)

    x: View  # [batch, *sides, channels]
    grid: View  # [batch, points, terms, coordinates]
    gains: View | None  # [batch, points, terms]
    y: View  # [batch, points, channels]
    mode: str
    padding: str
    units: str

    def call(self) -> Call:
        views = {name: (x := getattr(self, name)) and Operand(x, x.shape, x.strides) for name in self.needs}
        return {"kernel": "sample", **views, "mode": self.mode, "padding": self.padding, "units": self.units}


@dataclass(frozen=True, eq=False)
class PixelSample(Sample):
    """Kept in channels_last, which is several times as fast for many channels."""

    needs: ClassVar = Sample.needs | {"x": _has_pixels, "y": _has_pixels}


def _points(x: View, count: int) -> View:
    """With one axis for this many after the batch."""
    rank = len(x.shape)
    flat = joined(x.permuted(0, *range(count + 1, rank), *range(1, count + 1)), count)
    return flat.permuted(0, rank - count, *range(1, rank - count))


def _sample(builder: Builder, x: View, grid: View, gains: View | None, y: View, *options: str) -> None:
    """The channels and the coordinates are last, and the points may have several axes."""
    count = len(y.shape) - 2
    grid, y = _points(grid, count), _points(y, count)
    grid = placed(grid, (0, 1, 3), (*grid.shape[:2], 1, grid.shape[2]))
    gains = gains and placed(_points(gains, count), (0, 1), grid.shape[:3])
    kind = PixelSample if usual(x.shape[-1]) >= _MANY_CHANNELS else Sample
    builder.add(kind(x, grid, gains, y, *options))


@lowers("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(
    builder: Builder, outputs: list[View], x: Any, grid: Any, mode: int, padding: int, align_corners: bool
) -> None:
    x, grid, y = as_view(x), as_view(grid), as_view(outputs[0])
    options = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    # The last bit of a place can decide a mask's pixel, or which pixel is the nearest.
    require(not builder.exact_masks or follows_a_layer(builder, grid) or (mode != 1 and may_round(builder, x)))
    is_last = usual(x.shape[1]) >= _MANY_CHANNELS
    result = View.new(y.shape, order=[0, *range(2, len(y.shape)), 1] if is_last else ())
    _sample(
        builder, x.moved_last(1), grid, None, result.moved_last(1), *options, "centres" if align_corners else "edges"
    )
    builder.add(Pointwise(result, y))


@lowers("affine_grid_generator")
def _affine_grid(builder: Builder, outputs: list[View], theta: Any, size: Sequence[Int], align_corners: bool) -> None:
    theta, y = as_view(theta), as_view(outputs[0])
    require(not builder.exact_masks or follows_a_layer(builder, theta))
    rank = len(size) - 2

    def column(n: int) -> View:
        return placed(theta.narrowed(2, n, 1).permuted(0, 1), (0, rank + 1), y.shape)

    formula: Formula = column(rank)
    for axis, side in enumerate(y.shape[1:-1], 1):
        extent = arange(builder, 1, larger(side - 1, 1) if align_corners else side)
        line = computed(builder, ("div", arange(builder, side, 1 - side, 2), extent), [side])
        formula = "mul_add", column(rank - axis), placed(line, [axis], y.shape), formula
    # As planes, since rows of two values are slow.
    builder.add(Pointwise(computed(builder, formula, y.shape, order=[0, rank + 1, *range(1, rank + 1)]), y))


@lowers("deform_conv2d")
def _deformable_convolution(
    builder: Builder, outputs: list[View], x: Any, weight: Any, offset: Any, mask: Any, bias: Any, *numbers: Any
) -> None:
    """Each tap's samples become channels, for a 1x1 convolution."""
    strides, paddings, dilations, (groups, parts, has_mask) = numbers[:2], numbers[2:4], numbers[4:6], numbers[6:]
    x, y = as_view(x).moved_last(1), as_view(outputs[0])
    require(isinstance(weight, Tensor) and isinstance(x.shape[3], int))
    (batch, _, *sides), window, channels = y.shape, weight.shape[2:], x.shape[3]
    taps = math.prod(window)
    # [batch, *sides, part, *window], with a last axis for the row and the column
    offsets = split(as_view(offset).moved_last(1), 3, *window, 2)
    grid = View.new(offsets.shape, order=[0, 3, 6, 1, 2, 4, 5])
    for n in range(2):
        starts = arange(builder, sides[n], -paddings[n], strides[n])
        shifts = arange(builder, window[n], 0, dilations[n])
        own = grid.narrowed(6, 1 - n, 1)
        rest = "add", placed(starts, [1 + n], own.shape), placed(shifts, [4 + n], own.shape)
        assign(builder, ("add", rest, offsets.narrowed(6, n, 1)), own)
    masks = split(as_view(mask).moved_last(1), 3, *window) if has_mask else None
    columns = View.new([batch, *sides, groups, *window, channels // groups])
    x = computed(builder, x, x.shape)
    width = math.gcd(channels // groups, channels // parts)
    for first in range(0, channels, width):
        (group, start), part = divmod(first, channels // groups), first // (channels // parts)
        places = grid.narrowed(3, part, 1)
        gains = masks and masks.narrowed(3, part, 1)
        result = columns.narrowed(3, group, 1).narrowed(6, start, width)
        _sample(builder, x.narrowed(3, first, width), places, gains, result, "linear", "zeros", "pixels")
    filter = weight.movedim(1, -1).reshape(len(weight), taps * weight.shape[1], 1, 1)
    result = View.new(y.shape, order=[0, 2, 3, 1])
    image = joined(columns, 4).permuted(0, 3, 1, 2)
    LOWERINGS["convolution"](builder, [result], image, filter, bias, [1, 1], [0, 0], [1, 1], False, [0, 0], groups)
    builder.add(Pointwise(result, y))

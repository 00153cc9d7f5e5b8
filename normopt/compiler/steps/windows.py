"""The convolutions and pools that have no kernel of their own, in terms of those that have."""

import functools
import math
from typing import Any

import torch

from normopt.compiler.sizes import Int
from normopt.compiler.steps.attention import Matmul
from normopt.compiler.steps.base import LOWERINGS, Builder, as_view, lowers, pair, require
from normopt.compiler.steps.convolution import convolve
from normopt.compiler.steps.indexing import placed
from normopt.compiler.steps.layout import pad
from normopt.compiler.steps.pointwise import Pointwise, assign, computed
from normopt.compiler.steps.rows import reduce
from normopt.compiler.views import View

_plain_max_pool = LOWERINGS["max_pool2d_with_indices"]


def _padded(builder: Builder, x: View, axis: int, before: Int, after: Int, value: float) -> View:
    if not before and not after:
        return x
    y = View.new([size + (before + after) * (n == axis) for n, size in enumerate(x.shape)], order=x.order())
    pad(builder, [y], x, [0, 0] * (len(x.shape) - 1 - axis) + [before, after], value)
    return y


def _windows(x: View, axis: int, count: Int, taps: Int, stride: int, dilation: int) -> View:
    """With this axis counting the windows, and a last one for their taps."""
    shape, strides = [*x.shape, taps], [*x.strides, x.strides[axis] * dilation]
    shape[axis], strides[axis] = count, strides[axis] * stride
    return View.strided(x.buffer, x.offset, shape, strides, x.dtype)


def _as_dense(x: View, *shape: Int) -> View:
    """Of a view that `View.new` has made, in another shape."""
    return View.new(shape)._replace(buffer=x.buffer)


@lowers("convolution")
def _convolution(builder: Builder, outputs: list[View], x: Any, weight: Any, bias: Any, *arguments: Any) -> None:
    *geometry, transposed, _, groups = arguments
    x, y, rank = as_view(x), as_view(outputs[0]), len(x.shape)
    require(len(weight.shape) == rank and as_view(weight))
    geometry = [[*sizes] * (rank - 2 if len(sizes) == 1 else 1) for sizes in geometry]
    if isinstance(weight, View) or isinstance(bias, View):
        require(not transposed and not builder.exact_masks)  # torch is faster
        return _as_product(builder, x, y, as_view(weight), bias, geometry, groups)
    convolve(builder, x, y, weight, bias, (*geometry, groups), transposed)


def _as_product(builder: Builder, x: View, y: View, weight: View, bias: Any, geometry: Any, groups: int) -> None:
    """For a weight that is computed, and so cannot be packed beforehand."""
    rank, batch, pixels = len(x.shape), y.shape[0], math.prod(y.shape[2:])
    for axis, padding in enumerate(geometry[1], 2):
        x = _padded(builder, x, axis, padding, padding, 0.0)
    for axis, (stride, _, dilation) in enumerate(zip(*geometry, strict=True), 2):
        x = _windows(x, axis, y.shape[axis], weight.shape[axis], stride, dilation)
    x = x.permuted(0, 1, *range(rank, len(x.shape)), *range(2, rank))
    depth, width, result = math.prod(weight.shape[1:]), y.shape[1] // groups, View.new(y.shape)
    filters = _as_dense(computed(builder, weight, weight.shape), groups, width, depth)
    columns = _as_dense(computed(builder, x, x.shape), batch, groups, depth, pixels)
    filters = filters.expanded((batch, *filters.shape))
    builder.add(Matmul(filters, columns, _as_dense(result, batch, groups, width, pixels)))
    assign(builder, result if bias is None else ("add", result, placed(as_view(bias), [1], y.shape)), y)


def _pool(operation: str, builder: Builder, x: View, y: View, rank: int, geometry: Any, ceil_mode: bool) -> None:
    """One axis at a time. `geometry` has the windows, strides, paddings and dilations."""
    along = ([*sizes] * (rank // len(sizes)) for sizes in geometry)
    for axis, (count, step, before, gap) in enumerate(zip(*along, strict=True), len(x.shape) - rank):
        if (count, step) != (1, 1):
            order, fill = x.order(), -math.inf if operation == "max" else 0.0
            padded = _padded(builder, x, axis, before, before + (step - 1) * ceil_mode, fill)
            taps = _windows(padded, axis, y.shape[axis], count, step, gap)
            x = View.new(taps.shape[:-1], order=order)
            reduce(operation, builder, [x], computed(builder, taps, taps.shape, order=[len(order), *order]), [-1])
    builder.add(Pointwise(x, y))


@lowers("avg_pool3d")
def _average_pool(
    builder: Builder, outputs: list[View], x: View, kernel: Any, stride: Any = (), padding: Any = (0,),
    ceil_mode: bool = False, counts_padding: bool = True, divisor: Any = None,
) -> None:  # fmt: skip
    require(not ceil_mode and (counts_padding or not any(padding)) and divisor is None and not builder.exact_masks)
    _pool("mean", builder, as_view(x), as_view(outputs[0]), 3, (kernel, stride or kernel, padding, [1]), False)


def _max_pool(
    rank: int, builder: Builder, outputs: list[View], x: View, kernel: Any, stride: Any = (), padding: Any = (0,),
    dilation: Any = (1,), ceil_mode: bool = False,
) -> None:  # fmt: skip
    if rank == 2 and len(x.shape) == 4 and pair(dilation) == (1, 1):
        return _plain_max_pool(builder, outputs, x, kernel, stride, padding, dilation, ceil_mode)
    builder.require_unused(outputs[1])
    _pool(
        "max", builder, as_view(x), as_view(outputs[0]), rank, (kernel, stride or kernel, padding, dilation), ceil_mode
    )


lowers("max_pool2d_with_indices")(functools.partial(_max_pool, 2))
lowers("max_pool3d_with_indices")(functools.partial(_max_pool, 3))

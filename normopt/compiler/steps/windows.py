"""ATen's convolution: a layer if its weight is a constant, or else a product of the weight with the input's windows."""

import math
from typing import Any

from normopt.compiler.sizes import Int
from normopt.compiler.steps.attention import Matmul
from normopt.compiler.steps.base import Builder, as_view, lowers, require
from normopt.compiler.steps.convolution import convolve
from normopt.compiler.steps.indexing import placed
from normopt.compiler.steps.layout import pad
from normopt.compiler.steps.pointwise import assign, computed
from normopt.compiler.views import View


def _padded(builder: Builder, x: View, padding: list[Int]) -> View:
    if not any(padding):
        return x
    sides = [size + 2 * more for size, more in zip(x.shape[2:], padding, strict=True)]
    y = View.new([*x.shape[:2], *sides], order=x.order())
    pad(builder, [y], x, [more for more in reversed(padding) for _ in range(2)], 0.0)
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
    x = _padded(builder, x, geometry[1])
    for axis, (stride, _, dilation) in enumerate(zip(*geometry, strict=True), 2):
        x = _windows(x, axis, y.shape[axis], weight.shape[axis], stride, dilation)
    x = x.permuted(0, 1, *range(rank, len(x.shape)), *range(2, rank))
    depth, width, result = math.prod(weight.shape[1:]), y.shape[1] // groups, View.new(y.shape)
    filters = _as_dense(computed(builder, weight, weight.shape), groups, width, depth)
    columns = _as_dense(computed(builder, x, x.shape), batch, groups, depth, pixels)
    filters = filters.expanded((batch, *filters.shape))
    builder.add(Matmul(filters, columns, _as_dense(result, batch, groups, width, pixels)))
    assign(builder, result if bias is None else ("add", result, placed(as_view(bias), [1], y.shape)), y)

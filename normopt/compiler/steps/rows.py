"""LayerNorm, softmax, sums and means."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from normopt.compiler.sizes import Int
from normopt.compiler.steps.base import (
    Builder,
    Call,
    Step,
    as_vector,
    as_view,
    dense,
    is_rows,
    lowers,
    require,
    rows,
    takes_integers,
)
from normopt.compiler.steps.pointwise import assign, computed
from normopt.compiler.views import View, merged


@dataclass(frozen=True, eq=False)
class _OnRows(Step):
    needs: ClassVar = {"x": is_rows, "y": is_rows}
    overwrites = ("x",)

    x: View
    y: View


@dataclass(frozen=True, eq=False)
class Softmax(_OnRows):
    def call(self) -> Call:
        return {"kernel": "softmax", "x": rows(self.x), "y": rows(self.y)}


@dataclass(frozen=True, eq=False)
class LayerNorm(_OnRows):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centre: bool  # or else it is an RMSNorm

    def call(self) -> Call:
        numbers = {"weight": self.weight, "bias": self.bias, "eps": self.eps, "centre": self.centre}
        return {"kernel": "layer_norm", "x": rows(self.x), "y": rows(self.y), **numbers}


@dataclass(frozen=True, eq=False)
class Reduce(Step):
    needs: ClassVar = {"x": View.is_contiguous, "y": View.is_contiguous}

    x: View
    y: View
    sizes: tuple[Int, Int, Int]  # of x: the elements before the axes that it reduces, along them, and after them
    operation: str

    def call(self) -> Call:
        x, y = dense(self.x, *self.sizes), dense(self.y, *self.sizes[::2])
        return {"kernel": "reduce", "x": x, "y": y, "operation": self.operation}


@lowers("_softmax")
def _softmax(builder: Builder, outputs: list[View], x: View, dim: int, _: bool) -> None:
    require(x.shape)
    builder.add(Softmax(as_view(x).moved_last(dim), as_view(outputs[0]).moved_last(dim)))


def joined(x: View, count: int) -> View:
    """With one axis for the last few."""
    shape = *x.shape[:-count], math.prod(x.shape[-count:])
    return x._replace(shape=shape, axes=(*x.axes[:-count], merged(itertools.chain(*x.axes[-count:]))))


@lowers("native_layer_norm")
def _layer_norm(
    builder: Builder, outputs: list[View], x: View, shape: Any, weight: Any, bias: Any, eps: float, centre: bool = True
) -> None:
    builder.require_unused(*outputs[1:])
    y = as_view(outputs[0])
    if isinstance(weight, View) or isinstance(bias, View):
        _layer_norm(builder, [plain := View.new(y.shape)], x, shape, None, None, eps, centre)
        scaled = plain if weight is None else ("mul", plain, as_view(weight))
        return assign(builder, scaled if bias is None else ("add", scaled, as_view(bias)), y)
    weight, bias = (as_vector(None if vector is None else vector.flatten()) for vector in (weight, bias))
    builder.add(LayerNorm(joined(as_view(x), len(shape)), joined(y, len(shape)), weight, bias, eps, centre))


@lowers("rms_norm")
def _rms_norm(
    builder: Builder,
    outputs: list[View],
    input: View,
    normalized_shape: Any,
    weight: Any = None,
    eps: float | None = None,
) -> None:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    _layer_norm(builder, outputs, input, normalized_shape, weight, None, eps, False)


def comparable(builder: Builder, x: View | Tensor) -> View:
    """In float32."""
    if x.dtype is torch.float32 or not takes_integers(builder, x):
        return as_view(x)
    view = builder.view(x)
    require(view.dtype is not torch.float64)
    return computed(builder, view if view.dtype.is_floating_point else ("whole", view), view.shape, order=view.order())


def reduced_axes(x: View, dim: Sequence[int] | None) -> set[int]:
    require(x.shape)
    return {axis % len(x.shape) for axis in dim or range(len(x.shape))}


def arranged(x: View, y: View, dim: Sequence[int] | None) -> tuple[View, View, tuple[Int, Int, Int]]:
    """The first fields of a `Reduce`. The result may have kept the reduced axes, or not."""
    reduced = reduced_axes(x, dim)
    kept = [axis for axis in range(len(x.shape)) if axis not in reduced]
    places = {axis: axis if len(y.shape) == len(x.shape) else place for place, axis in enumerate(kept)}
    # In the order of x's memory, where the reduced axes are usually neighbours.
    order = x.order()
    last = max((n for n, axis in enumerate(order) if axis in reduced and x.shape[axis] != 1), default=0)
    outer, inner = ([axis for axis in part if axis in kept] for part in (order[:last], order[last:]))
    parts = outer, [axis for axis in order if axis in reduced], inner
    sizes: Any = tuple(math.prod(x.shape[axis] for axis in part) for part in parts)
    return x.permuted(*itertools.chain(*parts)), y.permuted(*(places[n] for n in outer + inner)), sizes


def reduce(operation: str, builder: Builder, outputs: list[View], x: View, dim: Any = None, *_: Any) -> None:
    y = builder.view(outputs[0])
    result = y if y.dtype is torch.float32 else View.new(y.shape)
    builder.add(Reduce(*arranged(comparable(builder, x), result, dim), operation))
    if result is not y:
        assign(builder, result, y)


lowers("amax")(functools.partial(reduce, "max"))
lowers("amin")(functools.partial(reduce, "min"))

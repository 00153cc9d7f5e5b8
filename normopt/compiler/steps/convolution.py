"""Convolutions and linear layers on a constant weight."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

from normopt.compiler.sizes import Int, larger
from normopt.compiler.steps.attention import added_product, batched_product
from normopt.compiler.steps.base import (
    Builder,
    Call,
    Operand,
    Step,
    as_vector,
    as_view,
    is_rows,
    lowers,
    pair,
    require,
    rows,
)
from normopt.compiler.views import View, dense_strides
from normopt.ops.activations import ACTIVATIONS
from normopt.ops.reference import is_round

_FEW_CHANNELS = 16


@dataclass(frozen=True, eq=False)
class Filter:
    """A weight that the runtime packs."""

    weight: Tensor  # [out channels, channels of a group, height, width]
    stride: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1


def is_planar(view: View) -> bool:
    """The kernel copies an image of few channels anyway, to pad it."""
    return len(view.shape) == 4 and view.shape[3] in range(_FEW_CHANNELS) and view.permuted(0, 3, 1, 2).is_contiguous()


@dataclass(frozen=True, eq=False)
class Layer(Step):
    """A convolution in any precision, with its epilogue. The channels are the last axis of its views."""

    needs: ClassVar = {"x": is_rows, "other": is_rows, "y": is_rows}
    overwrites = ("other",)

    x: View
    other: View | None
    y: View
    filter: Filter
    padding: tuple[Int, Int] | None  # above and to the left; the result's size implies the rest. None for rows.
    bias: Tensor | None
    act: str | None
    join: str = field(default="add_before", kw_only=True)  # when and how `other` meets the activation

    def followed_by(self, operation: str, other: View | None) -> Self | None:
        if operation in ACTIVATIONS:
            return dataclasses.replace(self, act=operation) if not self.act and self.join == "add_before" else None
        join = "mul_after" if operation == "mul" else "add_after" if self.act else "add_before"
        return None if self.other else self.changed(other=other, join=join)

    def call(self) -> Call:
        def image(x: View | None) -> Operand | None:
            return x and rows(x, *(x.shape[:-1] if self.padding else (math.prod(x.shape[:-1]), 1, 1)))

        planar = self.needs["x"] is is_planar
        x = Operand(self.x, self.x.shape, dense_strides(self.x.shape, (0, 3, 1, 2))) if planar else image(self.x)
        numbers = {"filter": self.filter, "padding": self.padding or (0, 0), "bias": self.bias, "act": self.act}
        return {"x": x, "other": image(self.other), "y": image(self.y), **numbers, "join": self.join, "planar": planar}

    def __str__(self) -> str:
        height, width = self.filter.weight.shape[2:]
        return f"{super().__str__()}: {height}x{width}/{self.filter.stride[0]}, {self.filter.groups} groups, {self.act}"


class Placed(NamedTuple):
    """The first fields of a `Layer`."""

    x: View
    other: View | None
    y: View
    filter: Filter
    padding: tuple[Int, Int] | None

    def reads_planes(self) -> bool:
        return self.padding is not None and not is_rows(self.x) and is_planar(self.x)


def placed(builder: Builder, x: Any, residual: Any, y: View, weight: Any, geometry: Sequence[Any]) -> Placed:
    """A weight of two dimensions is a linear layer's. A padding of None is TensorFlow's "same"."""
    require(isinstance(weight, Tensor) and weight.numel())
    x, y, (stride, padding, dilation, groups) = as_view(x), as_view(y), geometry
    other = None if residual is None else as_view(residual).expanded(y.shape)
    if weight.dim() == 2:
        return Placed(x, other, y, Filter(weight[:, :, None, None]), None)
    require(len(x.shape) == 4)
    filter = Filter(weight, pair(stride), pair(dilation), groups)
    if padding is None:
        along = zip(x.shape[2:], y.shape[2:], weight.shape[2:], filter.stride, filter.dilation, strict=True)
        padding = [larger((n - 1) * step + (k - 1) * gap + 1 - size, 0) // 2 for size, n, k, step, gap in along]
    top, left = pair(padding)
    if (found := builder.paddings.get(x)) and not (x.buffer.mutable or found[0].buffer.mutable):
        x, top, left = found[0], top + found[1][2], left + found[1][0]
    return Placed(x.moved_last(1), other and other.moved_last(1), y.moved_last(1), filter, (top, left))


@dataclass(frozen=True, eq=False)
class Convolution(Layer):
    winograd: bool

    def part(self, first: int, y: View) -> Self | None:
        """The step that computes only the channels of `y`, from `first` on."""
        if self.filter.groups > 1 or self.other:
            return None
        channels = slice(first, first + y.shape[-1])
        filter = dataclasses.replace(self.filter, weight=self.filter.weight[channels])
        return dataclasses.replace(self, y=y, filter=filter, bias=None if self.bias is None else self.bias[channels])

    def call(self) -> Call:
        return {"kernel": "conv", **super().call(), "winograd": self.winograd}


@dataclass(frozen=True, eq=False)
class PlanarConvolution(Convolution):
    """On an image as callers lay it out."""

    needs: ClassVar = Convolution.needs | {"x": is_planar}


def convolve(builder: Builder, x: Any, y: View, weight: Any, bias: Any, geometry: Sequence[Any]) -> None:
    found = placed(builder, x, None, y, weight, geometry)
    require(as_view(weight) and (bias is None or tuple(bias.shape) == (len(weight),)))
    winograd = builder.winograd and weight.shape[2:] == (3, 3) and not is_round(weight)
    kind = PlanarConvolution if found.reads_planes() else Convolution
    builder.add(kind(*found, as_vector(bias), None, winograd))


@lowers("addmm")
def _linear(builder: Builder, outputs: list[View], bias: Any, x: Any, weight: Any, **factors: Any) -> None:
    is_vector = isinstance(bias, Tensor) and bias.shape == weight.shape[1:]
    if isinstance(weight, Tensor) and set(factors.values()) <= {1} and (bias is None or is_vector):
        convolve(builder, x, outputs[0], weight.T, bias, (1, 0, 1, 1))
    else:
        added_product(builder, outputs, bias, x, weight, _product, **factors)


@lowers("mm")
def _product(builder: Builder, outputs: list[View], a: View | Tensor, b: View | Tensor) -> None:
    _linear(builder, outputs, None, as_view(a), b) if isinstance(b, Tensor) else batched_product(builder, outputs, a, b)

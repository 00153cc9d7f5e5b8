"""Convolutions and linear layers on a constant weight."""

import dataclasses
import math
import weakref
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, ClassVar, Self

from torch import Tensor

from normopt.compiler.steps.attention import batched_product
from normopt.compiler.steps.base import Builder, Call, Memory, Step, as_vector, as_view, is_rows, lowers, pair, require
from normopt.compiler.views import View
from normopt.ops.activations import ACTIVATIONS
from normopt.ops.native.convolution import Geometry, Pack, contents_of
from normopt.ops.native.guards import activation_code

# As `join` in kernels/cpu/kernels.h.
ADD_BEFORE, ADD_AFTER, MULTIPLY_AFTER = range(3)
_FEW_CHANNELS = 16
_WIDEST_PANEL = 64  # in any build, a packed weight can be cut after this many output channels


def is_planar(view: View) -> bool:
    """The kernel copies an image of few channels anyway, to pad it."""
    return len(view.shape) == 4 and view.shape[3] < _FEW_CHANNELS and view.permuted(0, 3, 1, 2).is_contiguous()


@dataclass(frozen=True, eq=False)
class Layer(Step):
    """A convolution in any precision, with its epilogue. The channels are the last axis of its views."""

    needs: ClassVar = {"x": is_rows, "other": is_rows, "y": is_rows}
    overwrites = ("other",)

    x: View
    other: View | None
    y: View
    sizes: tuple[int, ...]  # a ConvShape without its pitches and join
    bias: Tensor | None
    act: str | None
    join: int = field(default=ADD_BEFORE, kw_only=True)

    def followed_by(self, operation: str, other: View | None) -> Self | None:
        if operation in ACTIVATIONS:
            return dataclasses.replace(self, act=operation) if not self.act and self.join == ADD_BEFORE else None
        join = MULTIPLY_AFTER if operation == "mul" else ADD_AFTER if self.act else ADD_BEFORE
        return None if self.other else self.changed(other=other, join=join)

    def __str__(self) -> str:
        groups, height, width, stride = self.sizes[7:11]
        return f"{super().__str__()}: {height}x{width}/{stride}, {groups} groups, {self.act}"


def placed(pack: Pack, x: Any, residual: Any, y: Any) -> tuple[View, View | None, View, tuple[int, ...]]:
    """The first fields of a `Layer`."""
    x, y = as_view(x), as_view(y)
    sizes, _, shape = pack.prepare(x.shape, math.prod(x.shape))
    require(shape == y.shape)
    other = None if residual is None else as_view(residual).expanded(shape)
    if not pack.linear:
        x, other, y = x.moved_last(1), other and other.moved_last(1), y.moved_last(1)
    return x, other, y, sizes


def reads_planes(pack: Pack, x: View) -> bool:
    return not pack.linear and not is_rows(x) and is_planar(x)


@dataclass(frozen=True, eq=False)
class Convolution(Layer):
    pack: Pack
    winograd: bool
    skipped: int = 0  # output channels of the pack

    def part(self, first: int, y: View) -> Self | None:
        """The step that computes only the channels of `y`, from `first` on."""
        count, groups = y.shape[-1], self.sizes[7]
        if first % _WIDEST_PANEL or count % _WIDEST_PANEL or groups > 1 or self.other:
            return None
        bias = None if self.bias is None else self.bias[first : first + count]
        sizes = *self.sizes[:6], count, *self.sizes[7:]
        return dataclasses.replace(self, y=y, sizes=sizes, bias=bias, skipped=self.skipped + first)

    def call(self, memory: Memory) -> Call:
        pitches = [(view and view.pitch()) or 0 for view in (self.x, self.other, self.y)]
        weights = self.pack.data[self.skipped * self.pack.per_output :]
        x, *tensors = map(memory.address, (self.x, weights, self.bias, self.other, self.y))
        rest = activation_code(self.act), self.winograd, memory.threads
        return memory.kernels.conv2d, ((*self.sizes, *pitches, self.join), x, bool(pitches[0]), *tensors, *rest)


@dataclass(frozen=True, eq=False)
class PlanarConvolution(Convolution):
    """On an image as callers lay it out."""

    needs: ClassVar = Convolution.needs | {"x": is_planar}


def _add(builder: Builder, pack: Pack, x: View, bias: Any, residual: Any, y: View, act: Any, winograd: bool) -> None:
    require(bias is None or tuple(bias.shape) == (pack.outputs,))
    x, other, y, sizes = placed(pack, x, residual, y)
    kind = PlanarConvolution if reads_planes(pack, x) else Convolution
    builder.add(kind(x, other, y, sizes, as_vector(bias), act, pack, winograd))


_packs: "weakref.WeakValueDictionary[Any, Pack]" = weakref.WeakValueDictionary()


def _shared_pack(kernels: ModuleType, weight: Any, geometry: Geometry) -> Pack:
    """For a weight that no layer has packed. The plans for other shapes use it too."""
    require(isinstance(weight, Tensor))
    as_view(weight)
    key = kernels, contents_of(weight), geometry
    return _packs.get(key) or _packs.setdefault(key, Pack(kernels, weight, geometry, key))


@lowers("convolution")
def _convolution(builder: Builder, outputs: list[View], x: View, weight: Any, bias: Any, *arguments: Any) -> None:
    stride, padding, dilation, transposed, _, groups = arguments
    require(not transposed and len(x.shape) == 4)
    pack = _shared_pack(builder.kernels, weight, Geometry(pair(stride), pair(padding), pair(dilation), groups))
    _add(builder, pack, x, bias, None, outputs[0], None, False)


@lowers("addmm")
def _linear(
    builder: Builder, outputs: list[View], bias: Any, x: View, weight: Any, beta: Any = 1, alpha: Any = 1
) -> None:
    require(beta == alpha == 1 and isinstance(weight, Tensor))
    _add(builder, _shared_pack(builder.kernels, weight.T, Geometry()), x, bias, None, outputs[0], None, False)


@lowers("mm")
def _product(builder: Builder, outputs: list[View], a: View | Tensor, b: View | Tensor) -> None:
    _linear(builder, outputs, None, as_view(a), b) if isinstance(b, Tensor) else batched_product(builder, outputs, a, b)

"""Norms, softmax, sums and means."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from normopt.compiler.steps.base import Builder, Call, Memory, Step, as_vector, as_view, is_rows, lowers, require
from normopt.compiler.views import View
from normopt.ops import native
from normopt.ops.activations import ACTIVATIONS
from normopt.ops.native.guards import FLOAT32, activation_code, check_eps


@dataclass(frozen=True, eq=False)
class _OnRows(Step):
    needs: ClassVar = {"x": is_rows, "y": is_rows}
    overwrites = ("x",)

    x: View
    y: View

    def _rows(self, memory: Memory) -> tuple[Any, ...]:
        x, y = self.x, self.y
        return memory.address(x), memory.address(y), math.prod(x.shape[:-1]), x.shape[-1], x.pitch(), y.pitch()


@dataclass(frozen=True, eq=False)
class Softmax(_OnRows):
    def call(self, memory: Memory) -> Call:
        return memory.kernels.softmax, (*self._rows(memory), memory.threads)


@dataclass(frozen=True, eq=False)
class LayerNorm(_OnRows):
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    centre: bool  # or else it is an RMSNorm

    def call(self, memory: Memory) -> Call:
        gains = memory.address(self.weight), memory.address(self.bias)
        return memory.kernels.layer_norm, (*self._rows(memory), *gains, self.eps, self.centre, memory.threads)


@dataclass(frozen=True, eq=False)
class GroupNorm(Step):
    needs: ClassVar = {"x": View.is_contiguous, "y": View.is_contiguous}

    x: View
    y: View
    channels_last: bool  # whether the channels are the views' last axis, or their second
    groups: int
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    act: str | None

    def followed_by(self, operation: str, other: View | None) -> Self | None:
        return dataclasses.replace(self, act=operation) if operation in ACTIVATIONS and not self.act else None

    def call(self, memory: Memory) -> Call:
        batch, channels = self.x.shape[0], self.x.shape[-1 if self.channels_last else 1]
        sizes = batch, channels, self.x.elements // (batch * channels), self.channels_last, self.groups
        x, y, *gains = map(memory.address, (self.x, self.y, self.weight, self.bias))
        rest = self.eps, activation_code(self.act), 0, memory.threads
        return memory.kernels.group_norm, (FLOAT32, x, y, *sizes, FLOAT32, *gains, *rest)


@dataclass(frozen=True, eq=False)
class Sum(Step):
    needs: ClassVar = {"x": View.is_contiguous, "y": View.is_contiguous}

    x: View
    y: View
    inner: int  # the elements after the axes that it adds along
    mean: bool

    def call(self, memory: Memory) -> Call:
        sizes = self.y.elements // self.inner, self.x.elements // self.y.elements, self.inner
        return memory.kernels.reduce, (
            memory.address(self.x),
            memory.address(self.y),
            *sizes,
            self.mean,
            memory.threads,
        )


@lowers("_softmax")
def _softmax(builder: Builder, outputs: list[View], x: View, dim: int, _: bool) -> None:
    require(x.shape)
    builder.add(Softmax(as_view(x).moved_last(dim), as_view(outputs[0]).moved_last(dim)))


@lowers("native_layer_norm")
def _layer_norm(builder: Builder, outputs: list[View], x: View, shape: Any, weight: Any, bias: Any, eps: float) -> None:
    require(len(shape) == 1)
    builder.require_unused(*outputs[1:])
    builder.add(LayerNorm(as_view(x), as_view(outputs[0]), as_vector(weight), as_vector(bias), eps, True))


@lowers("rms_norm")
def _rms_norm(
    builder: Builder,
    outputs: list[View],
    input: View,
    normalized_shape: Any,
    weight: Any = None,
    eps: float | None = None,
) -> None:
    require(len(normalized_shape) == 1)
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    builder.add(LayerNorm(as_view(input), as_view(outputs[0]), as_vector(weight), None, eps, False))


@lowers(native.group_norm_act)
def _group_norm_act(builder: Builder, outputs: list[View], _: Any, x: View, groups: int, *arguments: Any) -> None:
    weight, bias, eps, act = arguments
    check_eps(eps)
    x, y = as_view(x), as_view(outputs[0])
    if channels_last := x.strides[1] == 1:
        x, y = x.moved_last(1), y.moved_last(1)
    builder.add(GroupNorm(x, y, channels_last, groups, as_vector(weight), as_vector(bias), eps, act))


@lowers("native_group_norm")
def _group_norm(builder: Builder, outputs: list[View], x: View, weight: Any, bias: Any, *sizes: Any) -> None:
    builder.require_unused(*outputs[1:])
    _group_norm_act(builder, outputs, None, x, sizes[-2], weight, bias, sizes[-1], None)


def _reduce(
    mean: bool,
    builder: Builder,
    outputs: list[View],
    x: View,
    dim: Sequence[int] | None = None,
    keepdim: bool = False,
    **_: Any,
) -> None:
    x, y, rank = as_view(x), as_view(outputs[0]), len(x.shape)
    require(rank)
    reduced = {axis % rank for axis in dim or range(rank)}
    kept = [axis for axis in range(rank) if axis not in reduced]
    places = {axis: axis if keepdim else place for place, axis in enumerate(kept)}
    # In the order of x's memory, where the reduced axes are usually neighbours.
    order = sorted(range(rank), key=lambda axis: -x.strides[axis])
    last = max((n for n, axis in enumerate(order) if axis in reduced and x.shape[axis] > 1), default=0)
    outer, inner = ([axis for axis in part if axis in kept] for part in (order[:last], order[last:]))
    x, y = x.permuted(*outer, *[a for a in order if a in reduced], *inner), y.permuted(*map(places.get, outer + inner))  # type: ignore[arg-type]
    builder.add(Sum(x, y, math.prod(y.shape[len(outer) :]), mean))


lowers("sum")(functools.partial(_reduce, False))
lowers("mean")(functools.partial(_reduce, True))

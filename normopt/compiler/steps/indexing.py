"""Operators that read or make indices."""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from normopt.compiler.sizes import Int, Size
from normopt.compiler.steps.base import Builder, Call, Operand, Step, dense, lowers, require
from normopt.compiler.steps.pointwise import Pointwise, assign, computed
from normopt.compiler.steps.rows import arranged, comparable, reduce
from normopt.compiler.views import View, nest


@dataclass(frozen=True, eq=False)
class Arange(Step):
    needs: ClassVar = {"y": View.is_contiguous}

    y: View
    start: Int
    step: int

    def call(self) -> Call:
        return {"kernel": "arange", "y": dense(self.y, self.y.elements), "start": self.start, "step": self.step}


@dataclass(frozen=True, eq=False)
class Take(Step):
    """`x` has the axes of `y`, and then one for each of `indices`, which have the shape of `y`."""

    needs: ClassVar = {"x": View.is_simple, "y": View.is_simple}

    x: View
    y: View
    indices: tuple[View, ...]
    wraps: bool  # whether a negative index counts from the end

    @functools.cached_property
    def reads(self) -> list[View]:
        return [self.x, *self.indices]

    def mapped(self, function: Callable[[View], View | None]) -> Self | None:
        return super().mapped(function) if all(function(index) == index for index in self.indices) else None

    def call(self) -> Call:
        rank, x = len(self.y.shape), self.x
        loops = nest([self.y, x.permuted(*range(rank)), *self.indices]) or [(1, (0,) * (2 + len(self.indices)))]
        shape, (own, read, *others) = [size for size, _ in loops], zip(*(steps for _, steps in loops), strict=True)
        sizes = [size if stride else 1 for size, stride in zip(shape, read, strict=True)]
        return {
            "kernel": "take",
            "x": Operand(x, (*sizes, *x.shape[rank:]), (*read, *x.strides[rank:])),
            "y": Operand(self.y, shape, own),
            "indices": [Operand(index, shape, steps) for index, steps in zip(self.indices, others, strict=True)],
            "wraps": self.wraps,
        }


@dataclass(frozen=True, eq=False)
class TopK(Step):
    """The indices alone."""

    needs: ClassVar = {"x": View.is_contiguous, "y": View.is_contiguous}

    x: View
    y: View
    sizes: tuple[Int, Int, Int]  # as for `Reduce`
    count: Int
    largest: bool
    nan_first: bool
    ties: str | None = None

    def call(self) -> Call:
        x, y = dense(self.x, *self.sizes), dense(self.y, self.sizes[0], self.count, self.sizes[2])
        order = {"largest": self.largest, "nan_first": self.nan_first, "ties": self.ties}
        return {"kernel": "top_k", "x": x, "y": y, **order}


def arange(builder: Builder, count: Int, start: Int = 0, step: int = 1) -> View:
    if isinstance(count, int) and isinstance(start, int):
        return View.constant(torch.arange(count, device="cpu") * step + start)
    builder.add(Arange(y := View.new([count], torch.int64), start, step))
    return y


def placed(x: View, axes: Sequence[int], shape: Sequence[Int]) -> View:
    """Broadcast to this shape, of which its own axes become these."""
    sizes, own = dict(zip(axes, x.shape, strict=True)), dict(zip(axes, x.axes, strict=True))
    every = range(len(shape))
    spread = x._replace(shape=tuple(sizes.get(n, 1) for n in every), axes=tuple(own.get(n, ()) for n in every))
    return spread.expanded(shape)


def take(builder: Builder, x: View, y: View, indices: Mapping[int, View], kept: Sequence[int], wraps: bool) -> None:
    """`indices` has those for some axes of `x`, in the shape of `y`. Its other axes become the `kept` ones of `y`."""
    rank, remaining = len(y.shape), iter(kept)
    places = [rank + list(indices).index(n) if n in indices else next(remaining) for n in range(len(x.shape))]
    require(x.buffer is not y.buffer)
    source = placed(x, places, (*y.shape, *(x.shape[n] for n in indices)))
    builder.add(Take(source, y, tuple(indices.values()), wraps))


def select(builder: Builder, x: View, y: View, axis: int, index: View) -> None:
    """The axes of `index` take the place of this one."""
    own = range(axis, axis + len(index.shape))
    take(builder, x, y, {axis: placed(index, own, y.shape)}, [n for n in range(len(y.shape)) if n not in own], False)


def as_index(builder: Builder, index: View | Tensor) -> View:
    require(index.dtype in (torch.int32, torch.int64))
    view = builder.view(index.long() if isinstance(index, Tensor) else index)
    return view if view.dtype is torch.int64 else computed(builder, view, view.shape, torch.int64)


@lowers("arange")
def _arange(builder: Builder, outputs: list[View], *bounds: Any, **_: Any) -> None:
    y, start, step = builder.view(outputs[0]), bounds[0] if bounds[1:] else 0, bounds[2] if bounds[2:] else 1
    if isinstance(start, float) or isinstance(step, float):
        require(y.dtype in (torch.float32, torch.float64) and not isinstance(start, Size))
        assign(builder, ("mul_add", arange(builder, y.elements), float(step), float(start)), y)
    elif y.dtype is torch.int64:
        builder.add(Arange(y, start, step))
    else:
        assign(builder, arange(builder, y.elements, start, step), y)


def spread_indices(builder: Builder, x: View, indices: Sequence[Any]) -> tuple[list[Int], dict[int, View], list[int]]:
    """The shape of `x[indices]`, the indices in that shape, and what becomes of the other axes of `x`."""
    given = {n: as_index(builder, index) for n, index in enumerate(indices) if index is not None}
    require(given)
    along = itertools.zip_longest(*(reversed(index.shape) for index in given.values()), fillvalue=1)
    common = [next((size for size in sizes if size != 1), 1) for sizes in along][::-1]
    kept = [size for n, size in enumerate(x.shape) if n not in given]
    # As in NumPy, the indices' axes come first unless they stand together.
    first = min(given) if max(given) - min(given) < len(given) else 0
    shape, own = [*kept[:first], *common, *kept[first:]], range(first, first + len(common))
    spread = {n: placed(index, own[len(own) - len(index.shape) :], shape) for n, index in given.items()}
    return shape, spread, [n for n in range(len(shape)) if n not in own]


@lowers("index")
def _index(builder: Builder, outputs: list[View], x: View | Tensor, indices: Sequence[Any]) -> None:
    x = builder.view(x)
    take(builder, x, builder.view(outputs[0]), *spread_indices(builder, x, indices)[1:], True)


@lowers("index_select")
def _index_select(builder: Builder, outputs: list[View], x: View | Tensor, dim: int, index: View | Tensor) -> None:
    require(x.shape)
    places = as_index(builder, index)
    select(builder, builder.view(x), builder.view(outputs[0]), dim % len(x.shape), places.expanded([places.elements]))


@lowers("embedding")
def _embedding(builder: Builder, outputs: list[View], weight: View | Tensor, indices: View | Tensor, *_: Any) -> None:
    select(builder, builder.view(weight), builder.view(outputs[0]), 0, as_index(builder, indices))


@lowers("gather")
def _gather(builder: Builder, outputs: list[View], x: View | Tensor, dim: int, index: View | Tensor, **_: Any) -> None:
    source, y = builder.view(x), builder.view(outputs[0])
    require(x.shape and len(x.shape) == len(y.shape))
    kept = [n for n in range(len(y.shape)) if n != dim % len(y.shape)]
    for n in kept:
        source = source.narrowed(n, 0, y.shape[n])
    take(builder, source, y, {dim % len(y.shape): as_index(builder, index)}, kept, False)


@lowers("flip")
def _flip(builder: Builder, outputs: list[View], x: View | Tensor, dims: Sequence[int]) -> None:
    y = builder.view(outputs[0])
    require(y.shape)
    flipped = sorted(dim % len(y.shape) for dim in dims)
    if len(flipped) == 1 and (size := y.shape[axis := flipped[0]]) in (1, 2, 3, 4):  # as from RGB to BGR
        for n in range(size):  # type: ignore[arg-type]
            builder.add(Pointwise(builder.view(x).narrowed(axis, size - 1 - n, 1), y.narrowed(axis, n, 1)))
        return
    indices = {n: placed(arange(builder, y.shape[n], y.shape[n] - 1, -1), [n], y.shape) for n in flipped}
    take(builder, builder.view(x), y, indices, [n for n in range(len(y.shape)) if n not in indices], False)


def diagonals(builder: Builder, rows: Int, columns: Int) -> Any:
    """A formula for each element's column less its row."""
    return "sub", arange(builder, columns), placed(arange(builder, rows), [0], (rows, columns))


def _triangle(lower: bool, builder: Builder, outputs: list[View], x: View, diagonal: int = 0) -> None:
    y = builder.view(outputs[0])
    sides = diagonals(builder, *y.shape[-2:]), float(diagonal)
    require(x.buffer is not y.buffer or x == y)
    assign(builder, ("where", ("less_equal", *(sides if lower else sides[::-1])), builder.view(x), 0.0), y)


def _arg_extreme(
    largest: bool, builder: Builder, outputs: list[View], x: View, dim: Any = None, keepdim: Any = 0
) -> None:
    x, y = comparable(builder, x), builder.view(outputs[0])
    # With no `dim`, the elements count in the order of the axes, and not of memory.
    found = (x, y, (1, x.elements, 1)) if dim is None else arranged(x, y, [dim])
    builder.add(TopK(*found, 1, largest, True))


def _extreme(largest: bool, builder: Builder, outputs: list[View], x: View, *args: Any, **keywords: Any) -> None:
    """Whichever result is not used is dropped later."""
    reduce("max" if largest else "min", builder, outputs, x, args[:1])
    if args:
        _arg_extreme(largest, builder, outputs[1:], x, args[0])


for _name, _which in {"max": True, "min": False}.items():
    lowers(_name)(functools.partial(_extreme, _which))
    lowers(f"arg{_name}")(functools.partial(_arg_extreme, _which))
    lowers("tril" if _which else "triu")(functools.partial(_triangle, _which))


def _rank(builder: Builder, outputs: list[View], x: View, count: Int, dim: int, largest: bool, ties: Any) -> None:
    require(x.shape)
    rows, indices = comparable(builder, x).moved_last(dim), builder.view(outputs[1])
    sizes = math.prod(rows.shape[:-1]), rows.shape[-1], 1
    builder.add(TopK(rows, indices.moved_last(dim), sizes, count, largest, False, ties))
    _gather(builder, outputs, x, dim, indices)


@lowers("topk")
def _top_k(
    builder: Builder, outputs: list[View], x: View, k: Int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> None:
    _rank(builder, outputs, x, k, dim, largest, "topk" if sorted else "unsorted_topk")


@lowers("sort")
def _sort(
    builder: Builder, outputs: list[View], x: View, dim: int = -1, descending: bool = False, stable: Any = None
) -> None:
    _rank(builder, outputs, x, x.shape[dim] if x.shape else 1, dim, descending, None if stable else "sort")

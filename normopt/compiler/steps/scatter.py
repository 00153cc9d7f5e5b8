"""Operators that write where indices say."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from normopt.compiler.steps.base import Builder, Call, Operand, Step, as_view, dense, lowers, require
from normopt.compiler.steps.indexing import as_index, placed, spread_indices
from normopt.compiler.steps.pointwise import INTEGERS, Pointwise, assign, computed
from normopt.compiler.steps.rows import joined
from normopt.compiler.views import View

# By torch's name: how the kernel combines, and the value that this leaves as it is.
_REDUCTIONS = {
    **dict.fromkeys(("add", "sum", "mean"), ("add", 0.0)),
    **dict.fromkeys(("multiply", "prod"), ("mul", 1.0)),
    "amax": ("max", -math.inf),
    "amin": ("min", math.inf),
}


@dataclass(frozen=True, eq=False)
class Put(Step):
    """`y` is `x`, combined with each of `values` in turn. `indices` have the shape of those."""

    needs: ClassVar = {"x": View.is_contiguous, "values": View.is_simple, "y": View.is_contiguous}
    overwrites = ("x",)

    x: View
    values: View
    y: View
    indices: tuple[View, ...]
    axes: tuple[int, ...]  # what gives each coordinate in `y`: an axis of `values`, or after those one of `indices`
    combine: str
    wraps: bool

    @functools.cached_property
    def reads(self) -> list[View]:
        return [self.x, self.values, *self.indices]

    def mapped(self, function: Callable[[View], View | None]) -> Self | None:
        indices, step = tuple(map(function, self.indices)), super().mapped(function)
        return step.changed(indices=indices) if step and all(x and x.is_simple() for x in indices) else None

    def call(self) -> Call:
        values, *indices = (Operand(x, x.shape, x.strides) for x in (self.values, *self.indices))
        views = {"x": dense(self.x, *self.x.shape), "y": dense(self.y, *self.y.shape), "values": values}
        options = {"axes": self.axes, "combine": self.combine, "wraps": self.wraps}
        return {"kernel": "put", **views, "indices": indices, **options}


def _put(
    builder: Builder, x: View, y: View, values: View, indices: Mapping[int, View], kept: Sequence[int],
    combine: str = "replace", wraps: bool = False,
) -> None:  # fmt: skip
    """As `take`, the other way round."""
    require(y.shape and values.shape and x.dtype is y.dtype is values.dtype and y.dtype in (torch.float32, *INTEGERS))
    require(combine == "replace" or y.dtype.itemsize > 1)
    require(all(view.buffer is not y.buffer for view in (values, *indices.values())))
    order, walked = y.order(), dict(zip((n for n in range(len(y.shape)) if n not in indices), kept, strict=True))
    # The loops follow the result's memory. Those along which an index can recur keep their order, so the last one wins.
    free = [n for n in range(len(values.shape)) if n not in kept]
    loops = list(dict.fromkeys(loop for n in order for loop in ([walked[n]] if n in walked else free)))
    loops.sort(key=lambda loop: values.shape[loop] != 1)
    axes = tuple(loops.index(walked[n]) if n in walked else len(loops) + list(indices).index(n) for n in order)
    places = tuple(index.permuted(*loops) for index in indices.values())
    builder.add(Put(x.permuted(*order), values.permuted(*loops), y.permuted(*order), places, axes, combine, wraps))


def _constant(value: Any, dtype: torch.dtype) -> View:
    return View.constant(torch.full((), value, dtype=dtype, device="cpu"))


def _values(builder: Builder, values: Any, y: View, shape: Sequence[Any]) -> View:
    return (builder.view(values) if isinstance(values, View | Tensor) else _constant(values, y.dtype)).expanded(shape)


@lowers("scatter", "scatter_reduce")
def _scatter(
    builder: Builder, outputs: list[View], x: Any, dim: int, index: Any, source: Any, reduce: str | None = None,
    include_self: bool = True,
) -> None:  # fmt: skip
    x, y, index = builder.view(x), builder.view(outputs[0]), as_index(builder, index)
    require(y.shape and len(index.shape) == len(y.shape))
    if isinstance(source, View | Tensor):
        source = builder.view(source)
        require(len(source.shape) == len(y.shape))
        for n, size in enumerate(index.shape):
            source = source.narrowed(n, 0, size)
    axis, (combine, neutral) = dim % len(y.shape), _REDUCTIONS[reduce] if reduce else ("replace", 0.0)

    def scattered(start: View, values: Any, how: str, result: View | None = None) -> View:
        result = result or View.new(y.shape, y.dtype, y.order())
        kept = [n for n in range(len(y.shape)) if n != axis]
        _put(builder, start, result, _values(builder, values, y, index.shape), {axis: index}, kept, how)
        return result

    require(y.dtype is torch.float32 or (reduce != "mean" and (include_self or math.isfinite(neutral))))
    x = x if include_self else scattered(x, neutral, "replace")
    if reduce == "mean":
        counts = scattered(computed(builder, float(include_self), y.shape, order=y.order()), 1.0, "add")
        assign(builder, ("div", scattered(x, source, "add"), ("at_least", counts, 1.0)), y)
    else:
        scattered(x, source, combine, y)


lowers("scatter_add")(functools.partial(_scatter, reduce="add"))


@lowers("index_put", "_index_put_impl", "_unsafe_index_put")
def _index_put(
    builder: Builder, outputs: list[View], x: Any, indices: Any, values: Any, accumulate: bool = False, *_: Any
) -> None:
    y = builder.view(outputs[0])
    shape, spread, kept = spread_indices(builder, y, indices)
    require(len(values.shape) <= len(shape))
    combine = "add" if accumulate else "replace"
    _put(builder, builder.view(x), y, _values(builder, values, y, shape), spread, kept, combine, True)


def _along(
    combine: str, wraps: bool, builder: Builder, outputs: list[View], x: Any, dim: int, index: Any, source: Any,
    alpha: Any = 1,
) -> None:  # fmt: skip
    y, index = builder.view(outputs[0]), as_index(builder, index)
    require(y.shape and len(getattr(source, "shape", ())) in (0, len(y.shape)))
    axis = dim % len(y.shape)
    shape = [index.elements if n == axis else size for n, size in enumerate(y.shape)]
    values = _values(builder, source, y, shape)
    if alpha != 1:
        values = computed(builder, ("mul", as_view(values), float(alpha)), shape, order=values.order())
    indices = {axis: placed(index.expanded([index.elements]), [axis], shape)}
    _put(builder, builder.view(x), y, values, indices, [n for n in range(len(shape)) if n != axis], combine, wraps)


lowers("index_add")(functools.partial(_along, "add", False))
lowers("index_copy")(functools.partial(_along, "replace", False))
lowers("index_fill")(functools.partial(_along, "replace", True))


@lowers("max_unpool2d", "max_unpool3d")
def _max_unpool(builder: Builder, outputs: list[View], x: Any, indices: Any, size: Sequence[Any], *_: Any) -> None:
    x, y, rank = as_view(x), as_view(outputs[0]), len(size)
    leading = len(y.shape) - rank
    order = [*range(leading - 1), *range(leading, len(y.shape)), leading - 1]  # channels_last
    zeros, result = computed(builder, 0.0, y.shape, order=order), View.new(y.shape, order=order)
    _put(builder, joined(zeros, rank), joined(result, rank), x, {leading: as_index(builder, indices)}, range(leading))
    builder.add(Pointwise(result, y))

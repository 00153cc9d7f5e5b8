"""Variances, vector norms, running sums and the relatives of softmax."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from normopt.compiler.sizes import Int, value
from normopt.compiler.steps.base import Builder, Call, Step, as_view, dense, lowers, require, takes_integers
from normopt.compiler.steps.functions import power
from normopt.compiler.steps.pointwise import INTEGERS, Formula, Pointwise, assign, computed, truth
from normopt.compiler.steps.rows import arranged, reduce, reduced_axes
from normopt.compiler.views import View


@dataclass(frozen=True, eq=False)
class _AlongTerms(Step):
    needs: ClassVar = {"x": View.is_contiguous, "y": View.is_contiguous}

    x: View
    y: View
    sizes: tuple[Int, Int, Int]  # as for `Reduce`


@dataclass(frozen=True, eq=False)
class Variance(_AlongTerms):
    correction: float
    root: bool

    def call(self) -> Call:
        x, y = dense(self.x, *self.sizes), dense(self.y, *self.sizes[::2])
        return {"kernel": "variance", "x": x, "y": y, "correction": self.correction, "root": self.root}


@dataclass(frozen=True, eq=False)
class Cumsum(_AlongTerms):
    products: bool

    def call(self) -> Call:
        x, y = dense(self.x, *self.sizes), dense(self.y, *self.sizes)
        return {"kernel": "cumsum", "x": x, "y": y, "products": self.products or None}


def _floats(builder: Builder, formula: Formula, like: View) -> View:
    is_ready = isinstance(formula, View) and formula.dtype is torch.float32
    return formula if is_ready else computed(builder, formula, like.shape, order=like.order())  # type: ignore[no-any-return]


def _reduced(builder: Builder, operation: str, formula: Formula, x: View, dim: Any, shape: Any = None) -> View:
    """Of a formula that has the shape of `x`. By default, the axes stay."""
    axes = reduced_axes(x, dim)
    y = View.new([1 if n in axes else size for n, size in enumerate(x.shape)] if shape is None else shape)
    reduce(operation, builder, [y], _floats(builder, formula, x), dim)
    return y


def _variance(
    root: bool, builder: Builder, outputs: list[View], x: View, dim: Any = None, *, correction: Any = None, **_: Any
) -> None:
    correction = float(1 if correction is None else correction)
    require(math.isfinite(correction))
    builder.add(Variance(*arranged(as_view(x), as_view(outputs[0]), dim), correction, root))
    if outputs[1:]:
        reduce("mean", builder, outputs[1:], x, dim)


lowers("var", "var_mean")(functools.partial(_variance, False))
lowers("std", "std_mean")(functools.partial(_variance, True))


@lowers("linalg_vector_norm")
def _vector_norm(
    builder: Builder, outputs: list[View], x: View, order: float = 2, dim: Any = None, *_: Any, **__: Any
) -> None:
    x, y, order = as_view(x), as_view(outputs[0]), float(order)
    if math.isinf(order):
        assign(builder, _reduced(builder, "max" if order > 0 else "min", ("abs", x), x, dim, y.shape), y)
    else:
        terms = power(x if order == 2 else ("abs", x), order) if order else truth(x)
        assign(builder, power(_reduced(builder, "sum", terms, x, dim, y.shape), 1 / (order or 1)), y)


@lowers("_log_softmax")
def _log_softmax(builder: Builder, outputs: list[View], x: View, dim: int, _: bool) -> None:
    shifted = "sub", as_view(x), _reduced(builder, "max", x, x, [dim])
    total = _reduced(builder, "sum", ("exp", shifted), x, [dim])
    assign(builder, ("sub", shifted, computed(builder, ("log", total), total.shape)), as_view(outputs[0]))


@lowers("logsumexp")
def _logsumexp(builder: Builder, outputs: list[View], x: View, dim: Sequence[int], keepdim: bool = False) -> None:
    most, y = _reduced(builder, "max", as_view(x), x, dim), as_view(outputs[0])
    shift = computed(builder, ("where", ("equal", ("abs", most), math.inf), 0.0, most), most.shape)
    total = _reduced(builder, "sum", ("exp", ("sub", x, shift)), x, dim, y.shape)
    kept = [n for n in range(len(x.shape)) if keepdim or n not in reduced_axes(x, dim)]
    assign(builder, ("add", ("log", total), shift.permuted(*kept)), y)


def _count(operation: str, builder: Builder, outputs: list[View], x: View, dim: Any = None, *_: Any, **__: Any) -> None:
    """A sum of bytes stays exact for as long as its result is, since it only grows. One of signed integers may not."""
    x, y = builder.view(x), builder.view(outputs[0])
    if x.dtype is y.dtype is torch.float32:
        axis, *others = reduced_axes(x, dim)
        if not others and x.strides[axis] == 1 and x.shape[axis] in (2, 3, 4):  # too few for the kernel's vectors
            kept = [n for n in range(len(x.shape)) if n != axis or len(y.shape) == len(x.shape)]
            terms = [x.narrowed(axis, n, 1).permuted(*kept) for n in range(value(x.shape[axis]))]
            total: Formula = functools.reduce(lambda a, b: ("add", a, b), terms, 0.0)  # type: ignore[arg-type,return-value]
            return assign(builder, total if operation == "sum" else ("div", total, float(len(terms))), y)
        return reduce(operation, builder, outputs, x, dim)
    if x.dtype in (torch.int32, torch.int64) and y.dtype is torch.int64 and takes_integers(builder, x):
        return _total(False, builder, outputs, x, dim)
    # torch adds 16-bit floats up in float32 too.
    is_float = y.dtype is torch.float32 or (y.dtype is x.dtype and y.dtype in (torch.float16, torch.bfloat16))
    require(is_float or (x.dtype in (torch.bool, torch.uint8) and y.dtype in INTEGERS and y.dtype is not torch.bool))
    assign(builder, _reduced(builder, operation, x, x, dim, y.shape), y)


def _test(operation: str, builder: Builder, outputs: list[View], x: View, dim: Any = None, *_: Any) -> None:
    require(dim is None or isinstance(dim, int) or dim)  # an empty list is no axis here
    x, y, dim = builder.view(x), builder.view(outputs[0]), [dim] if isinstance(dim, int) else dim
    assign(builder, _reduced(builder, operation, truth(x), x, dim, y.shape), y)


for _name, _function, _operation in (
    ("sum", _count, "sum"), ("mean", _count, "mean"), ("any", _test, "max"), ("all", _test, "min")
):  # fmt: skip
    lowers(_name)(functools.partial(_function, _operation))


def _terms(builder: Builder, x: View, y: View) -> View:
    """The kernel works in double precision, so integers are exact wherever they are not declined."""
    require(y.dtype is torch.float32 or (y.dtype is torch.int64 and not x.dtype.is_floating_point))
    return _floats(builder, x if y.dtype is torch.float32 or x.dtype.itemsize == 1 else ("whole", x), x)


def _running(products: bool, builder: Builder, outputs: list[View], x: View, dim: int, **_: Any) -> None:
    x, y = builder.view(x), builder.view(outputs[0])
    require(x.shape and x.buffer is not y.buffer)
    order, sums = x.order(), View.new(x.shape, order=x.order())
    place = order.index(dim % len(order))
    sizes: Any = [math.prod(x.shape[n] for n in part) for part in (order[:place], [dim], order[place + 1 :])]
    builder.add(Cumsum(_terms(builder, x, y).permuted(*order), sums.permuted(*order), sizes, products))
    assign(builder, sums, y)


def _total(products: bool, builder: Builder, outputs: list[View], x: View, dim: Any = None, *_: Any, **__: Any) -> None:
    """The last of the running sums or products."""
    x, y = builder.view(x), builder.view(outputs[0])
    require(y.dtype is torch.float32 or takes_integers(builder, x))
    terms, y, sizes = arranged(_terms(builder, x, y), y, [dim] if isinstance(dim, int) else dim)
    builder.add(Cumsum(terms, running := View.new(sizes), sizes, products))
    last = View.new(y.shape)
    builder.add(
        Pointwise(running.narrowed(1, sizes[1] - 1, 1), View.new([sizes[0], 1, sizes[2]])._replace(buffer=last.buffer))
    )
    assign(builder, last, y)


lowers("cumsum")(functools.partial(_running, False))
lowers("cumprod")(functools.partial(_running, True))
lowers("prod")(functools.partial(_total, True))

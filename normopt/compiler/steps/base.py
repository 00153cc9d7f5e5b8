"""What every step is, and how an operator becomes steps."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from normopt.compiler.sizes import Int
from normopt.compiler.views import View, dense_strides
from normopt.kernels import Unsupported
from normopt.ops.reference import is_round

F = TypeVar("F", bound=Callable[..., None])
Call = dict[str, Any]  # a step of a program, whose sizes, views, tensors and filters `Program` has yet to name


class Padding(NamedTuple):
    """What a convolution can read in place of a padded copy."""

    x: View
    amounts: Sequence[Int]  # as `F.pad` takes them
    border: str = "zeros"  # or "reflect" or "replicate"


class Builder(Protocol):
    """What a lowering adds its steps to."""

    steps: list["Step"]
    winograd: bool
    # Whether an operator is left to torch where its last bits could decide a mask's pixels, or where torch is faster.
    exact_masks: bool
    feeds_layers: bool  # whether only layers read this operator's result, at most after some plain arithmetic
    paddings: dict[View, Padding]  # by the result

    def view(self, x: View | Tensor) -> View:
        """Raises Unsupported for one that the pointwise kernel does not take."""

    def operand(self, x: Tensor) -> Tensor | float:
        """A constant, as a formula is to have it."""

    def add(self, step: "Step") -> None:
        """With a copy in place of each view that the step cannot take as it is."""

    def require_unused(self, *views: View) -> None: ...


def is_rows(view: View) -> bool:
    return view.pitch() is not None


@dataclass(frozen=True, eq=False)
class Step:
    """It writes its field `y`, and reads its other views."""

    # What a field's view must be like. A contiguous one always is.
    needs: ClassVar[dict[str, Callable[[View], bool]]] = {}
    overwrites: ClassVar[tuple[str, ...]] = ()  # the fields whose very memory `y` may be
    tolerance: ClassVar[float] = 1e-4  # see `replayer.Plan`

    @property
    def mixes(self) -> bool:
        """Whether it is a layer with weights, after which the last bits are not torch's anyway."""
        return any(getattr(self, name, None) is not None for name in ("filter", "weight"))

    @property
    def may_raise(self) -> bool:
        """For some values, as for an index out of range or a division of integers by zero. The model may catch that."""
        return any(view.dtype in (torch.int32, torch.int64) for view in self.reads)

    @functools.cached_property
    def reads(self) -> list[View]:
        return [view for name in self.needs if name != "y" and (view := getattr(self, name)) is not None]

    @functools.cached_property
    def writes(self) -> list[View]:
        return [vars(self)["y"]]

    def overwritable(self) -> list[View]:
        return [view for name in self.overwrites if (view := getattr(self, name)) is not None]

    def changed(self, **fields: Any) -> Self | None:
        """With these fields, if its kernel can take them."""
        fits = all(x is None or name not in self.needs or self.needs[name](x) for name, x in fields.items())
        return dataclasses.replace(self, **fields) if fits else None

    def mapped(self, function: Callable[[View], View | None]) -> Self | None:
        """With `function` of each view, if that gives views which its kernel can take."""
        views = {name: function(view) for name in self.needs if (view := getattr(self, name)) is not None}
        return None if None in views.values() else self.changed(**views)

    def followed_by(self, operation: str, other: View | None) -> Self | None:
        """One step that also applies an activation to its result, or does "add" or "mul" with `other`.

        For "leaky", `other` has the slope of each element.
        """
        return None

    def call(self) -> Call:
        """As docs/native-file.md describes it."""
        raise NotImplementedError

    def __str__(self) -> str:
        shapes = [", ".join("x".join(map(str, v.shape)) for v in views) for views in (self.reads, self.writes)]
        return f"{type(self).__name__} {shapes[0]} -> {shapes[1]}"


# By the name of an ATen operator, or by a kernel of `ops` or its class.
LOWERINGS: dict[Any, Callable[..., None]] = {}


def lowers(*keys: Any, table: dict[Any, Callable[..., None]] = LOWERINGS) -> Callable[[F], F]:
    """For `function(builder, outputs, *the operator's arguments)`; a kernel comes before its own arguments.

    Where that raises Unsupported, the step calls back into torch.
    """

    def register(function: F) -> F:
        table.update(dict.fromkeys(keys, function))
        return function

    return register


def require(condition: object) -> None:
    if not condition:
        raise Unsupported("the kernel does not take these arguments")


def follows_a_layer(builder: Builder, x: View) -> bool:
    """Whether it holds activations. If not, it may be a mask or a map of labels, whose every bit can count."""
    sources = {x.buffer}
    for step in reversed(builder.steps):
        if any(view.buffer in sources for view in step.writes):
            if step.mixes:
                return True
            sources.update(view.buffer for view in step.reads if view.dtype.is_floating_point)
    return False


def takes_integers(builder: Builder, x: View | Tensor) -> bool:
    """For a reduction, which fails from 2^24 on. A module leaves it to torch, unless they depend on sizes alone."""
    sources = {x.buffer} if isinstance(x, View) and builder.exact_masks else set()
    for step in reversed(builder.steps):
        if any(view.buffer in sources for view in step.writes):
            sources.update(view.buffer for view in step.reads)
    return sources.isdisjoint(view.buffer for view in builder.steps[0].writes)


def may_round(builder: Builder, x: View) -> bool:
    """Whether the last bits of an operator on `x` may differ from torch's, as they cannot decide a mask."""
    if not builder.exact_masks or builder.feeds_layers or follows_a_layer(builder, x):
        return True
    return x.buffer.data is not None and x.buffer.data.dim() > 0 and not is_round(x.buffer.data)  # a weight


def as_view(x: View | Tensor) -> View:
    """Of float32 values, of which there are some."""
    view = x if isinstance(x, View) else View.constant(x)
    require(view.dtype is torch.float32 and view.elements)
    return view


def as_vector(x: View | Tensor | None) -> Tensor | None:
    """A constant, such as a bias."""
    if x is None:
        return None
    if not isinstance(x, Tensor) or x.dtype is not torch.float32:
        raise Unsupported("the kernel takes a float32 constant here")
    return x.contiguous()


class Operand(NamedTuple):
    """A view as a kernel takes it, with a stride for each axis whatever its size."""

    view: View  # which gives the buffer, the offset and the dtype
    shape: Sequence[Int]
    strides: Sequence[Int]


def dense(x: View | None, *shape: Int) -> Operand | None:
    return x and Operand(x, shape, dense_strides(shape))


def rows(x: View | None, *shape: Int) -> Operand | None:
    """Of this shape but for the last axis; by default a matrix. A row that is only repeated has a pitch of 0."""
    if x is None:
        return None
    shape = shape or (math.prod(x.shape[:-1]),)
    return Operand(x, (*shape, x.shape[-1]), [*dense_strides((*shape, x.pitch() or 0))[:-1], 1])


def pixels(x: View | None) -> Operand | None:
    return x and rows(x, *x.shape[:-1])


def as_pixels(x: View | Tensor) -> View:
    """A batch of images, with the channels as the last axis."""
    require(len(x.shape) == 4)
    return as_view(x).moved_last(1)


def split(x: View, axis: int, *inner: Int) -> View:
    """With several axes for this one, of which all but the first have these sizes."""
    axis, shape, strides = axis % len(x.shape), list(x.shape), x.strides
    shape[axis : axis + 1] = sizes = [shape[axis] // math.prod(inner), *inner]
    strides[axis : axis + 1] = [stride * strides[axis] for stride in dense_strides(sizes)]
    return View.strided(x.buffer, x.offset, shape, strides, x.dtype)


def pair(sizes: Any) -> tuple[Any, Any]:
    return (sizes, sizes) if isinstance(sizes, int) else (sizes[0], sizes[-1])

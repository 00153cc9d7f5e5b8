"""GroupNorm and InstanceNorm."""

import functools
import math
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from torch import Tensor

from normopt.compiler.steps.base import Builder, Call, as_vector, as_view, dense, lowers, rows
from normopt.compiler.steps.epilogue import WithEpilogue
from normopt.compiler.views import View
from normopt.ops.activations import ACTIVATIONS
from normopt.ops.native.guards import check_eps


@dataclass(frozen=True, eq=False)
class GroupNorm(WithEpilogue):
    needs: ClassVar = WithEpilogue.needs | {"x": View.is_contiguous}
    overwrites: ClassVar[tuple[str, ...]] = ("x", "other")

    groups: int
    weight: Tensor | None
    eps: float
    moments: View | None = None  # of x, from the step that writes it

    @functools.cached_property
    def reads(self) -> list[View]:
        return [view for view in (self.x, self.other, self.moments) if view]

    def call(self) -> Call:
        shape = self.x.shape[0], math.prod(self.x.shape[1:-1])
        views = {name: rows(getattr(self, name), *shape) for name in self.needs}
        return {**self._numbers(True), **views, "moments": self.moments and dense(self.moments, *self.moments.shape)}

    def _numbers(self, channels_last: bool) -> Call:
        own = {"channels_last": channels_last, "groups": self.groups, "weight": self.weight, "eps": self.eps}
        return {"kernel": "group_norm", **own, **self.epilogue()}


@dataclass(frozen=True, eq=False)
class PlanarGroupNorm(GroupNorm):
    """The channels are its views' second axis."""

    needs: ClassVar = {"x": View.is_contiguous, "y": View.is_contiguous}
    overwrites = ()

    def followed_by(self, operation: str, other: View | None) -> Self | None:
        return super().followed_by(operation, other) if operation in ACTIVATIONS else None

    def call(self) -> Call:
        shape = *self.x.shape[:2], math.prod(self.x.shape[2:])
        return {**self._numbers(False), "x": dense(self.x, *shape), "y": dense(self.y, *shape)}


@lowers("native_group_norm")
def _group_norm(builder: Builder, outputs: list[View], x: View, weight: Any, bias: Any, *sizes: Any) -> None:
    builder.require_unused(*outputs[1:])
    groups, eps = sizes[-2:]
    check_eps(eps)
    x, y = as_view(x), as_view(outputs[0])
    kind, x, y = (GroupNorm, x.moved_last(1), y.moved_last(1)) if x.strides[1] == 1 else (PlanarGroupNorm, x, y)
    builder.add(kind(x, None, y, groups, as_vector(weight), eps, bias=as_vector(bias)))

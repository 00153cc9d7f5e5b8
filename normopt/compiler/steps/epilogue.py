"""What convolutions and norms do to their results as they write them."""

import dataclasses
from dataclasses import dataclass, field
from typing import ClassVar, Self

from torch import Tensor

from normopt.compiler.steps.base import Call, Step, is_rows
from normopt.compiler.views import View
from normopt.ops.activations import ACTIVATIONS


@dataclass(frozen=True, eq=False)
class WithEpilogue(Step):
    """The channels are the last axis of its views."""

    needs: ClassVar = {"x": is_rows, "other": is_rows, "y": is_rows}

    x: View
    other: View | None
    y: View
    bias: Tensor | None = field(default=None, kw_only=True)
    act: str | None = field(default=None, kw_only=True)
    slope: Tensor | None = field(default=None, kw_only=True)  # of a leaky ReLU, for each channel; in place of `act`
    join: str = field(default="add_before", kw_only=True)  # when and how `other` meets the activation

    def followed_by(self, operation: str, other: View | None) -> Self | None:
        is_linear = not self.act and self.slope is None
        if operation in ("add", "mul"):
            join = "mul_after" if operation == "mul" else "add_before" if is_linear else "add_after"
            return None if self.other else self.changed(other=other, join=join)
        if not is_linear or self.join != "add_before":
            return None
        if operation in ACTIVATIONS:
            return dataclasses.replace(self, act=operation)
        slope = other and per_channel(other)
        return None if slope is None else dataclasses.replace(self, slope=slope)

    def epilogue(self) -> Call:
        return {"bias": self.bias, "act": self.act, "slope": self.slope, "join": self.join}


def per_channel(x: View) -> Tensor | None:
    """The values along the last axis of a constant that is the same along the others."""
    row = x._replace(shape=x.shape[-1:], axes=x.axes[-1:])
    if x.buffer.data is None or any(stride for axis in x.axes[:-1] for _, stride in axis):
        return None
    return row.over(x.buffer.data).contiguous() if row.is_simple() and not row.is_open() else None

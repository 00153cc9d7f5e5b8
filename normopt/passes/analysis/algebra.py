"""Per-channel affine maps, and how a weight absorbs one. Pure functions in float64."""

from dataclasses import dataclass

import torch
from torch import Tensor

from normopt.graph.dataflow import Refused


@dataclass(frozen=True)
class Affine:
    """`scale * x + shift` along one axis. With no axis, both are scalars."""

    scale: Tensor
    shift: Tensor
    axis: int | None

    @classmethod
    def of(cls, scale: Tensor | float = 1.0, shift: Tensor | float = 0.0, axis: int | None = None) -> "Affine":
        a, b = (torch.as_tensor(t, dtype=torch.float64).detach().cpu().flatten() for t in (scale, shift))
        a, b = torch.broadcast_tensors(a, b)
        return cls(a[0], b[0], None) if len(a) == 1 else cls(a, b, axis)

    @property
    def shifts(self) -> bool:
        return bool(self.shift.any())

    def on(self, axis: int) -> "Affine":
        """The same map on a tensor that has these channels on another axis."""
        return self if self.axis is None else Affine(self.scale, self.shift, axis)

    def part(self, start: int, length: int) -> "Affine":
        return Affine.of(self.scale.narrow(0, start, length), self.shift.narrow(0, start, length), self.axis)

    def without_shift(self) -> "Affine":
        return Affine.of(self.scale, 0.0, self.axis)

    def _shared_axis(self, other: "Affine") -> int | None:
        if None not in (self.axis, other.axis) and self.axis != other.axis:
            raise Refused("it is next to a scale along another axis")
        return other.axis if self.axis is None else self.axis

    def then(self, other: "Affine") -> "Affine":
        axis = self._shared_axis(other)
        return Affine.of(other.scale * self.scale, other.scale * self.shift + other.shift, axis)

    def moved_after(self, other: "Affine") -> "Affine":
        """The map `m` with `m(other(x)) == other(self(x))`."""
        axis = self._shared_axis(other)
        return Affine.of(self.scale, other.scale * self.shift + other.shift * (1 - self.scale), axis)

    def moved_before(self, other: "Affine") -> "Affine":
        """The map `m` with `other(m(x)) == self(other(x))`."""
        axis = self._shared_axis(other)
        shift = self.shift - other.shift * (1 - self.scale)
        if shift.any() and not other.scale.all():
            raise Refused("it follows a scale of zero")
        return Affine.of(self.scale, shift / other.scale if shift.any() else shift, axis)

    def equals(self, other: "Affine") -> bool:
        return self.axis == other.axis and torch.equal(self.scale, other.scale) and torch.equal(self.shift, other.shift)


def batch_norm_affine(mean: Tensor, var: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Affine:
    scale = torch.rsqrt(var.double() + eps) * (1.0 if weight is None else weight.double())
    return Affine.of(scale, (0.0 if bias is None else bias.double()) - mean.double() * scale, axis=1)


def _by_group(weight: Tensor, groups: int, transposed: bool) -> Tensor:
    """The weight as (group, output, input, tap). A transposed convolution stores its input axis first."""
    grouped = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
    return grouped.transpose(1, 2) if transposed else grouped


def absorb(
    weight: Tensor, bias: Tensor | None, before: Affine | None, after: Affine | None, groups: int, transposed: bool
) -> tuple[Tensor, Tensor | None]:
    """The weight and bias of `after(layer(before(x)))`, for a convolution or Linear, rounded once.

    A shift in `before` is exact only if every tap always sees the input: no zero padding, and not transposed.
    """
    w = _by_group(weight.detach().to("cpu", torch.float64, copy=True), groups, transposed)
    _, outputs, inputs, _ = w.shape
    b = w.new_zeros(groups * outputs) if bias is None else bias.detach().cpu().double()
    if before is not None:
        if before.shifts:
            shift = before.shift.expand(groups * inputs).reshape(groups, 1, inputs)
            b = b + (w.sum(3) * shift).sum(2).flatten()
        w *= before.scale.expand(groups * inputs).reshape(groups, 1, inputs, 1)
    if after is not None:
        w *= after.scale.expand(groups * outputs).reshape(groups, outputs, 1, 1)
        b = b * after.scale + after.shift
    w = (w.transpose(1, 2) if transposed else w).reshape(weight.shape)
    return w.to(weight), None if bias is None and not b.any() else b.to(weight)

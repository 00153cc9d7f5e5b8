"""Carry an affine map along the dataflow, to the layers that can absorb it exactly."""

import math
from dataclasses import dataclass, field
from typing import Any

from normopt.graph.dataflow import HOOKED, Op, Refused, Value
from normopt.passes.analysis import weighted
from normopt.passes.analysis.algebra import Affine
from normopt.passes.analysis.norms import affine_of

_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"}
_COPIES = {"contiguous", "clone", "detach"}
_AVERAGES = {f"{kind}avg_pool{n}d": n for kind in ("", "adaptive_") for n in (1, 2, 3)}
_MAXIMA = {f"{kind}max_pool{n}d": n for kind in ("", "adaptive_") for n in (1, 2, 3)}


class DeadEnd(Refused):
    """There is no layer in this direction. The message says what there is, as a phrase that follows 'it'."""


@dataclass(frozen=True)
class Absorption:
    op: Op
    side: str  # "input" or "output"
    affine: Affine


@dataclass
class Route:
    """The layers that take over one map, and the ops that it crosses on the way.

    A pure scale may also go back into a layer that has other readers, if those can absorb its inverse, as the
    gate of a squeeze-and-excite block can. `headroom` bounds that scale, so that neither side overflows.
    """

    headroom: float = 0.0
    absorptions: list[Absorption] = field(default_factory=list)
    crossed: list[Op] = field(default_factory=list)
    altered: list[Value] = field(default_factory=list)

    def backward(self, value: Value, affine: Affine, reader: Op) -> None:
        """Make `value` arrive at `reader` with the map already applied."""
        op = value.producer
        self.altered.append(value)
        if value.memory.escape:
            raise Refused(f"the tensor before it {value.memory.escape}")
        if op is None or value.constant:
            raise DeadEnd("follows the input")
        if value.seen_by is HOOKED:
            raise Refused(f"the tensor before it {HOOKED.phrase}", HOOKED.cause)
        self._upstream(op, value, affine)
        if value.escape:
            raise Refused(f"the tensor before it {value.escape}", value.seen_by.cause if value.seen_by else None)
        for other in value.readers:
            if other is not reader:
                self._compensate(other, value, affine)

    def _compensate(self, reader: Op, value: Value, affine: Affine) -> None:
        refusal = Refused(f"the tensor before it has another reader ({reader.name})")
        size = affine.scale.abs()
        if affine.shifts or size.max() > self.headroom or size.min() * self.headroom < 1:
            raise refusal
        try:
            self._downstream(reader, value, Affine.of(1 / affine.scale, axis=affine.axis))
        except Refused:
            raise refusal from None

    def _upstream(self, op: Op, value: Value, affine: Affine) -> None:
        if weighted.is_weighted(op) or weighted.is_deformable(op):
            return self._absorb(op, "output", affine)
        self.crossed.append(op)
        sources = op.activations
        if (step := affine_of(op)) is not None:
            self.backward(sources[0], affine.moved_before(step), op)
        elif op.name in ("cat", "concat", "concatenate") and len(sources) == len(op.inputs):
            axis, start = op.arg(1, "dim", op.kwargs.get("axis", 0)) % len(value.shape), 0
            for source in sources:
                part = affine.part(start, source.shape[axis]) if axis == affine.axis else affine
                self.backward(source, part, op)
                start += source.shape[axis]
        elif op.name == "add" and not op.kwargs and [source.shape for source in sources] == [value.shape] * 2:
            try:
                self.backward(sources[0], affine, op)
                self.backward(sources[1], affine.without_shift(), op)
            except Refused:
                raise DeadEnd("follows add") from None
        elif op.name == "mul" and len(sources) == 2 and sources[0] is not sources[1] and not affine.shifts:
            factor = next((source for source in sources if source.shape == value.shape), None)
            if factor is None:
                raise DeadEnd("follows mul")
            self.backward(factor, affine, op)
        elif len(sources) == 1 and (moved := _cross(op, affine, forward=False)) is not None:
            self.backward(sources[0], moved, op)
        elif any(isinstance(step, Op) and weighted.is_weighted(step) for step in op.frame.steps):
            owner = type(op.frame.module).__name__
            raise Refused(f"{owner} has a forward of its own, which is not linear: it ends in {op.name}")
        else:
            raise DeadEnd(f"follows {op.name}")

    def forward(self, value: Value, affine: Affine) -> None:
        """Let `value` go without the map: every reader makes up for it."""
        self.altered.append(value)
        if not value.readers:
            raise DeadEnd(value.escape or "is not read")
        for reader in value.readers:
            self._downstream(reader, value, affine)
        if value.escape:
            raise Refused(f"the tensor after it {value.escape}", value.seen_by.cause if value.seen_by else None)

    def _downstream(self, op: Op, value: Value, affine: Affine) -> None:
        if weighted.is_weighted(op):
            if affine.shifts and _pads_with_zeros(op):
                raise Refused("the next convolution pads with zeros, which the shift would leak into")
            return self._absorb(op, "input", affine)
        self.crossed.append(op)
        moved = None
        if (step := affine_of(op)) is not None:
            moved = affine.moved_after(step)
        elif op.activations == [value] and len(op.outputs) == 1:
            moved = _cross(op, affine, forward=True)
        if moved is None:
            raise DeadEnd(f"feeds {op.name}")
        self.forward(op.outputs[0], moved)

    def _absorb(self, op: Op, side: str, affine: Affine) -> None:
        if affine.axis not in (None, weighted.channel_axis(op)):
            raise Refused(f"it works on another axis than the layer {'after' if side == 'input' else 'before'} it")
        self.absorptions.append(Absorption(op, side, affine))


def _nonzero(padding: Any) -> bool:
    return any(padding) if isinstance(padding, tuple | list) else bool(padding)


def _pads_with_zeros(op: Op) -> bool:
    options = weighted.geometry(op)
    pointwise = math.prod(op.arg(1, "weight").shape[2:]) == 1
    if "transpose" in op.name:  # a stride puts zeros between the inputs
        return True
    padding = options.get("padding", 0)
    return padding == "same" and not pointwise if isinstance(padding, str) else _nonzero(padding)


def _cross(op: Op, affine: Affine, forward: bool) -> Affine | None:
    """The same map on the other side of an op that commutes with it, or None."""
    source, result = op.activations[0], op.outputs[0]
    if len(op.outputs) != 1 or source.dtype != result.dtype:
        return None
    rank = len(source.shape)
    here, there = (source, result) if forward else (result, source)
    if op.name in _RESHAPES:
        return _reshaped(affine, here.shape, there.shape, forward)
    origins = _axis_origins(op, affine, rank)
    if origins is None or affine.axis is None:
        return None if origins is None else affine
    if forward:
        return affine.on(origins.index(affine.axis)) if affine.axis in origins else None
    origin = origins[affine.axis]
    return None if origin is None else affine.on(origin)


def _axis_origins(op: Op, affine: Affine, rank: int) -> list[int | None] | None:
    """For each axis of the result, the input axis that it copies, or None where the op mixes or pads elements."""
    axes: list[int | None] = list(range(rank))

    def mixing(count: int) -> list[int | None]:
        return axes[: rank - count] + [None] * count

    if op.name in _COPIES:
        return axes
    if op.name == "permute":
        order = op.arg(1, "dims")
        return [axis % rank for axis in (order if isinstance(order, tuple | list) else op.args[1:])]
    if op.name == "transpose":
        a, b = op.arg(1, "dim0"), op.arg(2, "dim1")
        axes[a], axes[b] = axes[b], axes[a]
        return axes
    if op.name == "mean" and (dims := op.arg(1, "dim", op.kwargs.get("axis"))) not in (None, (), []):
        reduced = {axis % rank for axis in (dims if isinstance(dims, tuple | list) else [dims])}
        kept = [None if axis in reduced else axis for axis in range(rank)]
        return kept if len(op.outputs[0].shape) == rank else [axis for axis in kept if axis is not None]
    if op.name in _AVERAGES:
        counts_padding = _nonzero(op.arg(3, "padding", 0)) and op.arg(5, "count_include_pad", True)
        diluted = counts_padding or op.arg(6, "divisor_override") is not None
        return None if diluted and affine.shifts else mixing(_AVERAGES[op.name])
    if op.name in _MAXIMA:  # a negative scale would turn the maximum into a minimum
        return mixing(_MAXIMA[op.name]) if bool((affine.scale > 0).all()) else None
    if op.name == "interpolate":
        return mixing(rank - 2)
    if op.name == "pad":
        if op.arg(2, "mode", "constant") == "constant" and (affine.shifts or op.arg(3, "value")):
            raise Refused("it is next to padding with a constant, which would change")
        return mixing(len(op.arg(1, "pad")) // 2)
    return None


def _reshaped(affine: Affine, here: tuple[int, ...], there: tuple[int, ...], forward: bool) -> Affine | None:
    if affine.axis is None:
        return affine
    outer, channels = math.prod(here[: affine.axis]), here[affine.axis]
    for axis, size in enumerate(there):
        if math.prod(there[:axis]) == outer and size == channels:
            return affine.on(axis)
    if forward and there and math.prod(there[:-1]) == outer:  # flattened: each channel becomes a run of features
        repeats = there[-1] // channels
        scale, shift = (t.repeat_interleave(repeats) for t in (affine.scale, affine.shift))
        return Affine.of(scale, shift, len(there) - 1)
    return None

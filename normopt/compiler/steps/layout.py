"""Operators that only move values, as copies between slices. Rewrites then remove most of those."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from normopt.compiler import sizes
from normopt.compiler.steps.base import Builder, lowers, require
from normopt.compiler.steps.pointwise import Pointwise, number
from normopt.compiler.views import View

MOVES = "cat", "stack", "roll", "constant_pad_nd"


@lowers("cat")
def _concatenate(builder: Builder, outputs: list[View], pieces: Sequence[View | Tensor], dim: int = 0) -> None:
    y, start = builder.view(outputs[0]), 0
    for piece in [builder.view(piece) for piece in pieces if 0 not in piece.shape]:
        builder.add(Pointwise(piece, y.narrowed(dim, start, piece.shape[dim])))
        start += piece.shape[dim]


@lowers("stack")
def _stack(builder: Builder, outputs: list[View], pieces: Sequence[View | Tensor], dim: int = 0) -> None:
    y = builder.view(outputs[0])
    others = [axis for axis in range(len(y.shape)) if axis != dim % len(y.shape)]
    for place, piece in enumerate(pieces):
        builder.add(Pointwise(builder.view(piece), y.narrowed(dim, place, 1).permuted(*others)))


def _wrapped(shift: int, size: sizes.Int) -> sizes.Int:
    """`shift % size`, in a form that the rewrites can follow."""
    return shift % size if not sizes.at_least(size, abs(shift) + 1) else shift if shift >= 0 else size + shift


@lowers("roll")
def _roll(builder: Builder, outputs: list[View], x: View, shifts: Sequence[int], dims: Sequence[int] = ()) -> None:
    require(len({dim % len(x.shape) for dim in dims}) == len(shifts))
    halves = []
    for dim, shift in zip(dims, shifts, strict=True):
        size, shift = x.shape[dim], _wrapped(shift, x.shape[dim])
        halves.append([(dim, 0, shift, size - shift), (dim, size - shift, 0, shift)][: 2 if shift else 1])
    for corner in itertools.product(*halves):
        source, y = builder.view(x), builder.view(outputs[0])
        for dim, start, destination, size in corner:
            source, y = source.narrowed(dim, start, size), y.narrowed(dim, destination, size)
        builder.add(Pointwise(source, y))


@lowers("constant_pad_nd")
def _pad(builder: Builder, outputs: list[View], x: View, pad: Sequence[int], value: float = 0) -> None:
    require(all(sizes.value(amount) >= 0 for amount in pad))  # the tracer has seen to other shapes
    if not value and len(pad) == 4:
        builder.paddings[outputs[0]] = builder.view(x), pad
    inside = builder.view(outputs[0])
    for dim, (before, after) in zip(itertools.count(-1, -1), zip(pad[::2], pad[1::2], strict=True)):
        for start, size in ((0, before), (before + x.shape[dim], after)):
            if size:
                builder.add(Pointwise(number(value), inside.narrowed(dim, start, size)))
        inside = inside.narrowed(dim, before, x.shape[dim])
    builder.add(Pointwise(builder.view(x), inside))

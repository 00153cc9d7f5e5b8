"""Operators that only move values, as copies between slices. Rewrites then remove most of those."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from normopt.compiler import sizes
from normopt.compiler.steps.base import Builder, Padding, lowers, require, split
from normopt.compiler.steps.pointwise import Pointwise, number
from normopt.compiler.views import View

MOVES = "cat", "stack", "roll", "constant_pad_nd"
SHUFFLES = "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"


@lowers("cat")
def _concatenate(builder: Builder, outputs: list[View], pieces: Sequence[View | Tensor], dim: int = 0) -> None:
    y = builder.view(outputs[0])
    start: sizes.Int = 0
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
    for dim, amount in zip(dims, shifts, strict=True):
        size, shift = x.shape[dim], _wrapped(amount, x.shape[dim])
        halves.append([(dim, 0, shift, size - shift), (dim, size - shift, 0, shift)][: 2 if shift else 1])
    for corner in itertools.product(*halves):
        source, y = builder.view(x), builder.view(outputs[0])
        for dim, start, destination, size in corner:
            source, y = source.narrowed(dim, start, size), y.narrowed(dim, destination, size)
        builder.add(Pointwise(source, y))


@lowers("constant_pad_nd")
def pad(builder: Builder, outputs: list[View], x: View, pad: Sequence[Any], value: float = 0) -> None:
    x = builder.view(x)
    for n, amount in enumerate(pad):
        if sizes.value(amount) < 0:  # the tracer has seen to it that the sign stays
            x = x.narrowed(dim := -1 - n // 2, 0 if n % 2 else -amount, x.shape[dim] + amount)
    require(all(sizes.value(size) > 0 for size in x.shape))
    pad = [amount if sizes.value(amount) >= 0 else 0 for amount in pad]
    if not value:
        builder.paddings[outputs[0]] = Padding(x, pad)
    inside = builder.view(outputs[0])
    for dim, (before, after) in zip(itertools.count(-1, -1), zip(pad[::2], pad[1::2], strict=True)):
        for start, size in ((0, before), (before + x.shape[dim], after)):
            if size:
                builder.add(Pointwise(number(value), inside.narrowed(dim, start, size)))
        inside = inside.narrowed(dim, before, x.shape[dim])
    builder.add(Pointwise(x, inside))


def _blocks(builder: Builder, deep: View, wide: View, side: int) -> tuple[View, View]:
    """The same elements of an image with blocks of pixels in its channels, and of one with those side by side."""
    deep, wide = builder.view(deep), builder.view(wide)
    deep, wide = split(deep, -3, side, side), split(split(wide, -2, side), -1, side)
    return deep.permuted(*range(len(deep.shape) - 4), -2, -4, -1, -3), wide


@lowers("pixel_shuffle")
def _pixel_shuffle(builder: Builder, outputs: list[View], x: View, side: int) -> None:
    builder.add(Pointwise(*_blocks(builder, x, outputs[0], side)))


@lowers("pixel_unshuffle")
def _pixel_unshuffle(builder: Builder, outputs: list[View], x: View, side: int) -> None:
    builder.add(Pointwise(*_blocks(builder, outputs[0], x, side)[::-1]))


@lowers("channel_shuffle")
def _channel_shuffle(builder: Builder, outputs: list[View], x: View, groups: int) -> None:
    source = split(builder.view(x), 1, x.shape[1] // groups)
    builder.add(Pointwise(source.permuted(0, 2, 1, *range(3, len(source.shape))), split(outputs[0], 1, groups)))

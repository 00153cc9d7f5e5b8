"""Tensors as strides over buffers, and the arithmetic that moves a view from one buffer to another."""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from normopt.ops.seals import span

# The (size, stride) factors of one axis, outermost first. A reshape after a permutation makes several, where torch
# would have to copy; an axis of size 1 has none.
Axis = tuple[tuple[int, int], ...]
Loop = tuple[int, tuple[int, ...]]  # a size, and a stride for each of several views


@dataclass(eq=False)
class Buffer:
    """Each byte is written once, before it is read, unless the buffer is `mutable`."""

    size: int  # in bytes
    data: Tensor | None = None  # of a constant, which starts where the buffer does
    mutable: bool = False
    device: torch.device | None = None  # of one that was recorded


def merged(factors: Iterable[tuple[int, int]]) -> Axis:
    axis: list[tuple[int, int]] = []
    for size, stride in factors:
        if axis and axis[-1][1] == size * stride:
            axis[-1] = axis[-1][0] * size, stride
        elif size != 1:
            axis.append((size, stride))
    return tuple(axis)


class View(NamedTuple):
    buffer: Buffer
    offset: int  # in elements, as the strides are
    shape: tuple[int, ...]
    axes: tuple[Axis, ...]
    dtype: torch.dtype

    @classmethod
    def strided(
        cls, buffer: Buffer, offset: int, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> "View":
        axes = tuple([() if factor[0] == 1 else (factor,) for factor in zip(shape, strides, strict=True)])
        return cls(buffer, offset, tuple(shape), axes, dtype)

    @classmethod
    def constant(cls, x: Tensor) -> "View":
        return cls.strided(Buffer(span(x), x), 0, x.shape, x.stride(), x.dtype)

    @classmethod
    def new(cls, shape: Sequence[int], dtype: torch.dtype = torch.float32) -> "View":
        """Contiguous, over a buffer of its own."""
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
        return cls.strided(Buffer(math.prod(shape) * dtype.itemsize), 0, shape, strides, dtype)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> list[int]:
        """Of each axis's innermost factor."""
        return [axis[-1][1] if axis else 0 for axis in self.axes]

    def permuted(self, *order: int) -> "View":
        return self._replace(shape=tuple([self.shape[n] for n in order]), axes=tuple([self.axes[n] for n in order]))

    def moved_last(self, axis: int) -> "View":
        axis %= len(self.shape)
        return self.permuted(*[n for n in range(len(self.shape)) if n != axis], axis)

    def expanded(self, shape: Sequence[int]) -> "View":
        own = ((),) * (len(shape) - len(self.shape)) + self.axes
        axes = [axis or merged([(size, 0)]) for axis, size in zip(own, shape, strict=True)]
        return self._replace(shape=tuple(shape), axes=tuple(axes))

    def narrowed(self, axis: int, start: int, size: int) -> "View":
        """For an axis of at most one factor, as all are before any rewrite."""
        shape, axes, stride = list(self.shape), list(self.axes), self.strides[axis]
        shape[axis], axes[axis] = size, merged([(size, stride)])
        return self._replace(offset=self.offset + start * stride, shape=tuple(shape), axes=tuple(axes))

    def merged_rows(self) -> "View":
        """As a matrix, whose columns are the last axis."""
        rows = merged(itertools.chain(*self.axes[:-1]))
        return self._replace(shape=(math.prod(self.shape[:-1]), self.shape[-1]), axes=(rows, self.axes[-1]))

    def covers(self) -> bool:
        """Whether it has each element of its buffer once."""
        whole = merged(sorted(itertools.chain(*self.axes), key=lambda factor: -factor[1]))
        return self.elements * self.dtype.itemsize == self.buffer.size and whole in ((), ((self.elements, 1),))

    def is_contiguous(self) -> bool:
        return merged(itertools.chain(*self.axes)) in ((), ((self.elements, 1),))

    def pitch(self) -> int | None:
        """The distance from row to row, if its last axis makes evenly spaced rows of neighbouring values."""
        rows, columns = self.merged_rows().axes[0], self.shape[-1]
        pitch = rows[0][1] if rows else columns
        return pitch if self.axes[-1] in ((), ((columns, 1),)) and len(rows) < 2 and pitch >= columns else None

    def over(self, memory: Tensor, strides: Sequence[int] | None = None) -> Tensor:
        """As a tensor, given one that starts where the buffer does. No axis may have several factors."""
        memory = memory if memory.dtype == self.dtype else memory.view(self.dtype)
        return memory.as_strided(self.shape, strides or self.strides, memory.storage_offset() + self.offset)


def loops(axes: Sequence[Axis]) -> list[Loop] | None:
    """Nested loops, outermost first, that walk one axis of several views in step; if their factors allow any."""
    if all(len(axis) == 1 for axis in axes):
        return [(axes[0][0][0], tuple([axis[0][1] for axis in axes]))]
    stacks, found = [list(axis) for axis in axes], []
    while stacks[0]:
        tops = [stack.pop() for stack in stacks]
        least = min(size for size, _ in tops)
        for stack, (size, stride) in zip(stacks, tops, strict=True):
            if size % least:
                return None
            if size > least:
                stack.append((size // least, stride * least))
        found.append((least, tuple([stride for _, stride in tops])))
    return found[::-1]


def nest(views: Sequence[View]) -> list[Loop] | None:
    """The fewest loops that walk views of one shape in step, in the order of the first one's memory."""
    found: list[Loop] = []
    for axes in zip(*[view.axes for view in views], strict=True):
        if (more := loops(axes)) is None:
            return None
        found += more
    joined: list[Loop] = []
    for size, strides in sorted(found, key=lambda loop: -loop[1][0]):
        if joined and joined[-1][1] == tuple([size * stride for stride in strides]):
            size *= joined.pop()[0]
        joined.append((size, strides))
    return joined


def relocate(view: View, old: View, new: View) -> View | None:
    """The elements of `view` as they lie in `new`, which has the shape of `old`, which covers the buffer of `view`.

    An offset in that buffer is a number with a digit for each loop over `old`. A view can follow if none of its own
    steps ever carries from one digit to the next.
    """
    if view == old:
        return new
    if view.dtype != old.dtype or (digits := nest([old, new])) is None:
        return None
    reached = [view.offset // unit % size for size, (unit, _) in digits]
    offset = new.offset + sum(digit * strides[1] for digit, (_, strides) in zip(reached, digits, strict=True))
    axes = []
    for axis in view.axes:
        factors: list[tuple[int, int]] = []
        for count, stride in reversed(axis):
            if not stride:
                factors.append((count, 0))
            while stride and count > 1:
                place = next(n for n, (_, (unit, _)) in enumerate(digits) if unit <= stride)
                size, (unit, new_unit) = digits[place]
                step = stride // unit
                taken = count if (count - 1) * step < size else size // step
                reached[place] += (taken - 1) * step
                if stride % unit or taken < 2 or count % taken or reached[place] >= size:
                    return None
                factors.append((taken, step * new_unit))
                count, stride = count // taken, stride * taken
        axes.append(merged(reversed(factors)))
    return View(new.buffer, offset, view.shape, tuple(axes), new.dtype)

"""Tensors as strides over buffers, and the arithmetic that moves a view from one buffer to another."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from normopt.compiler.sizes import (
    Int,
    all_closed,
    at_least,
    closed,
    exact_quotient,
    product,
    terms,
    total,
    usual,
    whole_part,
)
from normopt.ops.seals import span

# The (size, stride) factors of one axis, outermost first. A reshape after a permutation makes several, where torch
# would have to copy; an axis of size 1 has none.
Axis = tuple[tuple[Int, Int], ...]
Loop = tuple[Int, tuple[Int, ...]]  # a size, and a stride for each of several views
CHANNELS_LAST = [0, 2, 3, 1]  # an order of axes, from the outermost in memory


@dataclass(eq=False)
class Buffer:
    """Each byte is written once, before it is read, unless the buffer is `mutable`."""

    size: Int  # in bytes
    data: Tensor | None = None  # of a constant, which starts where the buffer does
    mutable: bool = False
    device: torch.device | None = None  # of one that was recorded


def merged(factors: Iterable[tuple[Int, Int]]) -> Axis:
    axis: list[tuple[Int, Int]] = []
    for size, stride in factors:
        if axis and axis[-1][1] == size * stride:
            axis[-1] = axis[-1][0] * size, stride
        elif size != 1:
            axis.append((size, stride))
    return tuple(axis)


def _outermost_first(stride: Int) -> tuple[int, int]:
    """An open size may be 1 for the example. The next stride is then no larger, but has it as a factor."""
    return -usual(stride), -max(map(len, terms(stride)), default=0)


def dense_strides(shape: Sequence[Int], order: Sequence[int] = ()) -> list[Int]:
    strides: list[Int] = [1] * len(shape)
    for inner, outer in itertools.pairwise(reversed(order or range(len(shape)))):
        strides[outer] = strides[inner] * shape[inner]
    return strides


def order_of(shape: Sequence[Int], strides: Sequence[Int]) -> list[int]:
    """The axes, from the outermost in memory. Those that say nothing about it keep their places."""
    telling = [n for n, size in enumerate(shape) if size != 1 and strides[n]]
    ranked = iter(sorted(telling, key=lambda n: _outermost_first(strides[n])))
    return [next(ranked) if n in telling else n for n in range(len(shape))]


class View(NamedTuple):
    buffer: Buffer
    offset: Int  # in elements, as the strides are
    shape: tuple[Int, ...]
    axes: tuple[Axis, ...]
    dtype: torch.dtype

    @classmethod
    def strided(
        cls, buffer: Buffer, offset: Int, shape: Sequence[Int], strides: Sequence[Int], dtype: torch.dtype
    ) -> "View":
        axes = tuple([() if factor[0] == 1 else (factor,) for factor in zip(shape, strides, strict=True)])
        return cls(buffer, offset, tuple(shape), axes, dtype)

    @classmethod
    def constant(cls, x: Tensor) -> "View":
        return cls.strided(Buffer(span(x), x), 0, x.shape, x.stride(), x.dtype)

    @classmethod
    def new(cls, shape: Sequence[Int], dtype: torch.dtype = torch.float32, order: Sequence[int] = ()) -> "View":
        """Over a buffer of its own, with its axes in this order; by default contiguous."""
        return cls.strided(Buffer(product(shape) * dtype.itemsize), 0, shape, dense_strides(shape, order), dtype)

    @property
    def elements(self) -> Int:
        return product(self.shape)

    @property
    def strides(self) -> list[Int]:
        """Of each axis's innermost factor."""
        return [axis[-1][1] if axis else 0 for axis in self.axes]

    def permuted(self, *order: int) -> "View":
        return self._replace(shape=tuple([self.shape[n] for n in order]), axes=tuple([self.axes[n] for n in order]))

    def moved_last(self, axis: int) -> "View":
        axis %= len(self.shape)
        return self.permuted(*[n for n in range(len(self.shape)) if n != axis], axis)

    def expanded(self, shape: Sequence[Int]) -> "View":
        own = ((),) * (len(shape) - len(self.shape)) + self.axes
        axes = [axis or merged([(size, 0)]) for axis, size in zip(own, shape, strict=True)]
        return self._replace(shape=tuple(shape), axes=tuple(axes))

    def narrowed(self, axis: int, start: Int, size: Int) -> "View":
        """For an axis of at most one factor, as all are before any rewrite."""
        shape, axes, stride = list(self.shape), list(self.axes), self.strides[axis]
        shape[axis], axes[axis] = size, merged([(size, stride)])
        return self._replace(offset=self.offset + start * stride, shape=tuple(shape), axes=tuple(axes))

    def merged_rows(self) -> "View":
        """As a matrix, whose columns are the last axis."""
        rows = merged(itertools.chain(*self.axes[:-1]))
        return self._replace(shape=(product(self.shape[:-1]), self.shape[-1]), axes=(rows, self.axes[-1]))

    def covers(self) -> bool:
        """Whether it has each element of its buffer once."""
        whole = merged(sorted(itertools.chain(*self.axes), key=lambda factor: _outermost_first(factor[1])))
        return self.elements * self.dtype.itemsize == self.buffer.size and whole in ((), ((self.elements, 1),))

    def is_contiguous(self) -> bool:
        return merged(itertools.chain(*self.axes)) in ((), ((self.elements, 1),))

    def pitch(self) -> "Int | None":
        """The distance from row to row, if its last axis makes evenly spaced rows of neighbouring values."""
        rows, columns = self.merged_rows().axes[0], self.shape[-1]
        pitch = rows[0][1] if rows else columns
        return pitch if self.axes[-1] in ((), ((columns, 1),)) and len(rows) < 2 and at_least(pitch, columns) else None

    def is_simple(self) -> bool:
        """Whether a tensor could be laid out so."""
        return all(len(axis) < 2 for axis in self.axes)

    def is_expanded(self) -> bool:
        return any(not stride for axis in self.axes for _, stride in axis)

    def is_open(self) -> bool:
        return not all(isinstance(n, int) for n in (self.offset, *self.shape, *self.strides))

    def is_tensor(self) -> bool:
        """Whether `over` takes it."""
        return self.is_simple() and not self.is_open()

    def mapped(self, function: Callable[[Int], Int]) -> "View":
        """With `function` of each number. It must be simple."""
        shape, strides = [*map(function, self.shape)], [*map(function, self.strides)]
        return View.strided(self.buffer, function(self.offset), shape, strides, self.dtype)

    def tensor_strides(self) -> list[Int]:
        """With those that torch would most likely give the axes of size 1, by which it tells a layout."""
        strides, extents = self.strides, [size * stride for axis in self.axes for size, stride in axis]
        for n in reversed([n for n, axis in enumerate(self.axes) if not axis]):
            if n == 3 == len(strides) - 1 and strides[1] == 1 and self.axes[2]:  # one column, in channels_last
                strides[n] = self.shape[1]
            elif n + 1 < len(strides):
                strides[n] = self.shape[n + 1] * strides[n + 1] if n else max([1, *extents], key=usual)
            strides[n] = strides[n] or 1
        return strides

    def order(self) -> list[int]:
        """Its axes, from the outermost in memory."""
        return order_of(self.shape, self.strides)

    def over(self, memory: Tensor, strides: Sequence[Int] | None = None) -> Tensor:
        """As a tensor, given one that starts where the buffer does. No axis may have several factors."""
        memory = memory if memory.dtype == self.dtype else memory.view(self.dtype)
        offset = memory.storage_offset() + closed(self.offset)
        return memory.as_strided(all_closed(self.shape), all_closed(strides or self.strides), offset)


def loops(axes: Sequence[Axis]) -> list[Loop] | None:
    """Nested loops, outermost first, that walk one axis of several views in step; if their factors allow any."""
    if all(len(axis) == 1 for axis in axes):
        return [(axes[0][0][0], tuple([axis[0][1] for axis in axes]))]
    stacks, found = [list(axis) for axis in axes], []
    while stacks[0]:
        tops = [stack.pop() for stack in stacks]
        sizes = [size for size, _ in tops]
        least = next((one for one in sizes if all(exact_quotient(size, one) is not None for size in sizes)), None)
        if least is None:
            return None
        for stack, (size, stride) in zip(stacks, tops, strict=True):
            if size != least:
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
    for size, strides in sorted(found, key=lambda loop: _outermost_first(loop[1][0])):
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
    reached = _digits(view.offset, [unit for _, (unit, _) in digits])
    offset = new.offset + total(digit * strides[1] for digit, (_, strides) in zip(reached, digits, strict=True))
    axes = []
    for axis in view.axes:
        factors: list[tuple[Int, Int]] = []
        for count, stride in reversed(axis):
            if not stride:
                factors.append((count, 0))
            while stride and count != 1:
                steps = ((n, exact_quotient(stride, unit)) for n, (_, (unit, _)) in enumerate(digits))
                place, step = next(((n, step) for n, step in steps if step is not None), (0, None))
                if step is None:
                    return None
                size, (_, new_unit) = digits[place]
                taken = count if at_least(size - 1, (count - 1) * step) else exact_quotient(size, step)
                if not taken or taken == 1 or exact_quotient(count, taken) is None:
                    return None
                reached[place] += (taken - 1) * step
                factors.append((taken, step * new_unit))
                count, stride = count // taken, stride * taken
        axes.append(merged(reversed(factors)))
    fits = all(at_least(size - 1, digit) for digit, (size, _) in zip(reached, digits, strict=True))
    return View(new.buffer, offset, view.shape, tuple(axes), new.dtype) if fits else None


def _digits(offset: Int, units: list[Int]) -> list[Int]:
    """None is negative. Where the offset is open, one may be too large for its place: the last takes what is left."""
    digits = []
    for unit in units:
        digit = whole_part(offset, unit)
        if unit != 1 and not (at_least(digit, 0) and at_least(offset, digit * unit)):
            digit = 0
        digits.append(digit)
        offset -= digit * unit
    return digits

"""Where torch's `reshape` or `contiguous` copies at some sizes, and returns a view at others.

A trace copies unless a view is right at every size. That shows only if one of the two is written and the other is then
read, and in that case the program is kept to the sizes at which torch copies too. Where torch's `reshape` finds a view,
that also has other strides than the copy, so later choices between a view and a copy are in doubt as well.
So are those for a result in any layout but the contiguous one, which an operator may lose where a side is 1.
"""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch

from normopt.compiler.recording import Unplannable
from normopt.compiler.sizes import Axes, Int, differ, product, value
from normopt.compiler.views import Buffer, View, dense_strides

Gap = list[tuple[Int, Int]]  # pairs of sizes. Torch copies wherever each two differ.
_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


def gaps_for_format(x: View, memory_format: torch.memory_format) -> Iterator[Gap]:
    """The reasons that it can have not to be contiguous."""
    if _RANKS.get(memory_format, len(x.shape)) != len(x.shape):
        yield []
    elif x.elements:
        x = x.moved_last(1) if memory_format in _RANKS else x
        for size, stride, dense in zip(x.shape, x.strides, dense_strides(x.shape), strict=True):
            if size != 1 and stride != dense:
                yield [(size, 1), (stride, dense)]


def gaps_for_shape(x: View, shape: Sequence[Int]) -> Iterator[Gap]:
    """Each two neighbouring axes that do not follow on each other in memory, and that an axis of `shape` may span."""
    for outer, inner in itertools.pairwise(n for n, size in enumerate(x.shape) if size != 1):
        within, extent = product(x.shape[inner:]), x.shape[inner] * x.strides[inner]
        ends = [(within, end) for end in dense_strides(shape)[:-1]]
        yield [(x.shape[outer], 1), (x.shape[inner], 1), (x.strides[outer], extent), *ends]


class _Link(NamedTuple):
    other: Buffer  # the copy or the original
    needs: list[list[Gap]]  # one of each, for torch to copy too
    is_expanded: bool = False  # whether the original is, so that torch would refuse to write to a view of it


class Copies:
    """An `alias` stands for those tensors in a buffer that are sure to share memory in torch too."""

    def __init__(self, axes: Axes, refuse: Callable[[str], Unplannable]) -> None:
        self._axes, self._refuse = axes, refuse
        self._links: dict[Buffer, list[_Link]] = {}
        self._suspects: dict[Buffer, list[_Link]] = {}  # by the buffer that a write may have reached too
        self._doubts: dict[Buffer, dict[Buffer, list[Gap]]] = {}  # the reshaped copies that its layout rests on
        self._writes: dict[Buffer, list[Hashable]] = {}  # the alias of each
        self._starts: dict[Hashable, int] = {}  # how many writes to its buffer came before each alias
        self._sides: dict[Int, None] = {}  # of the results so far, without their batch

    def is_in_doubt(self, x: View) -> bool:
        return x.buffer in self._doubts

    def branch(self, x: View, alias: Hashable) -> Hashable:
        """The alias of a view that torch might make a copy, and so read `x` for."""
        self.note_read(x, alias)
        self._starts[new := object()] = len(self._writes.get(x.buffer, ()))
        return new

    def note_copy(self, original: View, copy: View, gaps: list[Gap], is_reshaped: bool) -> None:
        doubts = self._doubts.get(original.buffer, {})
        if not original.is_open() and not doubts:
            return
        needs = [*doubts.values(), gaps]
        self._links.setdefault(original.buffer, []).append(_Link(copy.buffer, needs))
        self._links.setdefault(copy.buffer, []).append(_Link(original.buffer, needs, original.is_expanded()))
        if is_reshaped:
            self._doubts[copy.buffer] = doubts | {copy.buffer: gaps}

    def note_result(self, result: View, sources: Iterable[View]) -> None:
        """It is laid out as `sources` are, if there are any."""
        self._sides.update(dict.fromkeys(result.shape[1:]))
        if result.is_open() and not result.is_contiguous():
            self._doubts[result.buffer] = {}
        for x in filter(self.is_in_doubt, sources):
            self._doubts[result.buffer] = self._doubts.get(result.buffer, {}) | self._doubts[x.buffer]

    def note_write(self, x: View, alias: Hashable) -> None:
        """It would reach another buffer only if all the links on the way were views, so the last stands for them.

        A link is followed once, as any later use of the buffer that it leads to is a read, which cuts it.
        """
        if self.is_in_doubt(x):
            self._writes.setdefault(x.buffer, []).append(alias)
        reached = [x.buffer]
        seen = set(reached)
        for buffer in reached:
            for link in self._links.pop(buffer, ()):
                if link.other not in seen:
                    if link.is_expanded:
                        self._keep(link.needs)
                    self._suspects.setdefault(link.other, []).append(link)
                    seen.add(link.other)
                    reached.append(link.other)

    def note_read(self, x: View, alias: Hashable) -> None:
        for link in self._suspects.pop(x.buffer, ()):
            self._keep(link.needs)
        if any(other is not alias for other in self._writes.get(x.buffer, [])[self._starts.get(alias, 0) :]):
            self.settle_layout(x)

    def settle_layout(self, x: View) -> None:
        """Keep to the sizes at which torch's tensor has these strides."""
        if self.is_in_doubt(x):
            self._keep(self._doubts.pop(x.buffer).values())
        self._writes.pop(x.buffer, None)

    def _keep(self, needs: Iterable[list[Gap]]) -> None:
        for gaps in needs:
            self.keep_a_gap(gaps)
        # Where a side is 1, an operator cannot tell its input's layout, and may choose another for its result.
        for side in [side for side in self._sides if value(side) != 1]:
            self._axes.holds("eq", side, 1)
        self._sides.clear()

    def keep_a_gap(self, gaps: Iterable[Gap]) -> None:
        """Of those that the example has, the one that asks least of other shapes."""
        now = self._axes.now
        present = [gap for gap in gaps if all(value(a) != value(b) for a, b in gap)]
        if not present:
            raise self._refuse("what it computes depends on its tensors' strides")
        for a, b in min(present, key=lambda gap: sum(not differ(now(a), now(b)) for a, b in gap)):
            self._axes.holds("eq", a, b)

"""Where torch's `reshape` or `contiguous` copies at some sizes, and returns a view at others.

A trace copies unless a view is right at every size. That shows only if one of the two is written and the other is then
read, and in that case the program is kept to the sizes at which torch copies too.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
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
    gaps: Iterable[Gap]
    is_expanded: bool = False  # whether the original is, so that torch would refuse to write to a view of it


class Copies:
    def __init__(self, axes: Axes, refuse: Callable[[str], Unplannable]) -> None:
        self._axes, self._refuse = axes, refuse
        self._links: dict[Buffer, list[_Link]] = {}
        self._suspects: dict[Buffer, list[_Link]] = {}  # by the buffer that a write may have reached too

    def note_copy(self, original: View, copy: View, gaps: Iterable[Gap]) -> None:
        if original.is_open():
            gaps = list(gaps)
            self._links.setdefault(original.buffer, []).append(_Link(copy.buffer, gaps))
            self._links.setdefault(copy.buffer, []).append(_Link(original.buffer, gaps, original.is_expanded()))

    def note_write(self, x: View) -> None:
        """It would reach another buffer only if all the links on the way were views, so the last stands for them."""
        reached = [x.buffer]
        seen = set(reached)
        for buffer in reached:
            for link in self._links.get(buffer, ()):
                if link.other not in seen:
                    if link.is_expanded:
                        self.keep_a_gap(link.gaps)
                    self._suspects.setdefault(link.other, []).append(link)
                    seen.add(link.other)
                    reached.append(link.other)

    def note_reads(self, views: Iterable[View]) -> None:
        for view in views:
            for link in self._suspects.pop(view.buffer, ()):
                self.keep_a_gap(link.gaps)

    def keep_a_gap(self, gaps: Iterable[Gap]) -> None:
        """Of those that the example has, the one that asks least of other shapes."""
        now = self._axes.now
        present = [gap for gap in gaps if all(value(a) != value(b) for a, b in gap)]
        if not present:
            raise self._refuse("what it computes depends on its tensors' strides")
        for a, b in min(present, key=lambda gap: sum(not differ(now(a), now(b)) for a, b in gap)):
            self._axes.holds("eq", a, b)

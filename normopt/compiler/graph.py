"""The steps of a plan while they are being rewritten, with who reads and writes each buffer."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TypeVar

from normopt.compiler.steps.base import Step
from normopt.compiler.views import Buffer, View

S = TypeVar("S", bound=Step)


class Graph:
    """The first step writes the call's inputs, and the last reads its outputs."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.places: dict[Step, tuple[int, ...]] = {}
        self.readers: dict[Buffer, list[Step]] = defaultdict(list)
        self.writers: dict[Buffer, list[Step]] = defaultdict(list)
        for place, step in enumerate(steps):
            self._add(step, (place,))

    def _lists(self, step: Step) -> Iterator[list[Step]]:
        yield from (self.readers[buffer] for buffer in {view.buffer for view in step.reads})
        yield from (self.writers[buffer] for buffer in {view.buffer for view in step.writes})

    def _add(self, step: Step, place: tuple[int, ...]) -> None:
        self.places[step] = place
        for users in self._lists(step):
            users.append(step)

    def replace(self, old: Step, *new: Step) -> None:
        """The new steps, if there are any, run when the old one did."""
        place = self.places.pop(old)
        for users in self._lists(old):
            users.remove(old)
        for n, step in enumerate(new):
            self._add(step, (*place, n) if len(new) > 1 else place)

    def steps(self) -> list[Step]:
        return sorted(self.places, key=self.places.__getitem__)

    def each(self, kind: type[S]) -> Iterator[S]:
        """In order, the steps of this kind that are still there and may be moved."""
        return (s for s in self.steps() if isinstance(s, kind) and s in self.places and _is_movable(s))

    def sources(self, view: View, reader: Step) -> list[Step]:
        """The steps that write this view's buffer, if that is for this reader alone and they may be moved."""
        writers = self.writers[view.buffer]
        return list(writers) if self.readers[view.buffer] == [reader] and all(map(_is_movable, writers)) else []

    def source(self, view: View, reader: Step) -> Step | None:
        """The same where it is one step, which writes the whole buffer and nothing else."""
        writers = self.sources(view, reader)
        return writers[0] if len(writers) == 1 and [w.covers() for w in writers[0].writes] == [True] else None


def _is_movable(step: Step) -> bool:
    return not any(view.buffer.mutable for view in itertools.chain(step.reads, step.writes))

"""Follow a model down the other side of each test on a size, to learn where one program can stand for it.

A size is let through only on a path that was captured and found to compute the same. So the search decides how many
sizes a file takes, but never whether it is right at them.
"""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.export import ExportedProgram

from normopt.errors import ExportError
from normopt.formats.axes import Sizes, describe, is_batch
from normopt.formats.sizes.expressions import Condition, Expression, axes_of, leaves, negation
from normopt.formats.sizes.grid import Grid, Mask, always_holds
from normopt.formats.sizes.operators import division_conditions, operator_conditions
from normopt.formats.sizes.paths import Paths
from normopt.formats.sizes.programs import Steps
from normopt.formats.sizes.recorder import Decision, Recorder
from normopt.formats.subject import Subject
from normopt.host.progress import log

_MOST_CAPTURES = 40
_MOST_SMALL_CAPTURES = 4
_CHEAP_ELEMENTS = 2**18  # inputs this small are run even where the example is much smaller


class NotOpen(ExportError):
    """An axis cannot stay open."""

    def __init__(self, axes: Iterable[str], why: str) -> None:
        names = " and ".join(dict.fromkeys("batch" if is_batch(axis) else axis for axis in axes))
        self.cause = f"the {names} cannot stay open: {why}"
        super().__init__(
            f"{self.cause}; change that code, or leave the axis out of --dynamic and convert for each size"
        )


class Refused(Exception):
    """The model, or its capture, raised after these decisions."""

    def __init__(self, decisions: list[Decision]) -> None:
        super().__init__()
        self.decisions = decisions


@dataclass(frozen=True)
class Captured:
    program: ExportedProgram
    sizes: Sizes  # of the open axes, as they were during the capture
    recorder: Recorder
    conditions: tuple[Condition, ...] = ()  # under which the program is the model


def elements(subject: Subject, sizes: Mapping[str, Any]) -> Any:
    """Of the inputs together."""
    return sum(map(math.prod, subject.axes.shapes(subject.example, sizes)))


def affordable(subject: Subject, grid: Grid, sizes: Sizes) -> Mask:
    """The points that are small enough to run."""
    return elements(subject, grid.sizes) <= max(
        4 * elements(subject, {}), 2 * elements(subject, sizes), _CHEAP_ELEMENTS
    )


def explore(subject: Subject, first: Captured, export: Callable[[Sizes], Captured]) -> Captured:
    """Raises NotOpen if the model computes something else at ordinary sizes."""
    search = _Search(subject, first, export)
    search.run()
    return dataclasses.replace(search.base, conditions=tuple(search.conditions()))


def _is_equality(question: Expression, grid: Grid) -> bool:
    """Or else seldom true, as `padding <= 0` is."""
    name = getattr(question, "operator", None)
    return name == "eq" or (name != "ne" and grid.holds([question]).mean() < 0.5)


class _Search:
    def __init__(self, subject: Subject, first: Captured, export: Callable[[Sizes], Captured]) -> None:
        self.subject, self.export, self.base = subject, export, first
        self.example = {axis: subject.axes.sizes[axis] for axis in first.sizes}
        self.same = [first]
        self.refused: list[list[Expression]] = []  # tests that together make the model raise
        self.other: list[list[Expression]] = []  # or take a path that the file will refuse
        self.seen = [first.sizes, self.example]
        self.hints: set[int] = set()
        self.widen(first.recorder.decisions)
        self.operators = self.operator_conditions()

    def widen(self, decisions: list[Decision]) -> None:
        self.hints |= {leaf for decision in decisions for leaf in leaves(decision.question) if type(leaf) is int}
        self.grid = Grid(self.seen[:2] + self.seen[2:][-2:], self.hints)

    def paths(self) -> Paths:
        return Paths([captured.recorder.decisions for captured in self.same])

    def region(self, captured: Captured) -> Mask:
        return self.grid.holds(decision.test for decision in captured.recorder.decisions)

    def excluded(self, groups: list[list[Expression]]) -> Mask:
        return np.any([~self.grid.everywhere, *map(self.grid.holds, groups)], axis=0)

    def operator_conditions(self) -> list[Condition]:
        recorder, grid = self.base.recorder, self.grid
        return [*division_conditions(self.base.program, recorder, grid), *operator_conditions(recorder, grid)]

    def runs(self) -> Mask:
        """Where the program's operators do what the capture assumed."""
        return self.grid.holds(condition.test for condition in self.operators)

    def unknown(self) -> Mask:
        taken = self.grid.holds(condition.test for condition in self.paths().conditions())
        return ~taken & ~self.excluded(self.refused + self.other)

    def run(self) -> None:
        small = 0
        for _ in range(_MOST_CAPTURES):
            if where := self.base.recorder.unreadable:
                raise NotOpen(self.example, f"{where} decides by a function of the size that a file cannot check")
            unknown = self.unknown()
            if not (unknown & self.grid.ordinary).any():
                unknown, small = unknown & self.runs(), small + 1
            if not unknown.any() or small > _MOST_SMALL_CAPTURES:
                return
            # Where the program's operators raise, the model is likely to, which would show nothing of the path.
            self.visit(self.witness(unknown & self.runs() if (unknown & self.runs()).any() else unknown))
        if (unknown := self.unknown() & self.grid.ordinary).any():
            broken = next(c for c in self.paths().conditions() if not self.grid(c.test)[unknown].all())
            raise NotOpen(sorted(axes_of(broken.test)), f"{broken.place or 'the model'} has too many paths to follow")

    def witness(self, unknown: Mask) -> Sizes:
        """The nearest size that changes the fewest of the program's own decisions."""
        unknown = unknown & self.grid.ordinary if (unknown & self.grid.ordinary).any() else unknown
        tests = {decision.test for decision in self.base.recorder.decisions}
        changes = np.sum([~self.grid.holds([test]) for test in tests], axis=0)
        return self.grid.nearest(unknown & (changes == changes[unknown].min()))

    def visit(self, point: Sizes) -> None:
        paths, start = self.paths(), time.perf_counter()
        self.seen.append(point)
        captured = None
        try:
            captured = self.export(point)
        except Refused as refusal:
            log.debug("No capture at %s", describe(point), exc_info=True)
            decisions = refusal.decisions
        if captured:
            decisions = captured.recorder.decisions
        self.widen(decisions)
        new = [decision for decision in decisions if not paths.has(decision)] or decisions or self.departure(point)
        log.debug("%s, for %s: %.1f s", describe(point), new[0].place, time.perf_counter() - start)
        tests = [decision.test for decision in new]
        is_test = all(isinstance(decision.answer, bool) for decision in new)  # and not a size taken as a number
        if captured is None and not self.model_runs(point):
            self.refused.append(tests)
        elif captured and not captured.recorder.unreadable and self.stands_for(self.base, captured):
            self.same.append(captured)
        elif captured and self.is_ordinary(point) and (general := self.generalised(captured)):
            self.base = general
            self.same += [captured, general]
            self.operators = self.operator_conditions()
        elif self.is_ordinary(point) and not (is_test and self.is_exception(point, tests)):
            culprit = next((d for d in new if d.place), new[0])
            axes = [axis for axis in point if any(axis in axes_of(test) for test in tests)]
            changed = [axis for axis in axes if point[axis] != self.base.sizes[axis]] or axes
            sizes = describe({axis: point[axis] for axis in axes})
            does = "takes another path" if is_test else "reads it as a plain number, and so takes another path"
            raise NotOpen(changed, f"{culprit.place or 'the model'} {does} at {sizes}")
        else:
            self.other.append(tests)

    def departure(self, point: Sizes) -> list[Decision]:
        """Where this point leaves the program's path, for a capture in which torch has made its sizes constants."""
        broken = (d for d in self.base.recorder.decisions if not self.grid.holds([d.test])[self.at(point)].all())
        return [dataclasses.replace(d, question=d.test, answer=False) for d in broken][:1]

    def generalised(self, captured: Captured) -> Captured | None:
        """A program that stands for this one and all before: it pads, say, and by nothing where the others do not."""

        def stands_for_all(general: Captured) -> bool:
            others = (other for other in (captured, *self.same) if other is not general)
            return not general.recorder.unreadable and all(self.stands_for(general, other) for other in others)

        if stands_for_all(captured):
            return captured
        # Code skips a step where two sizes happen to be equal, so look where the fewest are.
        decisions = [decision for known in (captured, *self.same) for decision in known.recorder.decisions]
        questions = {d.question for d in decisions if isinstance(d.answer, bool)}
        usable = self.grid.ordinary & ~self.excluded(self.refused + self.other)
        usable &= affordable(self.subject, self.grid, self.base.sizes)
        rare = [self.grid.holds([q]) == _is_equality(q, self.grid) for q in questions]
        coincidences = np.sum([~self.grid.everywhere, *rare], axis=0)
        if (
            not usable.any()
            or (point := self.grid.nearest(usable & (coincidences == coincidences[usable].min()))) in self.seen
        ):
            return None
        self.seen.append(point)
        try:
            general = self.export(point)
        except Refused:
            return None
        self.widen(general.recorder.decisions)
        return general if stands_for_all(general) else None

    def at(self, point: Sizes) -> Mask:
        return np.all([self.grid.sizes[axis] == size for axis, size in point.items()], axis=0)

    def is_ordinary(self, point: Sizes) -> bool:
        return bool((self.at(point) & self.grid.ordinary).any())

    def is_exception(self, point: Sizes, tests: list[Expression]) -> bool:
        """Whether the path is for one size alone, which is neither the example's nor a batch of 1 or 2."""
        region = self.grid.holds(tests)
        lone = [axis for axis, sizes in self.grid.sizes.items() if (sizes[region] == point[axis]).all()]
        has_example = (region & self.at(self.example)).any()
        return not has_example and any(point[axis] > 2 or not is_batch(axis) for axis in lone)

    def model_runs(self, point: Sizes) -> bool:
        """False too where it is too large to try."""
        cheap = (self.at(point) & affordable(self.subject, self.grid, self.base.sizes)).any()
        return bool(cheap) and self.subject.accepts(point)

    def stands_for(self, general: Captured, special: Captured) -> bool:
        """Whether `general` computes what `special` does, on the path of `special`."""
        region = self.region(special)
        if general is self.base:
            region = region & (self.runs() | self.at(special.sizes))
        if not region.any():
            return False
        if self.steps_match(general, special, Steps(self.grid, region)):
            return True
        # A table that is kept for one size, and computed for the others: a cache of anchors, or position embeddings.
        cheap = affordable(self.subject, self.grid, self.base.sizes)
        if not (region & cheap).any() or not self.steps_match(general, special, Steps(self.grid, region, tables=False)):
            return False
        if not all(len(np.unique(sizes[region])) < sizes.max() ** 0.5 for sizes in self.pinned(special)):
            return False
        runner, ends = general.program.module(), np.flatnonzero(region & cheap)[[0, -1]]
        inputs = (self.subject.axes.resized(self.subject.example, self.grid.point(n)) for n in set(ends))
        return all(self.subject.agrees(runner, x) for x in inputs)

    def pinned(self, special: Captured) -> list[np.ndarray]:
        """The sizes of the axes on which this path differs from the program's."""
        known = {decision.test for decision in self.base.recorder.decisions}
        tests = {decision.test for decision in special.recorder.decisions}
        return [self.grid.sizes[axis] for axis in set().union(*map(axes_of, tests - known or tests))]

    @staticmethod
    def steps_match(a: Captured, b: Captured, steps: Steps) -> bool:
        return steps.of(a.program, a.recorder.symbols) == steps.of(b.program, b.recorder.symbols)

    def conditions(self) -> Iterable[Condition]:
        grid, taken = self.grid, self.grid.everywhere
        model_may_run = ~self.excluded(self.refused) & grid.holds(c.test for c in self.operators if not c.narrows)
        found = []
        for condition in dict.fromkeys([*self.paths().conditions(), *self.operators]):
            broken = ~grid.holds([condition.test])
            if not broken.any() and always_holds(condition.test):
                continue
            if condition.narrows and (lost := broken & taken & model_may_run & grid.ordinary).any():
                point = grid.nearest(lost)
                is_least = any(not is_batch(a) and grid.sizes[a][lost].max() < n for a, n in self.example.items())
                if not (is_least or self.is_exception(point, [negation(condition.test)])) and self.model_runs(point):
                    axes = sorted(axes_of(condition.test))
                    sizes = describe({axis: point[axis] for axis in axes})
                    raise NotOpen(axes, f"{condition.place or 'the model'} gives another shape at {sizes}")
            if (broken & self.at(self.example)).any():
                where, sizes = condition.place or "the model", describe(self.example)
                raise NotOpen(sorted(axes_of(condition.test)), f"{where} takes another path at {sizes}")
            found.append(dataclasses.replace(condition, narrows=bool((broken & taken & model_may_run).any())))
            taken = taken & ~broken
            for axis, sizes_taken in grid.sizes.items():
                if axis in axes_of(condition.test) and len(np.unique(sizes_taken[taken])) <= 1:
                    raise NotOpen([axis], f"{condition.place or 'the model'} makes it a constant")
        return {condition.test: condition for condition in found}.values()

"""What a file's exporter and runtime add to the conditions of the program that it was made from."""

import itertools

import numpy as np

from normopt.errors import summary
from normopt.formats.axes import Sizes, describe, is_batch
from normopt.formats.sizes.exploring import Captured, NotOpen, affordable
from normopt.formats.sizes.expressions import Condition, apply, axes_of
from normopt.formats.sizes.grid import Grid
from normopt.formats.subject import Runner, Subject

_MOST_SMALL_SIZES = 32


def runtime_conditions(subject: Subject, captured: Captured, runner: Runner) -> list[Condition]:
    """Runs the file at the least size of each axis, and beyond each test that its exporter made."""
    example = {axis: subject.axes.sizes[axis] for axis in captured.sizes}
    try:
        slack = subject.slack(runner)
    except Exception as error:
        raise NotOpen(example, f"the file does not run at {describe(example)} ({summary(error)})") from error
    grid, outcomes = Grid([example, captured.sizes]), dict[str, bool]()

    def is_right(point: Sizes) -> bool:
        if (key := describe(point)) not in outcomes:
            inputs = subject.axes.resized(subject.example, point)
            expected = subject.answer(inputs)
            try:
                distance = subject.distance(runner, inputs, expected or [])
            except Exception:
                outcomes[key] = expected is None
            else:
                outcomes[key] = expected is not None and distance <= slack
        return outcomes[key]

    found, taken = [], grid.holds(condition.test for condition in captured.conditions)
    for axis, sizes in grid.sizes.items():
        line = np.all([taken, *(grid.sizes[other] == example[other] for other in example if other != axis)], axis=0)
        smaller = sorted(np.flatnonzero(line & (sizes < example[axis])), key=sizes.__getitem__)
        if wrong := list(itertools.takewhile(lambda n: not is_right(grid.point(n)), smaller[:_MOST_SMALL_SIZES])):
            size = int(sizes[wrong[-1]])
            if (is_batch(axis) and subject.accepts(grid.point(wrong[-1]))) or len(wrong) == _MOST_SMALL_SIZES:
                raise NotOpen([axis], f"the file differs from the model at {axis} {size}")
            found.append(Condition(apply("gt", axis, size), None, narrows=subject.accepts(grid.point(wrong[-1]))))
            taken = taken & (sizes > size)
    cheap = affordable(subject, grid, captured.sizes)
    for test in list(captured.recorder.later):
        if (broken := taken & ~grid.holds([test])).any():
            point = grid.nearest(broken & cheap) if (broken & cheap).any() else None
            if point is None or not is_right(point):
                if point is not None and (broken & cheap & grid.ordinary).any() and subject.accepts(point):
                    raise NotOpen(sorted(axes_of(test)), f"the exporter's program is wrong at {describe(point)}")
                found.append(Condition(test, None, narrows=True))
                taken = taken & ~broken
    return found

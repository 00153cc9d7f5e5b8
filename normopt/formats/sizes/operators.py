"""Where the operators of a graph refuse a size, or give a result of another shape than the capture assumed.

An operator's questions divide the range into cells. It is run without data, at both ends of each cell.
"""

import contextlib
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.utils._pytree import tree_leaves, tree_map

from normopt.formats.sizes.expressions import Condition, Expression, all_of, any_of, apply, negation, text
from normopt.formats.sizes.formulas import Shaped
from normopt.formats.sizes.grid import Grid, Mask
from normopt.formats.sizes.recorder import Call, Recorder
from normopt.formats.sizes.symbols import SYMBOLIC, NotOfSizes

_aten = torch.ops.aten
# On a tensor without data, their results do not depend on its strides.
_ANY_LAYOUT = {_aten.view.default: _aten.reshape.default}


def division_conditions(program: ExportedProgram, recorder: Recorder, grid: Grid) -> Iterator[Condition]:
    """Python raises where it divides by a size of zero, and other runtimes may go on."""
    for node in program.graph.nodes:
        if node.target in (operator.truediv, operator.floordiv, operator.mod) and isinstance(node.args[1], Node):
            with contextlib.suppress(NotOfSizes):
                if not grid(divisor := recorder.symbols.of(node.args[1].meta["val"])).all():
                    yield Condition(apply("ne", divisor, 0))


def operator_conditions(recorder: Recorder, grid: Grid) -> Iterator[Condition]:
    seen, taken = set(), grid.everywhere
    for call in recorder.calls:
        try:
            key = call.operator, *(_key(recorder, leaf) for leaf in tree_leaves(call.arguments))
            if key not in seen:
                seen.add(key)
                for condition in _conditions(_Runner(call, recorder, grid), taken):
                    taken = taken & grid.holds([condition.test])
                    yield condition
        except NotOfSizes:  # its shapes depend on values, and torch has left their tests in the graph
            continue


def _key(recorder: Recorder, leaf: Any) -> Any:
    if isinstance(leaf, Shaped):
        return leaf.dtype, *map(recorder.symbols.of, leaf.shape)
    return recorder.symbols.of(leaf) if isinstance(leaf, SYMBOLIC) else repr(leaf)


class _Runner:
    def __init__(self, call: Call, recorder: Recorder, grid: Grid) -> None:
        self.call, self.symbols, self.grid = call, recorder.symbols, grid

    def fits(self, index: Any) -> bool | None:
        """Whether the result has the shape that was assumed. None if the operator raises."""

        def number(size: Any) -> Any:
            return self.grid(self.symbols.of(size))[index].item() if isinstance(size, SYMBOLIC) else size

        def concrete(leaf: Any) -> Any:
            if isinstance(leaf, Shaped):
                return torch.empty(list(map(number, leaf.shape)), dtype=leaf.dtype, device="meta")
            return torch.device("meta") if isinstance(leaf, torch.device) else number(leaf)

        assumed = [list(map(number, x.shape)) for x in tree_leaves(self.call.result) if isinstance(x, Shaped)]
        try:
            args, kwargs = tree_map(concrete, self.call.arguments)
            result = _ANY_LAYOUT.get(self.call.operator, self.call.operator)(*args, **kwargs)
        except Exception:
            return None
        return [list(x.shape) for x in tree_leaves(result) if isinstance(x, torch.Tensor)] == assumed


def _conditions(runner: _Runner, taken: Mask) -> Iterator[Condition]:
    grid, place = runner.grid, runner.call.place
    indices = np.flatnonzero(taken)
    tests = [test for test in runner.call.tests if not grid(test)[indices].all()]
    tests.sort(key=lambda test: -len(text(test)))  # the shortest are kept
    if not tests or not len(indices):
        return
    truth = np.array([grid(test)[indices] for test in tests], bool)
    codes = np.random.default_rng(0).integers(2**62, size=len(tests)) @ truth
    _, firsts = np.unique(codes, return_index=True)
    lasts = len(codes) - 1 - np.unique(codes[::-1], return_index=True)[1]
    good, bad = [], []
    for first, last in sorted(zip(firsts, lasts, strict=True)):
        cell = truth[:, first]
        outcomes = {True} if cell.all() else {runner.fits(indices[n]) for n in {first, last}}
        good.append(cell) if outcomes == {True} else bad.append((cell, outcomes != {None}))
    if bad and truth[:, 0].all() and runner.fits(indices[0]) is None:
        return  # it needs data, so it says nothing here
    found: list[tuple[list[int], np.ndarray]] = []
    for cell, narrows in bad:
        if not any((cell[kept] == other[kept]).all() for kept, other in found):
            kept = _telling(cell, good)
            found.append((kept, cell))
            broken: list[Expression] = [tests[n] if cell[n] else negation(tests[n]) for n in kept]
            yield Condition(any_of(map(negation, broken)) if broken else all_of(tests), place, narrows)


def _telling(cell: np.ndarray, good: list[np.ndarray]) -> list[int]:
    """A few of the tests that tell this cell from every good one."""
    kept = list(range(len(cell)))
    for n in sorted(kept, key=lambda n: not cell[n]):
        fewer = [k for k in kept if k != n]
        if all((cell[fewer] != other[fewer]).any() for other in good):
            kept = fewer
    return kept

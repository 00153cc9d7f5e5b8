"""The sizes at which another tool's file is most likely to be wrong, found over the whole range without running it.

Exporters divide towards zero, compute sizes in 32-bit floats, pick a resize's pixels by another formula, and keep
one side of each branch. Each fault shows only at some sizes, and the model's own arithmetic tells which.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor

from normopt.formats.axes import Sizes
from normopt.formats.resizing import RESIZERS, nearest_agrees
from normopt.formats.sizes.exploring import Captured
from normopt.formats.sizes.expressions import NUMPY, interpreter
from normopt.formats.sizes.grid import Grid, Mask
from normopt.formats.sizes.operators import operator_conditions
from normopt.formats.sizes.symbols import SYMBOLIC, NotOfSizes

_TRIED = 3  # sizes for each fault that could be there


def suspects(captured: Captured, grid: Grid, allowed: Mask) -> Iterator[tuple[Sizes, str | None]]:
    """The smallest such sizes, each with the module whose arithmetic makes it suspect. The model may refuse some."""
    order, seen = np.argsort(np.prod(grid.points, axis=1), kind="stable"), set[bytes]()
    operators = operator_conditions(captured.recorder, grid)
    runs = allowed & grid.holds(condition.test for condition in operators if not condition.narrows)
    tests = [decision.test for decision in captured.recorder.decisions]
    on_path = runs & grid.holds(tests)
    faults = [(mask & on_path, module) for mask, module in _arithmetic(captured, grid, on_path, order)]
    for mask, module in [*faults, *((runs & ~grid.holds([test]), None) for test in tests)]:
        found = order[mask[order]]
        if len(found) and (key := found.tobytes()) not in seen:
            seen.add(key)
            yield from ((grid.point(n), module) for n in found[:_TRIED])


def _arithmetic(captured: Captured, grid: Grid, allowed: Mask, order: np.ndarray) -> Iterator[tuple[Mask, str | None]]:
    symbols, careless, seen = captured.recorder.symbols, _careless(grid), set[Any]()
    for node in captured.program.graph.nodes:
        modules = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
        module, value = modules[-1] if modules else "", node.meta.get("val")
        try:
            if isinstance(value, SYMBOLIC):
                if (exact := grid(size := symbols.of(value))).dtype.kind == "i":
                    yield exact != careless(size), module
                operands = [x.meta["val"] if hasattr(x, "meta") else x for x in node.args]
                if getattr(node.target, "__name__", "") in ("floordiv", "mod"):
                    a, b = (grid(symbols.of(x)) for x in operands)
                    yield (a * b < 0) & (a % np.where(b, b, 1) != 0), module
            elif node.target in RESIZERS and isinstance(value, Tensor):
                for pair in zip(node.args[0].meta["val"].shape[2:], value.shape[2:], strict=True):
                    old, new = map(symbols.of, pair)
                    if (node.target, old, new) not in seen:
                        seen.add((node.target, old, new))
                        yield grid(new) != careless(new), module
                        yield (grid(new) % grid(old).clip(1) != 0) & (grid(old) % grid(new).clip(1) != 0), module
                        if "nearest" in node.target.__name__:
                            yield (
                                _other_pixels(
                                    grid(old), grid(new), order[allowed[order]], "exact" in node.target.__name__
                                ),
                                module,
                            )
        except NotOfSizes:
            continue


def _careless(grid: Grid) -> Any:
    def step(name: str, *arguments: Any) -> Any:
        if name in ("truediv", "float") or any(np.asarray(x).dtype.kind == "f" for x in arguments):
            arguments = tuple(np.asarray(x, np.float32) for x in arguments)
        with np.errstate(all="ignore"):
            return NUMPY[name](*arguments)

    return interpreter(lambda x: grid(x) if isinstance(x, str) else x, step)


def _other_pixels(old: np.ndarray, new: np.ndarray, candidates: np.ndarray, centred: bool) -> Mask:
    mask, outcomes = np.zeros(len(old), bool), dict[tuple[int, int], bool]()
    for n in candidates:
        if (pair := (int(old[n]), int(new[n]))) not in outcomes and min(pair) > 0:
            mask[n] = outcomes[pair] = not nearest_agrees(*pair, centred)
    return mask

"""What torch.export took for granted about the sizes, and the sizes at which that stops being true.

A captured program is one path through the model. torch notes each test on a size that chose the path, but most are
harmless: `if batch >= 64: x = x.contiguous()`. So each is tried on its other side.
"""

import itertools
import math
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from normopt.formats.axes import Sizes
from normopt.formats.places import is_model_code, place

_CONVERSIONS = ("__bool__", "__int__", "__index__", "__float__")
_LARGEST = {"batch": 2**16, "height": 2**14, "width": 2**14}


@dataclass(frozen=True)
class Condition:
    guard: Any  # torch's record of it
    place: str | None
    decided: bool  # whether the model's own code asked, and not one of torch's operators


class Conditions(list[Any]):
    """Takes the place of the list of guards in torch's shape environment, to see where each comes from."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[Condition] = []
        self.symbols: dict[Any, str] = {}  # the name of the axis that each stands for

    def watch(self, inputs: Sequence[Tensor], names: list[dict[int, str]]) -> None:
        for x, own in zip(inputs, names, strict=True):
            for axis, name in own.items():
                if isinstance(size := x.shape[axis], torch.SymInt):
                    self.symbols[size.node.expr] = name
                    if (environment := size.node.shape_env).guards is not self:
                        self.extend(environment.guards)
                        environment.guards = self

    def append(self, guard: Any) -> None:
        super().append(guard)
        stack = list(traceback.walk_stack(sys._getframe(1)))
        calls = [n for n, (frame, _) in enumerate(stack) if frame.f_code.co_name == "_call_impl"]
        stack = stack[: calls[-1]] if calls else []  # beyond the outermost module lies the caller's program
        inner = list(itertools.takewhile(lambda entry: not is_model_code(entry[0]), stack))
        decided = len(inner) < len(stack) and inner[-1][0].f_code.co_name in _CONVERSIONS
        self.found.append(Condition(guard, place(stack), decided))

    def broken_at(self, points: Sequence[Sizes]) -> Iterator[tuple[Condition, frozenset[int]]]:
        """Each condition on the inputs' sizes, with the positions of the points that break it."""
        from torch.utils._sympy.printers import PythonPrinter

        scopes = [{str(symbol): point[name] for symbol, name in self.symbols.items()} for point in points]
        for condition in self.found:
            if condition.guard.expr.free_symbols <= self.symbols.keys():
                test = compile(PythonPrinter().doprint(condition.guard.expr), "<condition>", "eval")
                yield condition, frozenset(n for n, scope in enumerate(scopes) if not _holds(test, scope))

    def fixing(self, axis: str, captured: Sizes) -> str | None:
        """The place of the condition that leaves this axis only one size."""
        points = [{**captured, axis: size} for size in range(2, 2 * captured[axis] + 2) if size != captured[axis]]
        left = set(range(len(points)))
        for condition, broken in self.broken_at(points):
            if not (left := left - broken):
                return condition.place
        return None


def _holds(test: Any, scope: dict[str, int]) -> bool:
    try:
        return bool(eval(test, {"math": math, "torch": torch}, scope))
    except (ArithmeticError, ValueError):
        return False


def _ladder(axis: str, own: int) -> Iterable[int]:
    dense = range(1, 130 if axis == "batch" else max(2 * own, 300))
    powers = [2**n * k for n in range(5, 17) for k in (2, 3)] + [own * 2**n for n in range(1, 8)]
    return sorted({*dense, *(size for size in powers if size <= _LARGEST[axis])})


def grid(captured: Sizes) -> list[Sizes]:
    """Each axis varied alone, and height and width together, from the nearest to the farthest."""
    points = [{**captured, axis: size} for axis, own in captured.items() for size in _ladder(axis, own)]
    if "height" in captured and "width" in captured:
        points += [{**captured, "height": n, "width": n} for n in _ladder("height", captured["height"])]
    return sorted(points, key=lambda point: sum(abs(math.log(point[axis] / own)) for axis, own in captured.items()))


@dataclass(frozen=True)
class Witnesses:
    """Sizes that break some conditions, and as few others as can be."""

    conditions: list[Condition]
    cheap: list[Sizes]  # small enough to run: the nearest and the farthest
    costly: list[Sizes]  # if the model's code decided: the farthest and the nearest


def witnesses(conditions: Conditions, captured: Sizes, affordable: Callable[[Sizes], bool]) -> list[Witnesses]:
    points = grid(captured)
    groups: dict[frozenset[int], list[Condition]] = {}
    for condition, broken in conditions.broken_at(points):
        if broken:
            groups.setdefault(broken, []).append(condition)
    # A size that breaks a second condition may be one that the model refuses, which would show nothing about the first.
    crowd = [sum(n in broken for broken in groups) for n in range(len(points))]
    found = []
    for broken, group in groups.items():
        cheap = sorted(n for n in broken if affordable(points[n]))
        fewest = min((crowd[n] for n in cheap), default=0)
        cheap = [n for n in cheap if crowd[n] == fewest]
        costly = sorted(n for n in broken if not affordable(points[n])) if any(c.decided for c in group) else []
        round_sizes = [
            n for n in costly if all(points[n][a] % 32 == 0 or points[n][a] == captured[a] for a in captured)
        ]
        costly = round_sizes or costly
        group.sort(key=lambda condition: not condition.decided)
        found.append(
            Witnesses(group, [points[n] for n in cheap[:1] + cheap[-1:]], [points[n] for n in costly[-1:] + costly[:1]])
        )
    return found

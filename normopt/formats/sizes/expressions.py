"""Arithmetic on the open axes, as plain data. It means what Python means: `//` rounds down, and floats have 64 bits."""

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

Expression: TypeAlias = "Apply | str | int | float"  # a string is the name of an axis

INFIX = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**",
    "eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "and", "or": "or",
}  # fmt: skip
_OPPOSITE = {"eq": "ne", "ne": "eq", "lt": "ge", "ge": "lt", "gt": "le", "le": "gt"}


@dataclass(frozen=True)
class Apply:
    operator: str  # a key of `NUMPY`
    arguments: tuple[Expression, ...]

    @functools.cached_property
    def _hash(self) -> int:  # parts are shared, so the tree may be far larger than the graph
        return hash((self.operator, self.arguments))

    def __hash__(self) -> int:
        return self._hash


@dataclass(frozen=True)
class Condition:
    """What a file must check when it runs."""

    test: Expression
    place: str | None = None  # in the model's code
    narrows: bool = False  # whether it refuses sizes that the model may take
    words: str | None = None  # for the test, where its author has better ones

    def text(self) -> str:
        return (self.words or text(self.test)) + (f" ({self.place})" if self.place else "")

    def message(self) -> str:
        return f"This file takes only sizes with {self.text()}"


def apply(name: str, *arguments: Expression) -> Apply:
    return Apply(name, arguments)


def negation(test: Expression) -> Expression:
    if not isinstance(test, Apply):
        return not test
    if test.operator in _OPPOSITE:
        return Apply(_OPPOSITE[test.operator], test.arguments)
    return test.arguments[0] if test.operator == "not" else apply("not", test)


def all_of(tests: Iterable[Expression]) -> Expression:
    return _joined("and", True, tests)


def any_of(tests: Iterable[Expression]) -> Expression:
    return _joined("or", False, tests)


def _joined(name: str, neutral: bool, tests: Iterable[Expression]) -> Expression:
    parts = dict.fromkeys(test for test in tests if test is not neutral)
    if any(test is (not neutral) or negation(test) in parts for test in parts):
        return not neutral
    return functools.reduce(lambda a, b: apply(name, a, b), parts) if parts else neutral


def interpreter(leaf: Callable[[Any], Any], step: Callable[..., Any]) -> Callable[[Expression], Any]:
    """`step(operator, *arguments)` is called once for each distinct part. Every lowering is one of these."""
    known: dict[Apply, Any] = {}

    def visit(expression: Expression) -> Any:
        if not isinstance(expression, Apply):
            return leaf(expression)
        if expression not in known:
            known[expression] = step(expression.operator, *map(visit, expression.arguments))
        return known[expression]

    return visit


def _integer(rounding: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda x: np.asarray(rounding(x)).astype(np.int64)


NUMPY: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in INFIX if name not in ("and", "or")},
    "and": np.logical_and, "or": np.logical_or, "not": np.logical_not, "where": np.where,
    "min": np.minimum, "max": np.maximum, "abs": np.abs, "sqrt": np.sqrt, "float": lambda x: x * 1.0,
    "floor": _integer(np.floor), "ceil": _integer(np.ceil), "trunc": _integer(np.trunc), "round": _integer(np.rint),
}  # fmt: skip


def evaluator(sizes: Mapping[str, Any]) -> Callable[[Expression], Any]:
    """At one point, or at many if the sizes are arrays."""

    def step(name: str, *arguments: Any) -> Any:
        with np.errstate(all="ignore"):
            return NUMPY[name](*arguments)

    return interpreter(lambda x: np.asarray(sizes[x] if isinstance(x, str) else x), step)


def leaves(expression: Expression) -> set[Any]:
    return interpreter(lambda x: {x}, lambda _, *parts: set().union(*parts))(expression)


def axes_of(expression: Expression) -> set[str]:
    return {leaf for leaf in leaves(expression) if isinstance(leaf, str)}


def text(expression: Expression) -> str:
    """For people, and so cut short."""

    def step(name: str, *parts: tuple[str, bool]) -> tuple[str, bool]:
        if name not in INFIX:
            return f"{name}({', '.join(part for part, _ in parts)})"[:200], False
        bare = name in _OPPOSITE
        words = f" {INFIX[name]} ".join(f"({part})" if compound and not bare else part for part, compound in parts)
        return words.replace("+ -", "- ")[:200], True

    whole = interpreter(lambda x: (str(x), False), step)(expression)[0]
    return whole if len(whole) <= 120 else f"{whole[:117]}..."

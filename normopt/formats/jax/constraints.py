"""A condition on sizes as one of jax's constraints, which compare integers: a truth value becomes 0 or 1."""

from dataclasses import dataclass
from typing import Any

from normopt.errors import ExportError
from normopt.formats.jax.ratios import ROUNDINGS, Scaling, ratio
from normopt.formats.sizes.expressions import Apply, Condition, interpreter

_LONGEST = 20_000  # characters: some forms repeat their operands, so that a deep test grows steeply
_SIGN = "floordiv({}, 2147483647)".format  # -1 below zero, else 0. jax reasons about each min and max that it parses.
_BELOW, _ABOVE = _SIGN("{0} - {1}"), _SIGN("{1} - {0}")
_FORMS = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "floordiv": "floordiv({0}, {1})",
    "mod": "mod({0}, {1})", "min": "min({0}, {1})", "max": "max({0}, {1})", "and": "{0} * {1}",
    "or": "floordiv({0} + {1} + 1, 2)", "not": "1 - {0}", "abs": "max({0}, 0 - {0})",
    "where": "{0} * {1} + {2} - {0} * {2}", "ge": f"1 + {_BELOW}", "gt": f"0 - {_ABOVE}", "le": f"1 + {_ABOVE}",
    "lt": f"0 - {_BELOW}", "ne": f"0 - {_BELOW} - {_ABOVE}", "eq": f"1 + {_BELOW} + {_ABOVE}",
}  # fmt: skip


def _grouped(text: str) -> str:
    return f"floordiv({text}, 1)"  # jax's parser has no parentheses


@dataclass(frozen=True)
class _Scaled:
    """An integer that is scaled in floats. It can be spelt once it is rounded."""

    size: str
    scaling: Scaling = ()


def constraint(condition: Condition) -> str:
    def refuse() -> ExportError:
        return ExportError(f"jax computes sizes in integers alone, and cannot check {condition.text()}; use // there")

    def spelt(x: Any) -> str:
        if isinstance(x, _Scaled | float):
            raise refuse()
        return x if isinstance(x, str) else _grouped(f"0 - {-x}") if x < 0 else str(int(x))

    def rounded(x: _Scaled, rounding: str) -> str:
        numerator, denominator = ratio(x.scaling, rounding)
        product = step("mul", x.size, numerator)
        if rounding == "trunc" and denominator > 1:
            above, below = (
                step("floordiv", step("max", y, 0), denominator) for y in (product, step("sub", 0, product))
            )
            return step("sub", above, below)
        return step("floordiv", step("add", product, (denominator - 1) * (rounding == "ceil")), denominator)

    def step(name: str, *operands: Any) -> Any:
        x, *rest = operands[::-1] if name == "mul" and isinstance(operands[0], int | float) else operands
        if name == "float":
            return _Scaled(spelt(x))
        if name in ROUNDINGS and isinstance(x, _Scaled):
            return rounded(x, name)
        by_constant = name in ("mul", "truediv") and isinstance(rest[0], int | float)
        if by_constant and (name == "truediv" or isinstance(x, _Scaled) or isinstance(rest[0], float)):
            x = x if isinstance(x, _Scaled) else _Scaled(spelt(x))
            return _Scaled(x.size, (*x.scaling, (name, rest[0])))
        if name not in _FORMS:
            raise refuse()
        parts = list(map(spelt, operands))
        if sum(map(len, parts)) > _LONGEST:
            raise ExportError(f"jax cannot check {condition.text()}; simplify that test, or leave out --dynamic")
        return _grouped(_FORMS[name].format(*parts))

    def lower(expression: Any) -> str:
        return spelt(interpreter(lambda x: x, step)(expression))

    test = condition.test
    if isinstance(test, Apply) and test.operator in ("ge", "gt", "le", "lt"):  # jax can reason with these as they are
        large, small = map(lower, test.arguments[:: 1 if test.operator[0] == "g" else -1])
        return f"{large} >= {small}" + " + 1" * (test.operator[1] == "t")
    return f"{lower(test)} >= 1"

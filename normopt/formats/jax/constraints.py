"""A condition on sizes as one of jax's constraints, which compare integers: a truth value becomes 0 or 1."""

from normopt.errors import ExportError
from normopt.formats.sizes.expressions import Apply, Condition, interpreter

_LONGEST = 400  # characters: jax reasons with each constraint, in time that grows steeply with its depth
_FORMS = {
    "add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "floordiv": "floordiv({0}, {1})",
    "mod": "mod({0}, {1})", "min": "min({0}, {1})", "max": "max({0}, {1})", "and": "min({0}, {1})",
    "or": "max({0}, {1})", "not": "1 - {0}", "abs": "max({0}, 0 - {0})", "where": "{0} * {1} + {2} - {0} * {2}",
    "ge": "min(max({0} - {1} + 1, 0), 1)", "gt": "min(max({0} - {1}, 0), 1)",
    "le": "min(max({1} - {0} + 1, 0), 1)", "lt": "min(max({1} - {0}, 0), 1)",
    "ne": "min(max({0} - {1}, {1} - {0}), 1)", "eq": "1 - min(max({0} - {1}, {1} - {0}), 1)",
}  # fmt: skip


def _grouped(text: str) -> str:
    return f"floordiv({text}, 1)"  # jax's parser has no parentheses


def constraint(condition: Condition) -> str:
    def refuse() -> ExportError:
        return ExportError(f"jax computes sizes in integers alone, and cannot check {condition.text()}; use // there")

    def leaf(x: str | int | float) -> str:
        if isinstance(x, float):
            raise refuse()
        return x if isinstance(x, str) else _grouped(f"0 - {-x}") if x < 0 else str(int(x))

    def step(name: str, *parts: str) -> str:
        if name not in _FORMS:
            raise refuse()
        if sum(map(len, parts)) > _LONGEST:
            raise ExportError(f"jax cannot check {condition.text()}; simplify that test, or leave out --dynamic")
        return _grouped(_FORMS[name].format(*parts))

    lower, test = interpreter(leaf, step), condition.test
    if isinstance(test, Apply) and test.operator in ("ge", "gt", "le", "lt"):  # jax can reason with these as they are
        large, small = map(lower, test.arguments[:: 1 if test.operator[0] == "g" else -1])
        return f"{large} >= {small}" + " + 1" * (test.operator[1] == "t")
    return f"{lower(test)} >= 1"

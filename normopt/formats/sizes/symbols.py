"""From torch's symbolic sizes to expressions."""

import functools
from typing import Any

import torch

from normopt.formats.sizes.expressions import Apply, Expression, apply

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_BY_CLASS = {
    "Add": "add", "Mul": "mul", "Max": "max", "Min": "min", "And": "and", "Or": "or", "Not": "not", "Abs": "abs",
    "FloorDiv": "floordiv", "CleanDiv": "floordiv", "Mod": "mod", "PythonMod": "mod", "ToFloat": "float",
    "IntTrueDiv": "truediv", "FloatTrueDiv": "truediv", "Pow": "pow", "PowByNatural": "pow", "FloatPow": "pow",
    "FloorToInt": "floor", "floor": "floor", "CeilToInt": "ceil", "ceiling": "ceil", "TruncToInt": "trunc",
    "RoundToInt": "round", "OpaqueUnaryFn_sqrt": "sqrt", "Equality": "eq", "Unequality": "ne",
    "StrictLessThan": "lt", "LessThan": "le", "StrictGreaterThan": "gt", "GreaterThan": "ge",
}  # fmt: skip


class NotOfSizes(Exception):
    """A number depends on a tensor's values, or on a function that expressions lack."""


class Symbols:
    def __init__(self) -> None:
        self.names: dict[Any, str] = {}  # of the axis that each symbol stands for
        self._known: dict[Any, Expression] = {}

    def of(self, size: Any) -> Expression:
        return self.convert(size.node.expr) if isinstance(size, SYMBOLIC) else size

    def convert(self, formula: Any) -> Expression:
        if formula not in self._known:
            self._known[formula] = self._convert(formula)
        return self._known[formula]

    def _convert(self, formula: Any) -> Expression:
        kind = type(formula).__name__
        if formula in self.names:
            return self.names[formula]
        if kind in ("BooleanTrue", "BooleanFalse"):
            return bool(formula)
        if formula.is_Number:
            return int(formula) if formula.is_Integer else float(formula)
        if kind == "Piecewise":
            pairs = [(self.convert(value), self.convert(test)) for value, test in formula.args]
            return functools.reduce(lambda rest, p: apply("where", p[1], p[0], rest), pairs[-2::-1], pairs[-1][0])
        if kind not in _BY_CLASS:
            raise NotOfSizes(kind)
        name, parts = _BY_CLASS[kind], tuple(map(self.convert, formula.args))
        if name in ("add", "mul"):  # sympy puts the number first
            parts = parts[::-1]
        if name == "pow" and type(parts[1]) is int and parts[1]:  # not every runtime's power keeps integers
            product = functools.reduce(lambda a, b: apply("mul", a, b), [parts[0]] * abs(parts[1]))
            return product if parts[1] > 0 else apply("truediv", 1, product)
        return functools.reduce(lambda a, b: apply(name, a, b), parts) if len(parts) > 2 else Apply(name, parts)

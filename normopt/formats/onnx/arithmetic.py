"""Python's arithmetic on sizes in ONNX's operators, and checks that fail when the file runs.

torch's exporter divides towards zero, and computes floats in 32 bits, where `int(720 * 0.7)` is 504 and not 503.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnxscript
import torch
from onnxscript import ir

from normopt.errors import ExportError
from normopt.formats.sizes.expressions import Condition, interpreter

_INT, _DOUBLE, _BOOL = ir.DataType.INT64, ir.DataType.DOUBLE, ir.DataType.BOOL
Typed = tuple[Any, ir.DataType]
_KEEPING = {"add": "Add", "sub": "Sub", "mul": "Mul", "min": "Min", "max": "Max", "abs": "Abs"}
_COMPARING = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
_LOGICAL = {"and": "And", "or": "Or", "not": "Not"}
_ROUNDING = {"floor": "Floor", "ceil": "Ceil", "round": "Round", "trunc": "Identity"}


class _Arithmetic:
    def __init__(self, make: Callable[..., Any]) -> None:
        self.make = make  # takes an operator's name, its inputs and its attributes

    def constant(self, number: Any) -> Typed:
        tensor = ir.tensor(np.array(number))
        return self.make("Constant", value=tensor), tensor.dtype

    def cast(self, x: Typed, dtype: ir.DataType) -> Any:
        return x[0] if x[1] == dtype else self.make("Cast", x[0], to=int(dtype))

    def step(self, name: str, *given: Typed) -> Typed:
        make = self.make
        if name == "ne":
            return self.step("not", self.step("eq", *given))
        if name in _LOGICAL:
            return make(_LOGICAL[name], *(self.cast(x, _BOOL) for x in given)), _BOOL
        real = name in ("truediv", "sqrt", "float") or any(dtype == _DOUBLE for _, dtype in given)
        dtype = _DOUBLE if real else _INT
        values = [self.cast(x, dtype) for x in given[name == "where" :]]
        if name == "where":
            return make("Where", given[0][0], *values), dtype
        if name in _COMPARING:
            return make(_COMPARING[name], *values), _BOOL
        if name in _ROUNDING:
            return self.cast((make(_ROUNDING[name] if real else "Identity", *values), dtype), _INT), _INT
        if name == "floordiv" and real:
            return make("Floor", make("Div", *values)), dtype
        if name == "floordiv":  # Mod takes the divisor's sign, as in Python, so this division is exact
            return make("Div", make("Sub", values[0], make("Mod", *values)), values[1]), dtype
        if name == "mod" and real:
            return self.step("sub", given[0], self.step("mul", self.step("floordiv", *given), given[1]))
        others = {"truediv": "Div", "mod": "Mod", "pow": "Pow", "sqrt": "Sqrt", "float": "Identity"}
        return make((_KEEPING | others)[name], *values), dtype


def translations() -> dict[Any, Callable[..., Any]]:
    """For the exporter's table. It takes a float for 32 bits, so the exact twin of each is kept aside."""
    arithmetic = _Arithmetic(lambda name, *inputs, **options: getattr(onnxscript.opset18, name)(*inputs, **options))
    exact: dict[Any, Typed] = {}

    def typed(x: Any) -> Typed:
        if not isinstance(x, ir.Value):
            return arithmetic.constant(x)
        if x in exact:
            return exact[x]
        dtype = x.dtype or _INT
        return (arithmetic.cast((x, dtype), _DOUBLE), _DOUBLE) if dtype.is_floating_point() else (x, dtype)

    def lowered(name: str, *arguments: Any) -> Any:
        result = arithmetic.step(name, *map(typed, arguments))
        if result[1] != _DOUBLE:
            return result[0]
        exact[narrow := arithmetic.cast(result, ir.DataType.FLOAT)] = result
        return narrow

    def unary(name: str) -> Callable[..., Any]:
        return lambda a: lowered(name, a)

    def binary(name: str) -> Callable[..., Any]:
        return lambda a, b: lowered(name, a, b)

    def rounded(a: Any, digits: int | None = None) -> Any:
        if digits is not None:
            raise ExportError("ONNX cannot round a size to decimal places as Python does; round it to an integer")
        return lowered("round", a)

    names = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "ne", *_COMPARING)
    return {
        **{getattr(operator, name): binary(name) for name in names},
        **{getattr(math, name): unary(name) for name in ("floor", "ceil", "trunc")},
        operator.neg: lambda a: lowered("mul", a, -1),
        round: rounded,
        torch.sym_int: unary("trunc"),
        torch.sym_float: unary("float"),
        torch._sym_sqrt: unary("sqrt"),  # type: ignore[attr-defined]
        torch.sym_min: binary("min"),
        torch.sym_max: binary("max"),
        torch.sym_ite: lambda a, b, c: lowered("where", a, b, c),
    }


def add_checks(model: ir.Model, axes: Sequence[dict[int, str]], conditions: Sequence[Condition]) -> None:
    """ONNX has no assertion. A Reshape fails in its place, and the runtime's error quotes that node's name."""
    graph, tape = model.graph, ir.tape.Tape()
    arithmetic = _Arithmetic(lambda name, *inputs, **options: tape.op(name, inputs, options))
    make = arithmetic.make
    places = [(name, x, axis) for x, own in zip(graph.inputs, axes, strict=True) for axis, name in own.items()]
    if not conditions and len({name for name, _, _ in places}) == len(places):
        return
    sizes: dict[str, Typed] = {}
    tests = []
    for name, x, axis in places:
        size = make("Gather", make("Shape", x), arithmetic.constant(axis)[0]), _INT
        if sizes.setdefault(name, size) is not size:  # a runtime does not compare axes of one name
            tests.append((arithmetic.step("eq", size, sizes[name]), f"This file takes one {name} for all its inputs"))
    lower = interpreter(lambda x: sizes[x] if isinstance(x, str) else arithmetic.constant(x), arithmetic.step)
    tests += [(lower(condition.test), condition.message()) for condition in conditions]
    zero, two = arithmetic.constant([0])[0], arithmetic.constant([2])[0]
    for test, message in tests:
        zero = make("Reshape", zero, make("Sub", two, arithmetic.cast(test, _INT)))
        zero.producer().name = message
    for position, y in enumerate(graph.outputs):
        checked = make("Reshape", y, make("Add", make("Shape", y), zero), allowzero=1)
        checked.type, checked.shape = y.type, y.shape
        graph.outputs[position] = checked
    graph.extend(tape.nodes)
    ir.passes.common.RemoveUnusedNodesPass()(model)

"""Arithmetic, activations and copies, as formulas that one kernel evaluates."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from normopt.compiler.recording import arguments_of, map_arguments
from normopt.compiler.sizes import Int
from normopt.compiler.steps.base import LOWERINGS, Builder, Call, Operand, Step, as_view, lowers, require
from normopt.compiler.views import Loop, View, nest

# A View of the result's shape, a number, or a tuple of an operation or activation and its arguments' formulas.
Formula = Any
# The kernel converts these to float32 and back. It declines an integer that would not survive that.
INTEGERS = torch.bool, torch.uint8, torch.int32, torch.int64
_MOST_WHOLE = 1 << 24


@dataclass(frozen=True, eq=False)
class Pointwise(Step):
    formula: Formula
    y: View

    @functools.cached_property
    def reads(self) -> list[View]:
        return list(dict.fromkeys(arguments_of(View, self.formula)))

    @functools.cached_property
    def loops(self) -> list[Loop] | None:
        return nest([self.y, *self.reads])

    @property
    def is_copy(self) -> bool:
        return isinstance(self.formula, View)

    def with_casts(self) -> Self:
        """Each integer is read and written through an operation, so no rewrite takes its view for one of floats."""

        def read(x: View) -> Formula:
            may_round = x.dtype.itemsize == 1 or self.y.dtype not in INTEGERS  # as torch does, for a float result
            return x if x.dtype not in INTEGERS else ("copy" if may_round else "whole", x)

        if not any(view.dtype in INTEGERS for view in (self.y, *self.reads)):
            return self
        if self.is_copy and self.formula.dtype is self.y.dtype is torch.int64:  # which a rewrite may remove
            return self
        formula = map_arguments(read, View, self.formula)
        if self.y.dtype is torch.bool:
            formula = truth(formula)
        elif self.y.dtype in INTEGERS:
            formula = "whole", formula
            if self.y.dtype is torch.uint8:  # which wraps round
                formula = "mul_add", ("floor", ("mul", formula, 1 / 256)), -256.0, formula
        return type(self)(formula, self.y)

    def overwritable(self) -> list[View]:
        return self.reads

    def checked(self) -> Self | None:
        return None if self.loops is None else self

    def mapped(self, function: Callable[[View], View | None]) -> Self | None:
        views = {view: function(view) for view in (self.y, *self.reads)}
        if None in views.values():
            return None
        return type(self)(*map_arguments(views.get, View, (self.formula, self.y))).checked()

    @functools.cached_property
    def tiled_loops(self) -> list[Loop]:
        """At least two. An input that runs across the result's rows is transposed a block of the last two at a time."""
        assert self.loops is not None
        loops = [(1, (0,) * (1 + len(self.reads)))] * (2 - len(self.loops)) + self.loops
        if across := [n for n, (_, strides) in enumerate(loops[:-1]) if 1 in strides]:
            loops.insert(-1, loops.pop(across[-1]))
        return loops

    def program(self, views: Sequence[View | None]) -> tuple[list[float], list[tuple[Any, ...]]]:
        """The formula's numbers, and its operations in order, each with the places of its arguments.

        These views have the first places; then come the numbers, and the result of each operation.
        """
        numbers = list(dict.fromkeys(arguments_of(float, [self.formula])))
        places: dict[Formula, int] = {leaf: n for n, leaf in enumerate((*views, *numbers))}
        operations: list[tuple[Any, ...]] = []

        def emit(formula: Formula, is_last: bool = False) -> int:
            if type(formula) is tuple and formula[0] == "copy" and not is_last:
                return emit(formula[1])
            if formula not in places:
                operations.append((formula[0], *[emit(argument) for argument in formula[1:]]))
                places[formula] = len(places)
            return places[formula]

        copy = "whole" if self.y.dtype is torch.int64 else "copy"
        emit(self.formula if type(self.formula) is tuple else (copy, self.formula), True)
        return numbers, operations

    def call(self, dtype: torch.dtype = torch.float32) -> Call:
        loops, (numbers, operations) = self.tiled_loops, self.program(self.reads)
        if len(loops) > 2 and self.loops and (loops[-1][0] in range(8) or loops[-2][0] in range(4)):
            loops = self.loops  # there is too little to transpose, and the kernel has a way for short rows
        shape = [size for size, _ in loops]
        y, *inputs = (
            Operand(x, shape, [strides[n] for _, strides in loops]) for n, x in enumerate((self.y, *self.reads))
        )
        constants = (View.constant(torch.tensor(x, dtype=dtype, device="cpu")) for x in numbers)
        inputs += [Operand(x, shape, [0] * len(shape)) for x in constants]
        return {"kernel": "pointwise", "y": y, "inputs": inputs, "code": operations}

    def __str__(self) -> str:
        names = " ".join(arguments_of(str, self.formula)) or "copy"
        return f"Pointwise {names} -> {'x'.join(map(str, self.y.shape))}"


def assign(builder: Builder, formula: Formula, y: View) -> None:
    """The formula's views are broadcast."""
    builder.add(Pointwise(map_arguments(lambda x: x.expanded(y.shape), View, formula), y))


def computed(
    builder: Builder, formula: Formula, shape: Sequence[Int], dtype: Any = torch.float32, order: Sequence[int] = ()
) -> View:
    assign(builder, formula, y := View.new(shape, dtype, order))
    return y


def truth(x: Formula) -> Formula:
    """1 where it is not 0."""
    return x if type(x) is tuple and x[0] in ("less", "less_equal", "equal") else ("where", x, 1.0, 0.0)


def _times(x: Formula, factor: float) -> Formula:
    return x if factor == 1 else ("mul", x, factor)


def _plus(a: Formula, b: Formula, alpha: float) -> Formula:
    """Rounded once, as torch does it."""
    return ("add", a, b) if alpha == 1 else ("sub", a, b) if alpha == -1 else ("mul_add", b, alpha, a)


def number(x: float) -> float:
    """Formulas that compare equal are taken for one, and -0.0 equals 0.0."""
    require(x or math.copysign(1, x) > 0)
    return float(x)


def _clamp(x: View, min: float | None = None, max: float | None = None) -> Formula:
    require(all(bound is None or (isinstance(bound, float) and bound == bound) for bound in (min, max)))
    if min == 0 and max in (None, 6):
        return "relu" if max is None else "relu6", x
    raised = x if min is None else ("at_least", x, min)
    return raised if max is None else ("at_most", raised, max)


def _divide(a: Formula, b: Formula, rounding_mode: str | None = None) -> Formula:
    require(rounding_mode is None)
    return "div", a, b


def _power(x: View, exponent: float) -> Formula:
    powers = {2: ("mul", x, x), 3: ("mul", ("mul", x, x), x), 0.5: ("sqrt", x), -1: ("div", 1.0, x)}
    require(exponent in powers)
    return powers[exponent]


_UNARY = "relu", "silu", "hardswish", "sigmoid", "tanh", "exp", "abs", "sqrt"
# Each takes its ATen operator's arguments, with views for tensors and floats for numbers.
FORMULAS: dict[str, Callable[..., Formula]] = {
    **{name: lambda x, name=name: (name, x) for name in _UNARY},
    "gelu": lambda x, approximate="none": ("gelu" if approximate == "none" else "gelu_tanh", x),
    "hardtanh": lambda x, low=-1.0, high=1.0: _clamp(x, low, high),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "hardsigmoid": lambda x: ("div", ("relu6", ("add", x, 3.0)), 6.0),
    "leaky_relu": lambda x, slope=0.01: ("mul_add", ("at_most", x, 0.0), slope, ("relu", x)),
    "_prelu_kernel": lambda x, slope: ("mul_add", ("at_most", x, 0.0), slope, ("relu", x)),
    "add": lambda a, b, alpha=1: _plus(a, b, alpha),
    "sub": lambda a, b, alpha=1: _plus(a, b, -alpha),
    "rsub": lambda a, b, alpha=1: _plus(b, a, -alpha),
    "mul": lambda a, b: ("mul", a, b),
    "div": _divide,
    "addcmul": lambda x, a, b, value=1: ("mul_add", _times(a, value), b, x),
    "neg": lambda x: ("mul", x, -1.0),
    "reciprocal": lambda x: ("div", 1.0, x),
    "rsqrt": lambda x: ("div", 1.0, ("sqrt", x)),
    "pow": _power,
    "clone": lambda x, memory_format=None: x,
    "_to_copy": lambda x, **_: x,
    "copy": lambda _, x, non_blocking=False: x,
    "fill": lambda _, value: value,
    "zero": lambda _: 0.0,
}  # fmt: skip


def _require_exact(name: str, y: View, given: list[Any], formula: Formula) -> None:
    """Of an operator whose result is not a float, and which torch may not compute in float32 either."""
    dtypes = {x.dtype for x in given if isinstance(x, View | Tensor)}
    require(dtypes <= {torch.float32, *INTEGERS} and (y.dtype is torch.bool or not name.startswith("bitwise")))
    require(not {"mul_add", "pow"} & {*arguments_of(str, formula)})
    if torch.float32 in dtypes and y.dtype is torch.bool:
        return
    # Beside bytes, torch would wrap a number round first.
    low, high = (0, 255) if torch.uint8 in dtypes else (1 - _MOST_WHOLE, _MOST_WHOLE - 1)
    for x in given:
        if isinstance(x, Tensor | int):
            require(all(low <= float(end) <= high for end in (x.aminmax() if isinstance(x, Tensor) else [x])))
        elif isinstance(x, View) and torch.uint8 in dtypes:
            require(x.shape or x.dtype.itemsize == 1)


def _lower(
    name: str, function: Callable[..., Formula], builder: Builder, outputs: list[View], *args: Any, **keywords: Any
) -> None:
    if not outputs[0].elements and isinstance(args[0], View) and args[0] == outputs[0]:  # as in `mask[0:0] = 1`
        return
    y = builder.view(outputs[0])
    builder.require_unused(*outputs[1:])

    def operand(x: Any) -> Any:
        x = builder.operand(x) if isinstance(x, Tensor) else x
        if isinstance(x, View | Tensor):
            return builder.view(x).expanded(y.shape)
        return number(x) if isinstance(x, int | float) else x

    step = Pointwise(function(*map(operand, args), **{key: operand(x) for key, x in keywords.items()}), y)
    require(all(view == y or view.buffer is not y.buffer for view in step.reads))
    if y.dtype in INTEGERS:
        _require_exact(name, y, [*args, *keywords.values()], step.formula)
    builder.add(step)


def lowerings(formulas: dict[str, Callable[..., Formula]]) -> dict[Any, Callable[..., None]]:
    return {name: functools.partial(_lower, name, function) for name, function in formulas.items()}


LOWERINGS |= lowerings(FORMULAS)


def _fill(value: float | None, builder: Builder, outputs: list[View], *args: Any, **_: Any) -> None:
    y, value = builder.view(outputs[0]), number(args[-1] if value is None else value)
    require(y.dtype not in INTEGERS or abs(value) < _MOST_WHOLE)
    builder.add(Pointwise(value, y))


for _name, _value in {"zeros": 0.0, "ones": 1.0, "empty": 0.0, "full": None}.items():
    lowers(_name, f"new_{_name}", f"{_name}_like")(functools.partial(_fill, _value))


@lowers("native_batch_norm")
def _batch_norm(builder: Builder, outputs: list[View], x: View, *arguments: Any) -> None:
    weight, bias, mean, variance, training, _, eps = arguments
    require(not training and not arguments_of(View, arguments))
    builder.require_unused(*outputs[1:])
    scale = (variance.double() + eps).rsqrt() * (1 if weight is None else weight)
    y, sizes = as_view(outputs[0]), [-1, *[1] * (len(x.shape) - 2)]
    # The mean is taken away first where it is large, or its digits would swamp the input's.
    far = bool((mean * mean > 100 * (variance + eps)).any())
    shift = (0 if bias is None else bias) - mean * scale * (not far)
    mean, scale, shift = (View.constant(v.float().view(sizes)).expanded(y.shape) for v in (mean, scale, shift))
    builder.add(Pointwise(("mul_add", ("sub", as_view(x), mean) if far else as_view(x), scale, shift), y))

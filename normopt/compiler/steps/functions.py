"""The formulas that only the CPU's kernel evaluates: more functions, comparisons, and arithmetic on masks."""

import math
from collections.abc import Callable
from typing import Any

from normopt.compiler.steps.base import LOWERINGS, require
from normopt.compiler.steps.pointwise import FORMULAS, Formula, lowerings, truth


def maximum(a: Formula, b: Formula) -> Formula:
    """A NaN on either side is the result. `at_least` hands on only its first argument's."""
    return "where", ("equal", b, b), ("at_least", a, b), b


def minimum(a: Formula, b: Formula) -> Formula:
    return "where", ("equal", b, b), ("at_most", a, b), b


def _negated(x: Formula) -> Formula:
    return "equal", x, 0.0


def _clamp(x: Formula, min: Formula = None, max: Formula = None) -> Formula:
    if all(bound is None or isinstance(bound, float) for bound in (min, max)):
        return FORMULAS["clamp"](x, min, max)
    raised = x if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


def _divide(a: Formula, b: Formula, rounding_mode: str | None = None) -> Formula:
    return {None: ("div", a, b), "trunc": ("trunc", ("div", a, b)), "floor": ("floor_divide", a, b)}[rounding_mode]


def power(x: Formula, exponent: Formula) -> Formula:
    """With the short cuts that torch takes."""
    if exponent in (2, 3, 0.5, -1):
        return FORMULAS["pow"](x, exponent)
    return {1: x, -0.5: ("div", 1.0, ("sqrt", x)), -2: ("div", 1.0, ("mul", x, x))}.get(exponent, ("pow", x, exponent))


def _softplus(x: Formula, beta: float = 1.0, threshold: float = 20.0) -> Formula:
    scaled = x if beta == 1 else ("mul", x, beta)
    soft = "log1p", ("exp", scaled)
    return "where", ("less", threshold, scaled), x, soft if beta == 1 else ("div", soft, beta)


def _mish(x: Formula) -> Formula:
    """tanh(log(1 + e)) is n / (n + 2), where n is e * (e + 2). From 20 on that is 1."""
    e = "exp", ("at_most", x, 20.0)
    n = "mul", e, ("add", e, 2.0)
    return "mul", x, ("div", n, ("add", n, 2.0))


def _elu(x: Formula, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Formula:
    below = "mul", ("expm1", x if input_scale == 1 else ("mul", x, input_scale)), alpha * scale
    return "where", ("less_equal", x, 0.0), below, x if scale == 1 else ("mul", x, scale)


def _lerp(start: Formula, end: Formula, weight: Formula) -> Formula:
    """From the nearer end, so that both are met exactly."""
    gap = "sub", end, start
    near_start = "less", ("abs", weight), 0.5
    return "where", near_start, ("mul_add", weight, gap, start), ("mul_add", ("sub", weight, 1.0), gap, end)


def _nan_to_num(x: Formula, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Formula:
    most = float.fromhex("0x1.fffffep127")
    y = "where", ("equal", x, -math.inf), -most if neginf is None else neginf, x
    y = "where", ("equal", x, math.inf), most if posinf is None else posinf, y
    return "where", ("equal", x, x), y, nan or 0.0


def _other_leg(x: Formula) -> Formula:
    return "sqrt", ("mul", ("sub", 1.0, x), ("add", 1.0, x))


def _logit(x: Formula, eps: float | None = None) -> Formula:
    if eps is not None and eps >= 0:
        x = "where", ("less", x, eps), eps, ("at_most", x, ("sub", 1.0, eps))
    return "log", ("div", x, ("sub", 1.0, x))


def _round(x: Formula, decimals: float = 0) -> Formula:
    require(not decimals)
    return "round", x


_LOGIC: dict[str, Callable[..., Formula]] = {
    "not": _negated,
    "and": lambda a, b: ("where", a, truth(b), 0.0),
    "or": lambda a, b: ("where", a, 1.0, truth(b)),
    "xor": lambda a, b: ("where", a, _negated(b), truth(b)),
}
_OWN = "log", "log1p", "expm1", "erf", "sin", "cos", "floor", "trunc", "atan2", "remainder", "floor_divide", "where"
# As `FORMULAS`, some of which they extend.
FUNCTIONS: dict[str, Callable[..., Formula]] = {
    **{name: lambda *x, name=name: (name, *x) for name in _OWN},
    **{f"{kind}_{name}": formula for name, formula in _LOGIC.items() for kind in ("logical", "bitwise")},
    "log2": lambda x: ("mul", ("log", x), 1 / math.log(2)),
    "log10": lambda x: ("mul", ("log", x), 1 / math.log(10)),
    "exp2": lambda x: ("pow", 2.0, x),
    "atan": lambda x: ("atan2", x, 1.0),
    "tan": lambda x: ("div", ("sin", x), ("cos", x)),
    "asin": lambda x: ("atan2", x, _other_leg(x)),
    "acos": lambda x: ("atan2", _other_leg(x), x),
    "frac": lambda x: ("sub", x, ("trunc", x)),
    "logit": _logit,
    "softshrink": lambda x, limit=0.5: ("sub", x, ("at_most", ("at_least", x, -limit or 0.0), limit)),
    "hardshrink": lambda x, limit=0.5: ("where", ("less_equal", ("abs", x), limit), 0.0, x),
    "ceil": lambda x: ("mul", ("floor", ("mul", x, -1.0)), -1.0),
    "round": _round,
    **dict.fromkeys(("sign", "sgn"), lambda x: ("sub", ("less", 0.0, x), ("less", x, 0.0))),
    "pow": power,
    "div": _divide,
    "addcdiv": lambda x, a, b, value=1.0: ("add", x, ("div", ("mul", a, value), b)),
    "lerp": _lerp,
    "maximum": maximum,
    "minimum": minimum,
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "softplus": _softplus,
    "mish": _mish,
    "elu": _elu,
    "celu": lambda x, alpha=1.0: _elu(x, alpha, 1.0, 1 / alpha),
    "log_sigmoid_forward": lambda x: ("sub", ("at_most", x, 0.0), ("log1p", ("exp", ("mul", ("abs", x), -1.0)))),
    "threshold": lambda x, threshold, value: ("where", ("less_equal", x, threshold), value, x),
    "masked_fill": lambda x, mask, value: ("where", mask, value, x),
    "nan_to_num": _nan_to_num,
    "eq": lambda a, b: ("equal", a, b),
    "ne": lambda a, b: _negated(("equal", a, b)),
    "lt": lambda a, b: ("less", a, b),
    "le": lambda a, b: ("less_equal", a, b),
    "gt": lambda a, b: ("less", b, a),
    "ge": lambda a, b: ("less_equal", b, a),
    "isnan": lambda x: _negated(("equal", x, x)),
    "isinf": lambda x: ("equal", ("abs", x), math.inf),
}
LOWERINGS |= lowerings(FUNCTIONS)

"""Operators on each element."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from normopt.formats.jax.operators.base import Array, Call, Entries, Entry, cast, magnitude, plain, wide, widened
from normopt.formats.jax.operators.sizes import broadcastable


def _binary(function: Entry) -> Entry:
    def entry(call: Call, x: Array, y: Array, *args: Any, **keywords: Any) -> Array:
        return function(*broadcastable(cast(x, wide(call.dtype)), cast(y, wide(call.dtype))), *args, **keywords)

    return entry


def _comparison(function: Entry) -> Entry:
    """jax would wrap a number around to fit a narrow integer type."""

    def entry(call: Call, x: Array, y: Array) -> Array:
        x, y = broadcastable(x, y)
        return function(x, cast(y, jnp.int32) if type(y) is int and jnp.issubdtype(x.dtype, jnp.integer) else y)

    return entry


def _scaled(y: Array, alpha: Any) -> Array:
    return y if alpha == 1 else y * alpha


def _divide(x: Array, y: Array, rounding_mode: str | None = None) -> Array:
    if rounding_mode == "floor":
        return jnp.floor_divide(x, y)
    if rounding_mode == "trunc":
        return lax.div(*jnp.broadcast_arrays(x, y)) if jnp.issubdtype(x.dtype, jnp.integer) else jnp.trunc(x / y)
    return x / y


def _power(call: Call, x: Array, exponent: Array) -> Array:
    x = cast(x, wide(call.dtype))
    if isinstance(exponent, int | float) and exponent in (0.5, -0.5):
        return jnp.sqrt(x) if exponent > 0 else lax.rsqrt(x)
    if isinstance(exponent, int | float) and float(exponent).is_integer():
        return lax.integer_pow(x, int(exponent))
    return jnp.power(x, cast(exponent, x.dtype))


def clamp(x: Array, slope: float, min: Array = None, max: Array = None) -> Array:
    """`slope` is the derivative at a bound: 0, 0.5 or 1."""
    for bound, beyond, extreme in ((min, jnp.less, jnp.maximum), (max, jnp.greater, jnp.minimum)):
        if (bound := cast(bound, x.dtype)) is not None:
            takes_bound = beyond(x, bound) | jnp.isnan(bound) | (slope == 0 and x == bound)
            x = extreme(x, bound) if slope == 0.5 else jnp.where(takes_bound, bound, x)
    return x


def _ignoring_nan(bound: str) -> Entry:
    def extreme(x: Array, y: Array, slope: float) -> Array:
        return jnp.where(jnp.isnan(y), x, jnp.where(jnp.isnan(x), y, clamp(x, slope, **{bound: y})))

    return lambda call, x, slope, y: _binary(extreme)(call, x, y, slope)


def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    """An overflow on the side of `where` that is not taken would still make the gradient NaN."""
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(jnp.where(x > 0, 0, x) * input_scale))


def _softplus(x: Array, beta: float = 1, threshold: float = 20) -> Array:
    return jnp.where(x * beta > threshold, x, jax.nn.softplus(x * beta) / beta)


def _where(call: Call, condition: Array, x: Array, y: Array) -> Array:
    return jnp.where(*broadcastable(condition, cast(x, call.dtype), cast(y, call.dtype)))


def _convert(call: Call, x: Array) -> Array:
    return x != 0 if call.dtype == jnp.bool_ else x


_AS_IN_NUMPY = (
    "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "exp", "exp2", "expm1", "floor", "log",
    "log10", "log1p", "log2", "reciprocal", "round", "sign", "sin", "sinh", "sqrt", "tan", "tanh", "trunc",
)  # fmt: skip
_COMPARISONS = {
    "eq": jnp.equal, "ne": jnp.not_equal, "lt": jnp.less, "le": jnp.less_equal, "gt": jnp.greater,
    "ge": jnp.greater_equal,
}  # fmt: skip

ENTRIES: Entries = {
    **{name: widened(getattr(jnp, name)) for name in _AS_IN_NUMPY},
    **{f"{name}.Tensor {name}.Scalar": _comparison(function) for name, function in _COMPARISONS.items()},
    **{f"bitwise_{n}.Tensor bitwise_{n}.Scalar": _binary(getattr(jnp, f"bitwise_{n}")) for n in ("and", "or", "xor")},
    **{f"logical_{name}": plain(getattr(jnp, f"logical_{name}")) for name in ("and", "or", "xor", "not")},
    **{name: plain(getattr(jnp, name)) for name in ("angle", "bitwise_not", "isinf", "isnan", "signbit")},
    "abs": plain(magnitude),
    "neg": widened(jnp.negative),
    "rsqrt": widened(lax.rsqrt),
    "erf": widened(lax.erf),
    "erfc": widened(lax.erfc),
    "erfinv": widened(lax.erf_inv),
    "add.Tensor add.Scalar": _binary(lambda x, y, alpha=1: x + _scaled(y, alpha)),
    "sub.Tensor sub.Scalar": _binary(lambda x, y, alpha=1: x - _scaled(y, alpha)),
    "mul.Tensor mul.Scalar": _binary(jnp.multiply),
    "div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode": _binary(_divide),
    "fmod.Tensor fmod.Scalar": _binary(jnp.fmod),
    "remainder.Tensor remainder.Scalar": _binary(jnp.remainder),
    "pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar": _power,
    "atan2": _binary(jnp.arctan2),
    "hypot": _binary(jnp.hypot),
    "maximum": _binary(jnp.maximum),
    "minimum": _binary(jnp.minimum),
    "fmax": _ignoring_nan("min"),
    "fmin": _ignoring_nan("max"),
    "copysign.Tensor copysign.Scalar": _binary(lambda x, y: jnp.where(jnp.signbit(y), -1, 1) * magnitude(x)),
    "__lshift__.Scalar __lshift__.Tensor": _binary(jnp.left_shift),
    "__rshift__.Scalar __rshift__.Tensor": _binary(jnp.right_shift),
    "round.decimals": widened(jnp.round),
    "clamp clamp.Tensor": widened(clamp),
    "where.self": _where,
    "_to_copy": _convert,
    "relu": widened(jax.nn.relu),
    "sigmoid": widened(lax.logistic),
    "silu": widened(jax.nn.silu),
    "mish": widened(jax.nn.mish),
    "hardswish": widened(jax.nn.hard_swish),
    "hardsigmoid": widened(jax.nn.hard_sigmoid),
    "hardtanh": widened(lambda x, low=-1, high=1: clamp(x, 0, low, high)),
    "leaky_relu": widened(lambda x, slope=0.01: jnp.where(x > 0, x, x * slope)),
    "elu": widened(_elu),
    "celu": widened(lambda x, alpha=1: _elu(x, alpha, 1, 1 / alpha)),
    "softplus": widened(_softplus),
    "gelu": widened(lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh")),
    "complex": plain(lambda real, imaginary: lax.complex(*jnp.broadcast_arrays(real, imaginary))),
    "polar": plain(lambda radius, angle: radius * jnp.exp(1j * angle)),
    "_conj": plain(jnp.conj),
    "view_as_complex": plain(lambda x: lax.complex(x[..., 0], x[..., 1])),
    "view_as_real": plain(lambda x: jnp.stack([x.real, x.imag], -1)),
}

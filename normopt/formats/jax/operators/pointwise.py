"""Operators on each element."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from normopt.formats.jax.operators.base import Array, Call, Entries, Entry, cast, plain, wide, widened


def _binary(function: Entry) -> Entry:
    def entry(call: Call, x: Array, y: Array, *args: Any, **keywords: Any) -> Array:
        return function(cast(x, wide(call.dtype)), cast(y, wide(call.dtype)), *args, **keywords)

    return entry


def _comparison(function: Entry) -> Entry:
    """jax would wrap a number around to fit a narrow integer type."""

    def entry(call: Call, x: Array, y: Array) -> Array:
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


def _clamp(x: Array, min: Array = None, max: Array = None) -> Array:
    return jnp.clip(x, cast(min, x.dtype), cast(max, x.dtype))


def _elu(x: Array, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Array:
    return scale * jnp.where(x > 0, x, alpha * jnp.expm1(x * input_scale))


def _where(call: Call, condition: Array, x: Array, y: Array) -> Array:
    return jnp.where(condition, cast(x, call.dtype), cast(y, call.dtype))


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
    **{name: plain(getattr(jnp, name)) for name in ("abs", "angle", "bitwise_not", "isinf", "isnan", "signbit")},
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
    "fmax": _binary(jnp.fmax),
    "fmin": _binary(jnp.fmin),
    "copysign.Tensor copysign.Scalar": _binary(jnp.copysign),
    "__lshift__.Scalar __lshift__.Tensor": _binary(jnp.left_shift),
    "__rshift__.Scalar __rshift__.Tensor": _binary(jnp.right_shift),
    "round.decimals": widened(jnp.round),
    "clamp clamp.Tensor": widened(_clamp),
    "where.self": _where,
    "_to_copy": _convert,
    "relu": widened(lambda x: jnp.maximum(x, 0)),
    "sigmoid": widened(lax.logistic),
    "silu": widened(jax.nn.silu),
    "mish": widened(jax.nn.mish),
    "hardswish": widened(jax.nn.hard_swish),
    "hardsigmoid": widened(jax.nn.hard_sigmoid),
    "hardtanh": widened(lambda x, low=-1, high=1: _clamp(x, low, high)),
    "leaky_relu": widened(lambda x, slope=0.01: jnp.where(x > 0, x, x * slope)),
    "elu": widened(_elu),
    "gelu": widened(lambda x, approximate="none": jax.nn.gelu(x, approximate == "tanh")),
    "complex": plain(lambda real, imaginary: lax.complex(*jnp.broadcast_arrays(real, imaginary))),
    "polar": plain(lambda radius, angle: radius * jnp.exp(1j * angle)),
    "_conj": plain(jnp.conj),
    "view_as_complex": plain(lambda x: lax.complex(x[..., 0], x[..., 1])),
    "view_as_real": plain(lambda x: jnp.stack([x.real, x.imag], -1)),
}

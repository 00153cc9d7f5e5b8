"""What the entries share."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

Array = Any  # a traced array; or a number or an open size, where torch takes a scalar
Entry = Callable[..., Any]
Entries = dict[str, Entry]  # by the names of the overloads that each serves, with spaces between them


@dataclass(frozen=True)
class Call:
    dtype: Any  # of the first result, by torch's rules of promotion
    precision: str | None
    # What torch requires of values, such as that an index is in range. A graph's calls share it, for `spoilt`.
    requirements: list[Array] = field(default_factory=list, kw_only=True)

    def require(self, holds: Array) -> None:
        self.requirements.append(jnp.all(holds))


def spoilt(outputs: list[Any], requirements: Sequence[Array]) -> list[Any]:
    """A program cannot raise. Where torch would, each output is NaN throughout, an extreme integer, or False."""
    if not requirements:
        return outputs
    fine = functools.reduce(jnp.logical_and, requirements)

    def spoil(y: Array) -> Array:
        if jnp.issubdtype(y.dtype, jnp.inexact):
            return y * jnp.where(fine, 1, jnp.nan).astype(y.dtype)  # a product, so that gradients are NaN too
        if y.dtype == jnp.bool_:
            return y & fine
        limits = jnp.iinfo(y.dtype)
        return jnp.where(fine, y, limits.min or limits.max)

    return [spoil(y) if isinstance(y, jax.Array) else y for y in outputs]


def dtype_of(name: str) -> Any:
    return jax.dtypes.canonicalize_dtype(jnp.dtype(name))


def wide(dtype: Any) -> Any:
    """The type to compute in. As in torch, 16-bit floats are only stored."""
    return jnp.promote_types(dtype, jnp.float32) if jnp.issubdtype(dtype, jnp.floating) else dtype


def cast(x: Array, dtype: Any) -> Array:
    if type(x) is int and jnp.issubdtype(dtype, jnp.integer) and abs(x) >= 2**62:  # it stands for "no bound"
        x = jnp.iinfo(dtype).max if x > 0 else jnp.iinfo(dtype).min
    return None if x is None else jnp.asarray(x).astype(dtype)


def plain(function: Entry) -> Entry:
    """For an operator that only moves values."""
    return lambda call, *args, **keywords: function(*args, **keywords)


def widened(function: Entry) -> Entry:
    """For an operator that computes on its first argument, in the type of its result."""
    return lambda call, x, *args, **keywords: function(cast(x, wide(call.dtype)), *args, **keywords)


def with_slope(function: Entry, like: Entry) -> Entry:
    """`function`, with the derivatives of `like`. Neither may close over an array."""
    sloped = jax.custom_jvp(function)
    sloped.defjvp(lambda values, tangents: (function(*values), jax.jvp(like, values, tangents)[1]))
    return sloped


def chosen(x: Array, place: Array, axis: int) -> Array:
    """One element along an axis, which stays with a size of 1. A TPU selects and sums faster than it gathers."""
    return jnp.where(lax.broadcasted_iota(place.dtype, x.shape, axis % x.ndim) == place, x, 0).sum(
        axis, x.dtype, keepdims=True
    )


def magnitude(x: Array) -> Array:
    """With torch's slope of 0 at zero."""
    return jnp.where(x == 0, 0, jnp.abs(x)) if jnp.issubdtype(x.dtype, jnp.floating) else jnp.abs(x)


def root(x: Array, order: float = 2) -> Array:
    """With a slope of 0 at zero, as torch's norms and deviations have."""
    safe = jnp.where(x == 0, 1, x)
    return jnp.where(x == 0, 0 if order > 0 else jnp.inf, jnp.sqrt(safe) if order == 2 else safe ** (1 / order))


def per_axis(values: int | Sequence[int], rank: int) -> list[int]:
    listed = [values] if isinstance(values, int) else list(values)
    return listed * rank if len(listed) == 1 else listed


def along(x: Array, axis: int, rank: int) -> Array:
    """A vector, shaped to broadcast along one axis."""
    return x.reshape([-1 if other == axis % rank else 1 for other in range(rank)])

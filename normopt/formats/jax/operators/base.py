"""What the entries share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

Array = Any  # a traced array; or a number or an open size, where torch takes a scalar
Entry = Callable[..., Any]
Entries = dict[str, Entry]  # by the names of the overloads that each serves, with spaces between them


@dataclass(frozen=True)
class Call:
    dtype: Any  # of the first result, by torch's rules of promotion
    precision: str | None


def dtype_of(name: str) -> Any:
    return jax.dtypes.canonicalize_dtype(jnp.dtype(name))


def wide(dtype: Any) -> Any:
    """The type to compute in. As in torch, 16-bit floats are only stored."""
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) else dtype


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


def per_axis(values: int | Sequence[int], rank: int) -> list[int]:
    listed = [values] if isinstance(values, int) else list(values)
    return listed * rank if len(listed) == 1 else listed


def along(x: Array, axis: int, rank: int) -> Array:
    """A vector, shaped to broadcast along one axis."""
    return x.reshape([-1 if other == axis % rank else 1 for other in range(rank)])

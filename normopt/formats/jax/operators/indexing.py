"""Operators that read or write at chosen places."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from normopt.formats.jax.operators.base import Array, Call, Entries, along, cast, plain, with_slope


def _bounds(size: Any, start: Any, end: Any) -> tuple[Any, Any]:
    """As Python's slices have them, for a size that may be open."""

    def place(index: Any) -> Any:
        if isinstance(index, int) and index >= 2**62:
            return size
        return jax.core.min_dim(index, size) if index >= 0 else jax.core.max_dim(index + size, 0)

    first = place(start or 0)
    return first, jax.core.max_dim(first, size if end is None else place(end))


def _slice(x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    return lax.slice_in_dim(x, *_bounds(x.shape[dim], start, end), step, dim % x.ndim)


def _select(x: Array, dim: int, index: Any) -> Array:
    return lax.index_in_dim(x, index, dim % x.ndim, keepdims=False)


def _slice_scatter(x: Array, source: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    first, last = _bounds(x.shape[dim], start, end)
    if step == 1:
        return lax.dynamic_update_slice_in_dim(x, cast(source, x.dtype), first, dim % x.ndim)
    return x.at[(slice(None),) * (dim % x.ndim) + (slice(first, last, step),)].set(cast(source, x.dtype))


def _select_scatter(x: Array, source: Array, dim: int, index: Any) -> Array:
    return lax.dynamic_update_index_in_dim(x, cast(source, x.dtype), index, dim % x.ndim)


def _checked(call: Call, index: Array, size: Any, from_end: bool = False) -> Array:
    """Left to itself, jax would clip an index that is out of range, or drop what is written there."""
    index = cast(index, jnp.int32)
    call.require((index >= (-size if from_end else 0)) & (index < size))
    return index


def _key(call: Call, x: Array, indices: Sequence[Array]) -> tuple[Any, ...]:
    if any(index is not None and index.dtype in (jnp.bool_, jnp.uint8) for index in indices):
        raise ValueError("a mask makes a size depend on values, which torch.where does not")
    pairs = zip(indices, x.shape, strict=False)
    return tuple(slice(None) if index is None else _checked(call, index, size, True) for index, size in pairs)


def _index_put(call: Call, x: Array, indices: Sequence[Array], values: Array, accumulate: bool = False) -> Array:
    *skipped, mask = indices
    values = cast(values, x.dtype)
    if mask is not None and mask.dtype == jnp.bool_ and values.size == 1 and all(index is None for index in skipped):
        mask = mask.reshape(mask.shape + (1,) * (x.ndim - len(skipped) - mask.ndim))
        return jnp.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)
    places = x.at[_key(call, x, indices)]
    return places.add(values) if accumulate else places.set(values)


def _index_select(call: Call, x: Array, dim: int, index: Array) -> Array:
    return jnp.take(x, _checked(call, index, x.shape[dim]).reshape(-1), dim, mode="clip")


def _index_write(method: str, call: Call, x: Array, dim: int, index: Array, source: Array, alpha: Any = 1) -> Array:
    """torch decomposes these to `index_put`, which would take the negative indices that they refuse."""
    key = (slice(None),) * (dim % x.ndim) + (_checked(call, index, x.shape[dim]).reshape(-1),)
    return getattr(x.at[key], method)(cast(source if alpha == 1 else source * alpha, x.dtype))


def _index_fill(call: Call, x: Array, dim: int, index: Array, value: Array) -> Array:
    return _index_put(call, x, [None] * (dim % x.ndim) + [index.reshape(-1)], value)


def _embedding(call: Call, table: Array, index: Array, padding: int = -1, by_frequency: bool = False, *_: Any) -> Array:
    def read(table: Array, index: Array) -> Array:
        return jnp.take(table, index, 0, mode="clip")

    def weighted(table: Array, index: Array) -> Array:
        counts = jnp.zeros(table.shape[0]).at[index].add(1)[index] if by_frequency else 1
        return read(table, index) * cast((index != padding) / counts, table.dtype)[..., None]

    function = with_slope(read, weighted) if padding >= 0 or by_frequency else read
    return function(table, _checked(call, index, table.shape[0]))


def _one_hot(call: Call, index: Array, num_classes: Any = -1) -> Array:
    if num_classes == -1:
        raise ValueError("its size depends on values; give num_classes")
    return _checked(call, index, num_classes)[..., None] == jnp.arange(num_classes)


def _cropped(x: Array, shape: Sequence[Any]) -> Array:
    return lax.slice(x, [0] * x.ndim, shape)


def _gather(call: Call, x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    shape = [x.shape[axis] if axis == dim % x.ndim else index.shape[axis] for axis in range(x.ndim)]
    return jnp.take_along_axis(_cropped(x, shape), _checked(call, index, x.shape[dim]), dim, mode="clip")


def _scatter(call: Call, x: Array, dim: int, index: Array, source: Array, method: str = "set") -> Array:
    key = [along(jnp.arange(size), axis, x.ndim) for axis, size in enumerate(index.shape)]
    key[dim] = _checked(call, index, x.shape[dim])
    source = cast(source, x.dtype)
    return getattr(x.at[tuple(key)], method)(_cropped(source, index.shape) if source.ndim else source)


def _scatter_reduce(
    call: Call, x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool = True
) -> Array:
    method = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}[reduce]
    if not include_self:
        is_float = jnp.issubdtype(x.dtype, jnp.floating)
        low, high = (-jnp.inf, jnp.inf) if is_float else (0, 1) if x.dtype == jnp.bool_ else (-(2**62), 2**62)
        x = _scatter(call, x, dim, index, {"add": 0, "multiply": 1, "max": low, "min": high}[method])
    total = _scatter(call, x, dim, index, source, method)
    if reduce != "mean":
        return total
    counts = jnp.maximum(_scatter(call, jnp.full(x.shape, int(include_self)), dim, index, 1, "add"), 1)
    return total // counts if jnp.issubdtype(x.dtype, jnp.integer) else total / counts


def _masked_scatter(call: Call, x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    places = jnp.cumsum(mask.reshape(-1)).reshape(x.shape) - 1
    call.require(places < source.size)
    return jnp.where(mask, jnp.take(source.reshape(-1), places, mode="clip"), x)


ENTRIES: Entries = {
    "slice.Tensor": plain(_slice),
    "select.int": plain(_select),
    "slice_scatter": plain(_slice_scatter),
    "select_scatter": plain(_select_scatter),
    "index.Tensor _unsafe_index.Tensor": lambda call, x, indices: x[_key(call, x, indices)],
    "index_put": _index_put,
    "index_select": _index_select,
    "index_add": functools.partial(_index_write, "add"),
    "index_copy": functools.partial(_index_write, "set"),
    "index_fill.int_Scalar index_fill.int_Tensor": _index_fill,
    "embedding": _embedding,
    "one_hot": _one_hot,
    "gather": _gather,
    "scatter.src scatter.value": _scatter,
    "scatter_add": functools.partial(_scatter, method="add"),
    "scatter_reduce.two": _scatter_reduce,
    "masked_scatter": _masked_scatter,
}

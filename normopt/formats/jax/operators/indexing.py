"""Operators that read or write at chosen places."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from normopt.formats.jax.operators.base import Array, Entries, along, cast, plain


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


def _key(indices: Sequence[Array]) -> tuple[Any, ...]:
    if any(index is not None and index.dtype == jnp.bool_ for index in indices):
        raise ValueError("a mask makes a size depend on values, which torch.where does not")
    return tuple(slice(None) if index is None else index for index in indices)


def _index_put(x: Array, indices: Sequence[Array], values: Array, accumulate: bool = False) -> Array:
    *skipped, mask = indices
    values = cast(values, x.dtype)
    if mask is not None and mask.dtype == jnp.bool_ and values.size == 1 and all(index is None for index in skipped):
        mask = mask.reshape(mask.shape + (1,) * (x.ndim - len(skipped) - mask.ndim))
        return jnp.where(mask, x + values.reshape(()) if accumulate else values.reshape(()), x)
    places = x.at[_key(indices)]
    return places.add(values) if accumulate else places.set(values)


def _cropped(x: Array, shape: Sequence[Any]) -> Array:
    return lax.slice(x, [0] * x.ndim, shape)


def _gather(x: Array, dim: int, index: Array, sparse_grad: bool = False) -> Array:
    shape = [x.shape[axis] if axis == dim % x.ndim else index.shape[axis] for axis in range(x.ndim)]
    return jnp.take_along_axis(_cropped(x, shape), index, dim)


def _scatter(x: Array, dim: int, index: Array, source: Array, method: str = "set") -> Array:
    key = [along(jnp.arange(size), axis, x.ndim) for axis, size in enumerate(index.shape)]
    key[dim] = index
    source = cast(source, x.dtype)
    return getattr(x.at[tuple(key)], method)(_cropped(source, index.shape) if source.ndim else source)


def _scatter_reduce(x: Array, dim: int, index: Array, source: Array, reduce: str, include_self: bool = True) -> Array:
    method = {"sum": "add", "mean": "add", "prod": "multiply", "amax": "max", "amin": "min"}[reduce]
    if not include_self:  # any one of the values that meet is as good a start for a maximum as minus infinity
        x = _scatter(x, dim, index, {"add": 0, "multiply": 1}.get(method, source))
    total = _scatter(x, dim, index, source, method)
    if reduce != "mean":
        return total
    counts = jnp.maximum(_scatter(jnp.full(x.shape, int(include_self)), dim, index, 1, "add"), 1)
    return total // counts if jnp.issubdtype(x.dtype, jnp.integer) else total / counts


def _masked_scatter(x: Array, mask: Array, source: Array) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    places = jnp.cumsum(mask.reshape(-1)).reshape(x.shape) - 1
    return jnp.where(mask, jnp.take(source.reshape(-1), places, mode="clip"), x)


ENTRIES: Entries = {
    "slice.Tensor": plain(_slice),
    "select.int": plain(_select),
    "slice_scatter": plain(_slice_scatter),
    "select_scatter": plain(_select_scatter),
    "index.Tensor _unsafe_index.Tensor": plain(lambda x, indices: x[_key(indices)]),
    "index_put": plain(_index_put),
    "index_select": plain(lambda x, dim, index: jnp.take(x, index.reshape(-1), dim)),
    "embedding": plain(lambda table, index, *training: jnp.take(table, index, 0)),
    "gather": plain(_gather),
    "scatter.src scatter.value": plain(_scatter),
    "scatter_add": plain(lambda x, dim, index, source: _scatter(x, dim, index, source, "add")),
    "scatter_reduce.two": plain(_scatter_reduce),
    "masked_scatter": plain(_masked_scatter),
}

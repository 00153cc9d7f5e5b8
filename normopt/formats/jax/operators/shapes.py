"""Operators that make a tensor, or rearrange one."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from normopt.formats.jax.operators.base import Array, Call, Entries, along, cast, plain
from normopt.formats.jax.operators.sizes import with_size


def _full(call: Call, size: Sequence[Any], value: Array) -> Array:
    return jnp.broadcast_to(cast(value, call.dtype), size)


def _arange(call: Call, start: Any, end: Any, step: Any = 1) -> Array:
    if any(map(jax.export.is_symbolic_dim, (start, end, step))):
        return jnp.arange(start, end, step)
    count = max(int(-((start - end) / step // 1)), 0)
    return start + lax.iota(jnp.int32, count) * step


def _expand(x: Array, size: Sequence[Any]) -> Array:
    old = [1] * (len(size) - x.ndim) + list(x.shape)
    return jnp.broadcast_to(x, [own if new == -1 else new for own, new in zip(old, size, strict=True)])


def _squeeze(x: Array, dims: int | Sequence[int]) -> Array:
    return jnp.squeeze(x, [d for d in ([dims] if isinstance(dims, int) else dims) if x.ndim and x.shape[d] == 1])


def _cat(call: Call, parts: Sequence[Array], dim: int = 0) -> Array:
    kept = [x for x in parts if x.shape != (0,)] or list(parts)  # torch lets an empty vector join anything
    for axis, size in enumerate(kept[0].shape):
        for n, x in enumerate(kept):
            if axis != dim % x.ndim and x.shape[axis] != size:
                call.require(jnp.asarray(x.shape[axis]) == jnp.asarray(size))
                kept[n] = with_size(x, axis, size)
    return jnp.concatenate([cast(x, call.dtype) for x in kept], dim)


def _widths(x: Array, pad: Sequence[Any]) -> list[tuple[Any, Any]]:
    """torch lists them from the last axis back."""
    return [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[::2], pad[1::2], strict=True))[::-1]


def _constant_pad(x: Array, pad: Sequence[Any], value: Any = 0) -> Array:
    return lax.pad(x, cast(value, x.dtype), [(*pair, 0) for pair in _widths(x, pad)])


def _border_pad(mode: str, x: Array, pad: Sequence[int]) -> Array:
    """A negative width crops."""
    padded = jnp.pad(x, _widths(x, [max(width, 0) for width in pad]), mode)
    return _constant_pad(padded, [min(width, 0) for width in pad])


def _unfold(x: Array, dim: int, size: int, step: int) -> Array:
    dim %= x.ndim
    places = jnp.arange(0, x.shape[dim] - size + 1, step)[:, None] + jnp.arange(size)
    return jnp.moveaxis(jnp.take(x, places, dim, mode="clip"), dim + 1, -1)


def _as_strided(x: Array, size: Sequence[Any], stride: Sequence[Any], offset: Any = None) -> Array:
    steps = [along(jnp.arange(size[axis]) * stride[axis], axis, len(size)) for axis in range(len(size))]
    return x.reshape(-1)[sum(steps, jnp.asarray(offset or 0))]


ENTRIES: Entries = {
    "full": _full,
    "full_like fill.Scalar": lambda call, x, value: _full(call, x.shape, value),
    "scalar_tensor": lambda call, value: _full(call, (), value),
    "empty.memory_format empty_strided empty_permuted": lambda call, size, *layout: _full(call, size, 0),
    "arange.start_step": _arange,
    "alias clone lift_fresh_copy": plain(lambda x: x),
    "detach": plain(lax.stop_gradient),
    "copy": plain(lambda x, source, non_blocking=False: jnp.broadcast_to(source, x.shape)),
    "view _unsafe_view": plain(jnp.reshape),
    "permute": plain(jnp.transpose),
    "transpose.int": plain(lambda x, a, b: jnp.swapaxes(x, a, b) if x.ndim else x),
    "expand": plain(_expand),
    "squeeze.dim squeeze.dims": plain(_squeeze),
    "unsqueeze": plain(jnp.expand_dims),
    "cat": _cat,
    "split_with_sizes": plain(lambda x, sizes, dim=0: lax.split(x, sizes, dim % x.ndim)),
    "repeat": plain(jnp.tile),
    "flip": plain(jnp.flip),
    "roll": plain(lambda x, shifts, dims=(): jnp.roll(x, shifts, dims or None)),
    "diagonal": plain(jnp.diagonal),
    "constant_pad_nd": plain(_constant_pad),
    "reflection_pad1d reflection_pad2d reflection_pad3d": plain(lambda x, pad: _border_pad("reflect", x, pad)),
    "replication_pad1d replication_pad2d replication_pad3d": plain(lambda x, pad: _border_pad("edge", x, pad)),
    "unfold": plain(_unfold),
    "as_strided": plain(_as_strided),
}

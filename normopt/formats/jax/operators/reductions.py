"""Operators along whole axes: sums, extremes, sorting, and Fourier transforms."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from normopt.formats.jax.operators.base import (
    Array,
    Call,
    Entries,
    Entry,
    cast,
    chosen,
    magnitude,
    plain,
    root,
    wide,
    widened,
    with_slope,
)


def _over(function: Entry) -> Entry:
    """In torch, an empty list of axes means all of them."""

    def reduction(x: Array, dim: Any = None, keepdim: bool = False) -> Array:
        axes = (dim,) if isinstance(dim, int) else tuple(dim or ())
        return function(x, axis=axes if axes and x.ndim else None, keepdims=keepdim)

    return reduction


def _variance(x: Array, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> Array:
    ddof: Any = 1 if correction is None else correction
    return _over(lambda x, **axes: jnp.var(x, ddof=ddof, **axes))(x, dim, keepdim)


def _moments(x: Array, dim: Any = None, correction: float | None = None, keepdim: bool = False) -> tuple[Array, Array]:
    return _variance(x, dim, correction, keepdim), _over(jnp.mean)(x, dim, keepdim)


def _deviation(x: Array, *options: Any, **keywords: Any) -> tuple[Array, Array]:
    variance, mean = _moments(x, *options, **keywords)
    return root(variance), mean


def _norm(call: Call, x: Array, order: float = 2, dim: Any = None, keepdim: bool = False) -> Array:
    x = cast(magnitude(x), wide(call.dtype))
    if math.isinf(order):
        return _over(jnp.max if order > 0 else jnp.min)(x, dim, keepdim)
    if not order:
        return _over(jnp.sum)(x != 0, dim, keepdim)
    if order == 1:
        return _over(jnp.sum)(x, dim, keepdim)
    return root(_over(jnp.sum)(x * x if order == 2 else x**order, dim, keepdim), order)


def _distances(call: Call, x: Array, y: Array, order: float, mode: Any = None) -> Array:
    return _norm(call, x[..., :, None, :] - y[..., None, :, :], order, -1)


def _extreme(value: Entry, place: Entry) -> Entry:
    """Among equal values, the one whose place is returned gets the whole gradient."""

    def extreme(x: Array, dim: int, keepdim: bool = False) -> Sequence[Array]:
        best = with_slope(
            lambda x: value(x, dim, keepdims=True), lambda x: chosen(x, place(x, dim, keepdims=True), dim)
        )
        return [y if keepdim else y.squeeze(dim) for y in (best(x), place(x, dim, keepdims=True))]

    return plain(extreme)


def _sort(x: Array, dim: int = -1, descending: bool = False, stable: bool | None = None) -> tuple[Array, Array]:
    order = jnp.argsort(x, dim, descending=descending)
    return jnp.take_along_axis(x, order, dim), order


def _top(x: Array, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Sequence[Array]:
    if largest:
        return [jnp.moveaxis(y, -1, dim) for y in lax.top_k(jnp.moveaxis(x, dim, -1), k)]
    return [lax.slice_in_dim(y, 0, k, axis=dim % x.ndim) for y in _sort(x, dim)]


def _ranked(x: Array, k: Any, dim: int = -1, keepdim: bool = False) -> Sequence[Array]:
    return [lax.index_in_dim(y, k - 1, dim % x.ndim, keepdim) for y in _sort(x, dim)]


def _median(x: Array, dim: int, keepdim: bool = False) -> Sequence[Array]:
    """NaN, if there is one."""
    value, place = _ranked(x, (x.shape[dim] + 1) // 2, dim, keepdim)
    has_nan, first = jnp.isnan(x).any(dim, keepdims=keepdim), jnp.isnan(x).argmax(dim, keepdims=keepdim)
    return jnp.where(has_nan, x.max(dim, keepdims=keepdim), value), jnp.where(has_nan, first, place)


def _running_maximum(x: Array, dim: int) -> tuple[Array, Array]:
    is_best = (x == lax.cummax(x, dim % x.ndim)) | jnp.isnan(x)
    places = lax.cummax(jnp.where(is_best, lax.broadcasted_iota(jnp.int32, x.shape, dim % x.ndim), 0), dim % x.ndim)
    return jnp.take_along_axis(x, places, dim, mode="clip"), places


def _search(edges: Array, x: Array, out_int32: bool = False, right: bool = False, side: str | None = None) -> Array:
    """By counting the edges below each value, which needs no loop."""
    edges = edges if edges.ndim == 1 else edges[..., None, :]
    return (edges <= x[..., None] if right or side == "right" else edges < x[..., None]).sum(-1)


def _scaling(normalization: int, forward: bool) -> str:
    """torch counts the half powers of the length that the result is divided by."""
    return ("backward", "ortho", "forward")[normalization if forward else 2 - normalization]


def _real_fft(x: Array, dims: Sequence[int], normalization: int, onesided: bool) -> Array:
    return (jnp.fft.rfftn if onesided else jnp.fft.fftn)(x, axes=dims, norm=_scaling(normalization, True))


def _inverse_real_fft(x: Array, dims: Sequence[int], normalization: int, last: int) -> Array:
    return jnp.fft.irfftn(x, [*(x.shape[dim] for dim in dims[:-1]), last], dims, _scaling(normalization, False))


def _complex_fft(x: Array, dims: Sequence[int], normalization: int, forward: bool) -> Array:
    return (jnp.fft.fftn if forward else jnp.fft.ifftn)(x, axes=dims, norm=_scaling(normalization, forward))


ENTRIES: Entries = {
    "sum sum.dim_IntList": widened(_over(jnp.sum)),
    "mean mean.dim": widened(_over(jnp.mean)),
    "prod prod.dim_int": widened(_over(jnp.prod)),
    "amax max": plain(_over(jnp.max)),
    "amin min": plain(_over(jnp.min)),
    "any any.dim any.dims": plain(lambda x, dim=None, keepdim=False: jnp.any(x, dim, keepdims=keepdim)),
    "var.correction": widened(_variance),
    "var_mean.correction": widened(_moments),
    "std.correction": widened(lambda *args, **keywords: _deviation(*args, **keywords)[0]),
    "std_mean.correction": widened(_deviation),
    "linalg_vector_norm": _norm,
    "_cdist_forward": _distances,
    "argmax": plain(lambda x, dim=None, keepdim=False: jnp.argmax(x, dim, keepdims=keepdim)),
    "argmin": plain(lambda x, dim=None, keepdim=False: jnp.argmin(x, dim, keepdims=keepdim)),
    "max.dim": _extreme(jnp.max, jnp.argmax),
    "min.dim": _extreme(jnp.min, jnp.argmin),
    "cumsum": widened(jnp.cumsum),
    "cumprod": widened(jnp.cumprod),
    "_softmax": widened(lambda x, dim, half_to_float: jax.nn.softmax(x, dim)),
    "_log_softmax": widened(lambda x, dim, half_to_float: jax.nn.log_softmax(x, dim)),
    "sort sort.stable": plain(_sort),
    "topk": plain(_top),
    "kthvalue": plain(_ranked),
    "median.dim": plain(_median),
    "cummax": plain(_running_maximum),
    "logcumsumexp": widened(lambda x, dim: lax.cumlogsumexp(x, dim % x.ndim)),
    "searchsorted.Tensor": plain(_search),
    "bucketize.Tensor": plain(lambda x, edges, **options: _search(edges, x, **options)),
    "_fft_r2c": plain(_real_fft),
    "_fft_c2r": plain(_inverse_real_fft),
    "_fft_c2c": plain(_complex_fft),
}

"""Normalisation. Moments are taken in float32, about the mean, and XLA fuses the rest into its neighbours."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from normopt.formats.jax.operators.base import Array, Entries, along, cast, widened


def _standardise(x: Array, axes: Sequence[int], eps: float) -> tuple[Array, Array, Array]:
    """With the mean, and the reciprocal of the deviation."""
    mean = x.mean(axes, keepdims=True)
    scale = lax.rsqrt(jnp.square(x - mean).mean(axes, keepdims=True) + eps)
    return (x - mean) * scale, mean, scale


def _affine(x: Array, weight: Array, bias: Array) -> Array:
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


def _by_channel(x: Array, weight: Array, bias: Array) -> Array:
    return _affine(x, *(None if vector is None else along(vector, 1, x.ndim) for vector in (weight, bias)))


def _layer_norm(x: Array, shape: Sequence[Any], weight: Array, bias: Array, eps: float) -> Sequence[Array]:
    y, mean, scale = _standardise(x, range(-len(shape), 0), eps)
    return _affine(y, weight, bias), mean, scale


def _group_norm(x: Array, weight: Array, bias: Array, *sizes: Any) -> Sequence[Array]:
    """The spatial axes stay apart: merging them would cost a TPU a copy in another tiling."""
    batch, channels, _, groups, eps = sizes
    grouped = x.reshape(batch, groups, channels // groups, *x.shape[2:])
    y, mean, scale = _standardise(grouped, range(2, grouped.ndim), eps)
    return _by_channel(y.reshape(x.shape), weight, bias), mean.reshape(batch, groups), scale.reshape(batch, groups)


def _stored_batch_norm(x: Array, weight: Array, bias: Array, mean: Array, variance: Array, *rates: float) -> Any:
    _, eps = rates
    scale = _affine(lax.rsqrt(cast(variance, x.dtype) + eps), weight, None)
    return _by_channel(x - along(mean, 1, x.ndim), scale, bias), None, None


def _batch_norm(x: Array, weight: Array, bias: Array, training: bool, momentum: float, eps: float) -> Sequence[Array]:
    """By the batch's own statistics, which is also how torch spells InstanceNorm."""
    y, mean, scale = _standardise(x, [0, *range(2, x.ndim)], eps)
    return _by_channel(y, weight, bias), mean.reshape(-1), scale.reshape(-1)


def _instance_norm(x: Array, weight: Array, bias: Array, mean: Array, variance: Array, *options: Any) -> Array:
    own_statistics, momentum, eps, _ = options
    if not own_statistics:
        return _stored_batch_norm(x, weight, bias, mean, variance, momentum, eps)[0]
    return _by_channel(_standardise(x, range(2, x.ndim), eps)[0], weight, bias)


ENTRIES: Entries = {
    "native_layer_norm": widened(_layer_norm),
    "native_group_norm": widened(_group_norm),
    "_native_batch_norm_legit_no_training": widened(_stored_batch_norm),
    "_native_batch_norm_legit.no_stats": widened(_batch_norm),
    "instance_norm": widened(_instance_norm),
}

"""What only a training step has: statistics that move, random numbers from a key, and gradients that are not the
derivative. These are not in the table for inference, which must refuse them."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from normopt.formats.jax.operators import OPERATORS
from normopt.formats.jax.operators.base import Array, Call, Entries, Entry, cast, per_axis, plain, wide


def uniform(key: Array, number: int, shape: Sequence[Any]) -> Array:
    """Each element depends on its place in the whole tensor alone, so a sharded step draws the same masks."""
    with jax.threefry_partitionable(True):
        own = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), number)
        return jax.random.uniform(own, shape, jnp.float32)


def _attention(call: Call, key: Array, number: int, *args: Any, **options: Any) -> Array:
    query, keys = args[:2]
    rate = args[4] if len(args) > 4 else options["dropout_p"]
    heads = query.shape[:-2] if options.get("enable_gqa") else jnp.broadcast_shapes(query.shape[:-2], keys.shape[:-2])
    dtype = wide(call.dtype)
    kept = cast(uniform(key, number, (*heads, query.shape[-2], keys.shape[-2])), dtype) < 1 - rate
    return OPERATORS["scaled_dot_product_attention"](call, *args, **options, kept=cast(kept, dtype) / (1 - rate or 1))


def _batch_norm(call: Call, x: Array, weight: Array, bias: Array, *statistics: Any) -> Sequence[Array]:
    """The running variance is the unbiased one. XLA takes the moments once, for this and for the output."""
    running_mean, running_variance, training, momentum, eps = statistics
    if not training:
        stored = OPERATORS["_native_batch_norm_legit_no_training"]
        return *stored(call, x, weight, bias, running_mean, running_variance, momentum, eps), *statistics[:2]
    results = OPERATORS["_native_batch_norm_legit.no_stats"](call, x, weight, bias, training, momentum, eps)
    x, axes = lax.stop_gradient(cast(x, wide(call.dtype))), [0, *range(2, x.ndim)]
    mean = x.mean(axes, keepdims=True)
    count = cast(x.size // x.shape[1], x.dtype)
    variance = jnp.square(x - mean).mean(axes) * (count / (count - 1))
    moved = zip((running_mean, running_variance), (mean.reshape(-1), variance), strict=True)
    return *results, *((1 - momentum) * cast(old, x.dtype) + momentum * new for old, new in moved)


def _convolution(call: Call, x: Array, weight: Array, bias: Array, *options: Any) -> Array:
    """jax cannot transpose a stride that leaves an open number of pixels over, so those are cut off first."""
    stride, padding, dilation, transposed, *rest = options
    rank = x.ndim - 2
    if not transposed and any(map(jax.export.is_symbolic_dim, x.shape[2:])) and max(stride) > 1:
        widths = [(0, 0, 0)] * 2
        settings = (per_axis(values, rank) for values in (stride, padding, dilation))
        for size, taps, step, width, gap in zip(x.shape[2:], weight.shape[2:], *settings, strict=True):
            reach = size + 2 * width - gap * (taps - 1) - 1
            widths.append((width, width - (reach - reach // step * step), 0))
        x, padding = lax.pad(x, cast(0, x.dtype), widths), [0]
    return OPERATORS["convolution"](call, x, weight, bias, stride, padding, dilation, transposed, *rest)


def _custom_gradient(outputs: list[Array], inputs: list[Array], backward: Entry, read: list[Any]) -> list[Array]:
    """`backward` takes the outputs' cotangents and then `read`, which holds sizes as well as arrays."""
    leaves, structure = jax.tree.flatten(read)
    sizes = {n: x for n, x in enumerate(leaves) if not isinstance(x, jax.Array)}
    arrays = {n: x for n, x in enumerate(leaves) if n not in sizes}
    given, taken = ([jax.typeof(x) for x in part] for part in (outputs, inputs))

    def pull(arrays: dict[int, Array], cotangents: list[Array]) -> Any:
        pairs = zip(cotangents, given, strict=True)
        seeds = [jnp.zeros(y.shape, y.dtype) if seed.dtype == jax.dtypes.float0 else seed for seed, y in pairs]
        found = backward(*seeds, *jax.tree.unflatten(structure, [x for _, x in sorted((sizes | arrays).items())]))
        return None, [cast(gradient, x.dtype) for gradient, x in zip(found, taken, strict=True)], None

    joined = jax.custom_vjp(lambda outputs, inputs, arrays: outputs)
    joined.defvjp(lambda outputs, inputs, arrays: (outputs, arrays), pull)
    return joined(lax.stop_gradient(outputs), inputs, lax.stop_gradient(arrays))


ENTRIES: Entries = {
    "convolution": _convolution,
    "uniform": plain(uniform),
    "attention_with_dropout": _attention,
    "_native_batch_norm_legit_functional": _batch_norm,
    "normopt_autograd.stop_gradient": plain(lax.stop_gradient),
    "normopt_autograd.cotangent": plain(jnp.zeros_like),  # which only the backward graph gives a value
    "normopt_autograd.custom_gradient": plain(_custom_gradient),
}

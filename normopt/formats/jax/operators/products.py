"""Convolutions, matrix products and attention: all that a TPU's matrix unit runs, and so all that has a precision."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from normopt.formats.jax.operators.base import Array, Call, Entries, Entry, along, cast, per_axis, wide, with_slope


def _product(call: Call, function: Entry, x: Array, y: Array) -> Array:
    """Left to its default, a TPU rounds float32 operands to bfloat16, and a GPU to TF32. Sums are always float32."""
    dtype = jnp.bfloat16 if call.precision and jnp.issubdtype(call.dtype, jnp.floating) else call.dtype
    precision = lax.Precision.DEFAULT if dtype == jnp.bfloat16 else lax.Precision.HIGHEST

    def product(x: Array, y: Array, sums: Any) -> Array:
        return function(x, y, precision=precision, preferred_element_type=sums).astype(wide(call.dtype))

    # jax cannot transpose a convolution whose result is wider than its operands.
    summed, narrow = (lambda x, y: product(x, y, wide(call.dtype))), (lambda x, y: product(x, y, dtype))
    return (summed if dtype == wide(call.dtype) else with_slope(summed, narrow))(cast(x, dtype), cast(y, dtype))


def _matmul(call: Call, x: Array, y: Array) -> Array:
    return _product(call, jnp.matmul, x, y)


def _linear(call: Call, x: Array, weight: Array, bias: Array = None) -> Array:
    y = _product(call, jnp.inner, x, weight)
    return y if bias is None else y + bias


def _add_product(call: Call, bias: Array, x: Array, y: Array, beta: float = 1, alpha: float = 1) -> Array:
    product = alpha * _matmul(call, x, y)
    return product + beta * bias if beta else product  # with a beta of 0, the bias may hold anything


def _convolution(call: Call, x: Array, weight: Array, bias: Array, *options: Any) -> Array:
    stride, padding, dilation, transposed, output_padding, groups = options
    rank = x.ndim - 2
    stride, padding, dilation, extra = (per_axis(v, rank) for v in (stride, padding, dilation, output_padding))
    spread, widths = None, [(width, width) for width in padding]
    if transposed:  # a plain convolution of the input spread out, with the kernel mirrored
        kernel = weight.shape[2:]
        weight = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(weight.reshape(-1, weight.shape[2], *kernel), range(2, x.ndim))
        reach = [step * (size - 1) - width for step, size, width in zip(dilation, kernel, padding, strict=True)]
        spread, stride = stride, [1] * rank
        widths = [(width, width + more) for width, more in zip(reach, extra, strict=True)]
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=stride,
        padding=widths,
        lhs_dilation=spread,
        rhs_dilation=dilation,
        feature_group_count=groups,
    )
    y = _product(call, convolve, x, weight)
    return y if bias is None else y + along(bias, 1, y.ndim)


def _attention(
    call: Call,
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    kept: Array = None,
) -> Array:
    """Two batched products around one softmax, with the batch and the heads as axes of their own.

    `kept` is the dropout's mask, already scaled.
    """
    if dropout_p and kept is None:
        raise ValueError("its dropout is random, also in eval mode")
    if enable_gqa:
        key, value = (jnp.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = _product(call, functools.partial(jnp.einsum, "...qd,...kd->...qk"), query, key)
    scores *= query.shape[-1] ** -0.5 if scale is None else scale
    if is_causal:
        scores = jnp.where(jnp.tri(query.shape[-2], key.shape[-2], dtype=bool), scores, -jnp.inf)
    if attn_mask is not None:
        scores = jnp.where(attn_mask, scores, -jnp.inf) if attn_mask.dtype == jnp.bool_ else scores + attn_mask
    if attn_mask is None:
        shares = jax.nn.softmax(scores, -1)
    else:  # a query that may look at nothing gets zeros, and no gradient
        blind = jnp.isneginf(scores.max(-1, keepdims=True))
        shares = jnp.where(blind, 0, jax.nn.softmax(jnp.where(blind, 0, scores), -1))
    return _matmul(call, shares if kept is None else shares * kept, value)


def _lstm_layer(call: Call, x: Array, state: Any, weights: Sequence[Array], biased: bool, reverse: bool) -> Any:
    from_input, from_state, *rest = weights
    input_bias, state_bias, *projection = rest if biased else (None, None, *rest)

    def step(state: Any, gates: Array) -> Any:
        admit, keep, new, show = jnp.split(gates + _linear(call, state[0], from_state, state_bias), 4, -1)
        cell = lax.logistic(keep) * state[1] + lax.logistic(admit) * jnp.tanh(new)
        hidden = lax.logistic(show) * jnp.tanh(cell)
        hidden = _linear(call, hidden, *projection) if projection else hidden
        return (hidden, cell), hidden

    return lax.scan(step, state, _linear(call, x, from_input, input_bias), reverse=reverse)


def _lstm(call: Call, x: Array, states: Sequence[Array], weights: Sequence[Array], *options: Any) -> Sequence[Array]:
    """As a loop. torch's decomposition would write out every step."""
    biased, layers, dropout, train, bidirectional, batch_first = options
    if dropout and train:
        raise ValueError("its dropout is random")
    directions = 1 + bidirectional
    count, finals = len(weights) // (layers * directions), []
    x = x.swapaxes(0, 1) if batch_first else x
    for layer in range(layers):
        outputs = []
        for n in range(layer * directions, (layer + 1) * directions):
            state = tuple(cast(part[n], wide(call.dtype)) for part in states)
            final, y = _lstm_layer(call, x, state, weights[n * count : (n + 1) * count], biased, bool(n % directions))
            finals.append(final)
            outputs.append(y)
        x = jnp.concatenate(outputs, -1)
    return x.swapaxes(0, 1) if batch_first else x, *map(jnp.stack, zip(*finals, strict=True))


ENTRIES: Entries = {
    "mm bmm matmul": _matmul,
    "addmm baddbmm": _add_product,
    "linear": _linear,
    "convolution": _convolution,
    "scaled_dot_product_attention": _attention,
    "lstm.input": _lstm,
}

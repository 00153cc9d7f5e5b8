"""Pooling, in one to three dimensions. Each entry takes that number first."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from normopt.formats.jax.operators.base import Array, Entries, Entry, along, per_axis, plain, widened
from normopt.formats.jax.operators.sampling import resize


@dataclass(frozen=True)
class _Axis:
    size: Any
    kernel: int
    stride: int
    padding: int = 0
    dilation: int = 1
    ceil: bool = False

    @property
    def span(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def count(self) -> Any:
        count = (self.size + 2 * self.padding - self.span + self.ceil * (self.stride - 1)) // self.stride + 1
        return count - 1 if self.ceil and (count - 1) * self.stride >= self.size + self.padding else count

    def widths(self) -> tuple[int, Any]:
        overhang = (self.count() - 1) * self.stride + self.span - self.size - self.padding
        return self.padding, max(overhang, self.padding) if self.ceil else self.padding

    def windows(self) -> list[list[int]]:
        starts = [n * self.stride - self.padding for n in range(self.count())]
        return [[i for i in range(at, at + self.span, self.dilation) if 0 <= i < self.size] for at in starts]

    def divisors(self, with_padding: bool) -> Array:
        starts, margin = jnp.arange(self.count()) * self.stride - self.padding, self.padding * with_padding
        return jnp.minimum(starts + self.kernel, self.size + margin) - jnp.maximum(starts, -margin)


def _axes(
    rank: int, x: Array, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> list[_Axis]:
    options = [per_axis(values, rank) for values in (kernel, stride or kernel, padding, dilation)]
    return [_Axis(*axis, ceil=ceil_mode) for axis in zip(x.shape[-rank:], *options, strict=True)]  # type: ignore[misc]


def _reduce(x: Array, start: Any, function: Entry, axes: list[_Axis]) -> Array:
    axes = [_Axis(1, 1, 1)] * (x.ndim - len(axes)) + axes
    kernel, stride, dilation = ([getattr(axis, name) for axis in axes] for name in ("kernel", "stride", "dilation"))
    widths = [axis.widths() for axis in axes]
    return lax.reduce_window(x, np.array(start, x.dtype), function, kernel, stride, widths, None, dilation)


def _max_pool(rank: int, x: Array, *options: Any) -> Array:
    lowest = -np.inf if jnp.issubdtype(x.dtype, jnp.floating) else jnp.iinfo(x.dtype).min
    return _reduce(x, lowest, lax.max, _axes(rank, x, *options))


def _average_pool(
    rank: int,
    x: Array,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Array:
    axes = _axes(rank, x, kernel, stride, padding, 1, ceil_mode)
    total = _reduce(x, 0, lax.add, axes)
    if divisor_override or (count_include_pad and not ceil_mode):
        return total / (divisor_override or math.prod(axis.kernel for axis in axes))
    return total / math.prod(along(axis.divisors(count_include_pad), n, rank) for n, axis in enumerate(axes))


def _first_maxima(x: Array, windows: Sequence[Sequence[Sequence[int]]]) -> tuple[Array, Array]:
    """The values, and their places in the flattened image. The last axis goes first, so that ties fall as in torch."""
    image = x.shape[-len(windows) :]
    places = jnp.broadcast_to(jnp.arange(math.prod(image)).reshape(image), x.shape)
    for axis, spans in zip(range(x.ndim - 1, -1, -1), reversed(windows), strict=False):
        longest = max(map(len, spans))
        index = np.array([[span[min(k, len(span) - 1)] for k in range(longest)] for span in spans])
        x, places = (jnp.take(y, index, axis, mode="clip") for y in (x, places))
        places = jnp.take_along_axis(places, x.argmax(axis + 1, keepdims=True), axis + 1).squeeze(axis + 1)
        x = x.max(axis + 1)
    return x, places


def _max_pool_with_indices(rank: int, x: Array, *options: Any) -> tuple[Array, Array]:
    return _max_pool(rank, x, *options), _first_maxima(x, [axis.windows() for axis in _axes(rank, x, *options)])[1]


def _adaptive_windows(size: int, count: int) -> list[range]:
    return [range(n * size // count, -(-(n + 1) * size // count)) for n in range(count)]


def _adaptive_max_pool(rank: int, x: Array, counts: Sequence[int]) -> tuple[Array, Array]:
    return _first_maxima(x, list(map(_adaptive_windows, x.shape[-rank:], per_axis(counts, rank))))


def _adaptive_average_pool(rank: int, x: Array, counts: Sequence[int]) -> Array:
    sizes, counts = x.shape[-rank:], per_axis(counts, rank)
    if set(counts) == {1}:
        return x.mean(range(-rank, 0), keepdims=True)
    if not any(size % count for size, count in zip(sizes, counts, strict=True)):
        return _average_pool(rank, x, [size // count for size, count in zip(sizes, counts, strict=True)])
    matrices = [
        np.array([[(i in span) / len(span) for span in _adaptive_windows(size, count)] for i in range(size)], "float32")
        for size, count in zip(sizes, counts, strict=True)
    ]
    return resize(x, list(enumerate(matrices, x.ndim - rank)))


ENTRIES: Entries = {
    name.format(rank): adapter(functools.partial(function, rank))
    for name, adapter, function, ranks in (
        ("max_pool{}d", plain, _max_pool, (1, 2, 3)),
        ("max_pool{}d_with_indices", plain, _max_pool_with_indices, (2, 3)),
        ("adaptive_max_pool{}d", plain, _adaptive_max_pool, (2, 3)),
        ("avg_pool{}d", widened, _average_pool, (1, 2, 3)),
        ("adaptive_avg_pool{}d", widened, _adaptive_average_pool, (1, 2, 3)),
        ("_adaptive_avg_pool{}d", widened, _adaptive_average_pool, (2, 3)),
    )
    for rank in ranks
}

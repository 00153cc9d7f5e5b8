"""Pooling, in one to three dimensions. Each entry takes that number first."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from normopt.formats.jax.operators.base import (
    Array,
    Entries,
    Entry,
    along,
    chosen,
    per_axis,
    plain,
    widened,
    with_slope,
)
from normopt.formats.jax.operators.windows import library, rows, spread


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

    def widths(self) -> tuple[int, int]:
        """With `ceil`, a last window may overhang, but may not start in the padding."""
        return self.padding, min(self.padding + self.stride - 1, self.span - 1) if self.ceil else self.padding

    def count(self) -> Any:
        return (self.size + sum(self.widths()) - self.span) // self.stride + 1

    def windows(self) -> Array:
        """As (tap, window). A tap in the padding moves to the nearest one in the image."""
        np, step = library(self.size), self.dilation
        starts = np.arange(self.count()) * self.stride - self.padding
        taps = np.clip(np.arange(self.kernel)[:, None], -(starts // step), (self.size - 1 - starts) // step)
        return starts + taps * step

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
    axes = _axes(rank, x, *options)
    pool = functools.partial(_reduce, start=lowest, function=lax.max, axes=axes)
    if any(axis.dilation > 1 for axis in axes):  # jax has no gradient for these
        return with_slope(lambda x: pool(x), lambda x: _first_maxima(x, [axis.windows() for axis in axes])[0])(x)
    return pool(x)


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


def _first_maxima(x: Array, windows: Sequence[Array]) -> tuple[Array, Array]:
    """The values, and their places in the flattened image. The last axis goes first, so that ties fall as in torch."""
    image = x.shape[-len(windows) :]
    places = jnp.broadcast_to(jnp.arange(math.prod(image)).reshape(image), x.shape)
    for axis, index in zip(range(x.ndim - 1, -1, -1), reversed(windows), strict=False):
        x, places = rows(x, axis, index), rows(places, axis, index)
        first = x.argmax(axis, keepdims=True)
        x, places = (chosen(y, first, axis).squeeze(axis) for y in (x, places))
    return x, places


def _max_pool_with_indices(rank: int, x: Array, *options: Any) -> tuple[Array, Array]:
    return _max_pool(rank, x, *options), _first_maxima(x, [axis.windows() for axis in _axes(rank, x, *options)])[1]


def _adaptive_windows(size: Any, count: Any) -> tuple[Array, Array]:
    """The places of the taps as (tap, window), and the windows' lengths. A short window repeats its last place."""
    np = library(size, count)
    steps = np.arange(count + 1)
    near = (steps * (size / count)).astype(steps.dtype)
    more, remainder = np.divmod(steps * size - near * count, np.asarray(count))  # small, so overflows cancel
    starts, ends = (near + more)[:-1], (near + more + (remainder > 0))[1:]
    longest = int((ends - starts).max()) if np is not jnp else (size + 2 * count - 2) // count
    return np.minimum(starts + np.arange(longest)[:, None], ends - 1), ends - starts


def _even_kernel(sizes: Sequence[Any], counts: Sequence[Any]) -> list[int] | None:
    kernel = [size // count for size, count in zip(sizes, counts, strict=True)]
    is_even = library(*kernel) is np and all(k * n == size for k, n, size in zip(kernel, counts, sizes, strict=True))
    return kernel if is_even else None


def _adaptive_max_pool(rank: int, x: Array, counts: Sequence[Any]) -> tuple[Array, Array]:
    sizes, counts = x.shape[-rank:], per_axis(counts, rank)
    values, places = _first_maxima(x, [windows for windows, _ in map(_adaptive_windows, sizes, counts)])
    return _max_pool(rank, x, kernel) if (kernel := _even_kernel(sizes, counts)) else values, places


def _adaptive_average_pool(rank: int, x: Array, counts: Sequence[Any]) -> Array:
    sizes, counts = x.shape[-rank:], per_axis(counts, rank)
    if all(count == 1 for count in counts):
        return x.mean(range(-rank, 0), keepdims=True)
    if kernel := _even_kernel(sizes, counts):
        return _average_pool(rank, x, kernel)
    for axis, size, count in zip(range(x.ndim - rank, x.ndim), sizes, counts, strict=True):
        if size != count:
            places, lengths = _adaptive_windows(size, count)
            inside = spread(jnp.arange(places.shape[0])[:, None] < lengths, axis, x)
            x = jnp.where(inside, rows(x, axis, places), 0).sum(axis) / spread(lengths, axis, x)
    return x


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

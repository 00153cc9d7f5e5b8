"""Resizing, one axis at a time, from the taps that torch reads. A dense product would spread a NaN over the image."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from normopt.formats.jax.operators.base import Array, Entries, plain, widened
from normopt.formats.jax.operators.windows import library, product, rows, spread
from normopt.formats.jax.ratios import ratio

_SMALL_IMAGE = 128  # up to this height plus width, torch's CPU takes the nearest pixels by another kernel


def _quotient(a: Any, b: Any, dtype: Any) -> Array:
    """Of two sizes, rounded correctly. XLA's division in float32 may be a few bits off, which would move a pixel."""
    if library(a, b) is np:
        return np.asarray(a / b, dtype)
    if dtype != "float32":
        return jnp.asarray(a, dtype) / jnp.asarray(b, dtype)
    a, b = jnp.asarray(a, jnp.int32), jnp.asarray(b, jnp.int32)
    bits = lax.bitcast_convert_type(a / b, jnp.int32)
    remainder = (a << (150 - (bits >> 23))) - ((bits & 0x7FFFFF) | 0x800000) * b  # small, so overflows cancel
    return jnp.where(a == 0, 0, lax.bitcast_convert_type(bits + (2 * remainder + b) // (2 * b), jnp.float32))


def cubic(distance: Array, a: float = -0.75) -> Array:
    """Keys' kernel, at distances of up to 2."""
    d, where = abs(distance), np.where if isinstance(distance, np.ndarray) else jnp.where
    return where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))


@dataclass(frozen=True)
class _Axis:
    """Its arithmetic is torch's, with the same roundings."""

    old: Any
    new: Any
    factor: float | None
    corners: bool
    dtype: Any

    @property
    def np(self) -> Any:
        return library(self.old, self.new)

    def step(self) -> Array:
        if self.corners:
            span = (self.old - 1) * jax.core.min_dim(self.new - 1, 1)
            return _quotient(span, jax.core.max_dim(self.new - 1, 1), self.dtype)
        return np.asarray(1 / self.factor, self.dtype) if self.factor else _quotient(self.old, self.new, self.dtype)

    def places(self, shift: float = 0.0) -> Array:
        return product(self.np.arange(self.new).astype(self.dtype) + shift, self.step())

    def rounds_to_one(self) -> Array:
        """torch takes a half from each centre in a fused multiply-add, and adds it again. Below 1 that rounds twice."""
        step, centres = self.np.asarray(self.step()), self.np.arange(self.new).astype("float32") + 0.5
        high = (step.view("int32") & -4096).view("float32")  # so that both products are exact
        return (1 - centres * high) - centres * (step - high) < 3 * 2.0**-26

    def has(self, times: int) -> Array:
        return self.np.asarray(self.new) == self.np.asarray(self.old * times)

    def taps(self, mode: str, small: Array = False) -> tuple[Array, list[Array]]:
        """The first old row that each new one reads, and the weights of that row and the next ones."""
        np, counted = self.np, self.np.arange(self.new)
        if mode.startswith("nearest"):
            single, own = (x.places(0.5 * (mode != "nearest")) for x in (replace(self, dtype="float32"), self))
            first = np.where(small, single, own.astype("float32")).astype("int32")
            if mode == "nearest-exact" and self.dtype == "float32":
                first = np.maximum(first, np.logical_not(small) & self.rounds_to_one())
            for times in (1, 2) if mode == "nearest" and self.factor else ():
                first = np.where(small & self.has(times), counted // times, first)
            return first, []
        centres = self.places() if self.corners else self.places(0.5) - 0.5
        if mode == "linear":
            centres = np.where(self.has(1), counted.astype(self.dtype), centres)
        first, share = np.floor(centres).astype("int32"), centres - np.floor(centres)
        if mode == "linear":
            return first, [1 - share, share]
        return first - 1, [cubic(share - n) for n in range(-1, 3)]

    def repeats(self, mode: str) -> tuple[int, int] | None:
        """`times` and `shift`, if the first tap of row n is (n + shift) // times."""
        times = self.new // self.old
        if not isinstance(times, int) or times < 1 or self.new != times * self.old or self.factor not in (None, times):
            return None
        if self.np is jnp:  # only a power of two rounds alike at every size
            return None if self.corners or times.bit_count() > 1 else replace(self, old=2, new=2 * times).repeats(mode)
        first = self.taps(mode)[0]
        shift = int(first[:times].sum())
        return (times, shift) if np.array_equal(first, (np.arange(self.new) + shift) // times) else None

    def is_idle(self) -> bool:
        return self.new == self.old and self.factor in (None, 1)


def _interpolated(x: Array, n: int, axis: _Axis, mode: str, small: Array) -> Array:
    first, weights = axis.taps(mode, small)
    count = len(weights) or 1
    if found := axis.repeats(mode):  # by slices, as a TPU is slow to gather
        times, shift = found
        margin = count // 2
        edges = (lax.slice_in_dim(x, at, at + 1, axis=n) for at in (0, axis.old - 1))
        before, after = ([edge] * margin for edge in edges)
        repeated = jnp.repeat(jnp.concatenate([*before, x, *after], n), times, n)
        starts = [shift + (margin + tap) * times for tap in range(count)]
        taps = [lax.slice_in_dim(repeated, start, start + axis.new, axis=n) for start in starts]
    else:
        taps = [rows(x, n, first + tap) for tap in range(count)]
    if not weights:
        return taps[0]
    return functools.reduce(jnp.add, (tap * spread(weight, n, x) for tap, weight in zip(taps, weights, strict=True)))


def _antialiased(x: Array, n: int, axis: _Axis, mode: str) -> Array:
    """As in Pillow: the kernel is widened when shrinking, and cut off at the border."""
    np, radius = axis.np, 1 if mode == "linear" else 2
    if axis.factor and not axis.corners:
        longest = math.ceil(1 / axis.factor)
    else:
        longest = axis.old // jax.core.max_dim(axis.new - axis.corners, 1) + 1
    centres, width = axis.places(0.5), np.maximum(axis.step(), 1)
    first, end = ((centres + side * radius * width + 0.5).astype("int32") for side in (-1, 1))
    places = np.maximum(first, 0) + np.arange(2 * radius * longest + 1)[:, None]
    distances = abs((places.astype(axis.dtype) - centres + 0.5) / width)
    inside = (places < np.minimum(end, axis.old)) & (distances < radius)
    weights = np.where(inside, 1 - distances if mode == "linear" else cubic(distances, -0.5), 0)
    total = (jnp.where(spread(inside, n, x), rows(x, n, places), 0) * spread(weights / weights.sum(0), n, x)).sum(n)
    return total if np is not jnp else jnp.where(axis.has(1), rows(x, n, np.arange(axis.new)), total)


def _scaled(size: Any, factor: float) -> Any:
    if isinstance(size, int):
        return int(size * factor)
    numerator, denominator = ratio((("mul", factor),), "trunc")
    return size * numerator // denominator


def _resize(mode: str, antialias: bool, x: Array, size: Sequence[Any] | None, *options: Any) -> Array:
    *corners, factors = options
    old = x.shape[2:]
    new = size or list(map(_scaled, old, factors))
    small = len(new) == 2 and library(*new).asarray(sum(new)) <= _SMALL_IMAGE
    if corners and not jnp.issubdtype(x.dtype, jnp.floating):
        raise ValueError("it interpolates integers; call .float() first")
    dtype = "float64" if x.dtype == "float64" else "float32"
    for n in range(x.ndim - 1, 1, -1):
        axis = _Axis(old[n - 2], new[n - 2], factors and factors[n - 2], any(corners), dtype)
        if not (axis.is_idle() or (antialias and axis.new == axis.old)):
            x = _antialiased(x, n, axis, mode) if antialias else _interpolated(x, n, axis, mode, small)
    return x


ENTRIES: Entries = {
    f"{name}.vec": adapter(functools.partial(_resize, mode, name.endswith("_aa")))
    for names, adapter, mode in (
        ("upsample_nearest1d upsample_nearest2d upsample_nearest3d", plain, "nearest"),
        ("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d", plain, "nearest-exact"),
        ("upsample_linear1d upsample_bilinear2d upsample_trilinear3d _upsample_bilinear2d_aa", widened, "linear"),
        ("upsample_bicubic2d _upsample_bicubic2d_aa", widened, "cubic"),
    )
    for name in names.split()
}

"""Sampling at a grid, and putting patches back together."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from normopt.formats.jax.operators.base import Array, Entries, cast, widened
from normopt.formats.jax.operators.pointwise import clamp
from normopt.formats.jax.operators.resizing import cubic
from normopt.formats.jax.operators.windows import product

_BILINEAR, _NEAREST, _BICUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _inside(place: Array, size: int, padding: int, corners: bool) -> Array:
    if padding == _REFLECTION:
        low, span = (0, jax.core.max_dim(size - 1, 1)) if corners else (-0.5, size)
        place = span - jnp.abs(jnp.abs(place - low) % (2 * span) - span) + low
    return place if padding == _ZEROS else clamp(place, 0, 0, size - 1)


def _taps(coordinate: Array, size: int, mode: int, padding: int, corners: bool) -> list[tuple[Array, Array, Array]]:
    """The pixels along one axis that a coordinate reads, with whether each is in the image, and its weight."""
    place = product((coordinate + 1) / 2, size - 1) if corners else (product(coordinate + 1, size) - 1) / 2
    if mode == _BICUBIC:
        near = [jnp.floor(place) + step for step in range(-1, 3)]
        taps = [(_inside(pixel, size, padding, corners), cubic(place - pixel)) for pixel in near]
    else:
        place = _inside(place, size, padding, corners)
        low = jnp.floor(place)
        taps = [(jnp.round(place), 1.0)] if mode == _NEAREST else [(low, low + 1 - place), (low + 1, place - low)]
    return [
        (jnp.clip(pixel, 0, size - 1).astype(jnp.int32), (pixel >= 0) & (pixel < size), weight)
        for pixel, weight in taps
    ]


def _grid_sample(x: Array, grid: Array, mode: int, padding: int, corners: bool) -> Array:
    image, pixels = x.shape[2:], x.reshape(*x.shape[:2], -1)
    points = cast(grid, x.dtype).reshape(x.shape[0], 1, -1, len(image))  # with the width first
    axes = [_taps(points[..., -1 - n], size, mode, padding, corners) for n, size in enumerate(image)]
    total: Array = 0
    for corner in itertools.product(*axes):
        places, inside, weights = zip(*corner, strict=True)
        index = sum(place * math.prod(image[n + 1 :]) for n, place in enumerate(places))
        read = jnp.take_along_axis(pixels, index, 2, mode="clip")
        total += jnp.where(functools.reduce(jnp.logical_and, inside), read, 0) * math.prod(weights)
    return total.reshape(*x.shape[:2], *grid.shape[1:-1])


def _col2im(x: Array, size: Sequence[int], kernel: Any, dilation: Any, padding: Any, stride: Any) -> Array:
    """The sum of one spread-out image for each place in the kernel."""
    counts = [(size[n] + 2 * padding[n] - dilation[n] * (kernel[n] - 1) - 1) // stride[n] + 1 for n in range(2)]
    x = x.reshape(*x.shape[:-2], -1, *kernel, *counts)
    images = []
    for place in np.ndindex(*kernel):
        before = [place[n] * dilation[n] - padding[n] for n in range(2)]
        widths = [(before[n], size[n] - before[n] - (counts[n] - 1) * stride[n] - 1, stride[n] - 1) for n in range(2)]
        images.append(lax.pad(x[..., *place, :, :], cast(0, x.dtype), [(0, 0, 0)] * (x.ndim - 4) + widths))
    return sum(images)


ENTRIES: Entries = {
    "grid_sampler_2d grid_sampler_3d": widened(_grid_sample),
    "col2im": widened(_col2im),
}

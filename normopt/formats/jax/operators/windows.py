"""What pooling and resizing share: each new row along an axis reads a few old ones.

At fixed sizes their places are computed in NumPy, and are constants of the program. At open sizes it computes them.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np

from normopt.formats.jax.operators.base import Array


def library(*sizes: Any) -> Any:
    return np if all(isinstance(size, int) for size in sizes) else jnp


def product(a: Array, b: Array) -> Array:
    """Rounded before anything is added to it.

    XLA computes a value again in each kernel that reads it, in some with a fused multiply-add. A pixel and its weight
    could then come from the two sides of a whole number.
    """
    exact = a * b
    return exact if isinstance(exact, np.ndarray) else jnp.maximum(exact, jnp.finfo(exact.dtype).min)


def rows(x: Array, axis: int, places: Array) -> Array:
    """`axis` becomes the axes of `places`. A place beyond an edge reads the edge."""
    return jnp.take(x, places, axis, mode="clip")


def spread(table: Array, axis: int, x: Array) -> Array:
    """A table of (tap, new row), shaped to broadcast with the `rows` of `x`."""
    return table.reshape(table.shape + (1,) * (x.ndim - 1 - axis))

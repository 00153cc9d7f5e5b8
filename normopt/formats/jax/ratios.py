"""A size that Python scales in floats and then rounds, as a ratio of integers, which is all that jax's sizes have."""

import functools
import operator
from fractions import Fraction

import numpy as np

from normopt.errors import ExportError

Scaling = tuple[tuple[str, float], ...]  # "mul" or "truediv", each with its constant
ROUNDINGS = ("floor", "ceil", "trunc")
_LARGEST = 2**16  # of the sizes that are compared
_LARGEST_DENOMINATOR = 1000  # so that a size times the numerator fits in 32 bits


@functools.cache
def ratio(scaling: Scaling, rounding: str) -> tuple[int, int]:
    """Raises if there is none: 90 * 0.7 is below 63 in floats, and 10 * 0.7 is not below 7."""
    sizes = np.arange(-_LARGEST, _LARGEST + 1)
    scaled = functools.reduce(lambda x, step: getattr(operator, step[0])(x, step[1]), scaling, sizes * 1.0)
    near = Fraction(factor := float(scaled[_LARGEST + 1])).limit_denominator(_LARGEST_DENOMINATOR)
    rounded = getattr(np, rounding)
    if (wrong := rounded(scaled) != rounded(sizes * near.numerator / near.denominator)).any():
        raise ExportError(
            f"jax computes sizes in integers, which differ from a size times {factor:g} in floats, as at "
            f"{abs(sizes[wrong]).min()}; compute it as `size * {near.numerator} // {near.denominator}`, "
            "or leave out --dynamic"
        )
    return near.numerator, near.denominator

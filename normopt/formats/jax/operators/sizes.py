"""Arithmetic on sizes that are open, and control flow."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from normopt.formats.jax.operators.base import Array, Entries, Entry, plain
from normopt.formats.jax.ratios import Scaling, ratio


def with_size(x: Array, axis: int, size: Any) -> Array:
    """For an axis that has this size at each call that the program takes, although jax has another formula for it."""
    widths = [(0, size - own if n == axis % x.ndim else 0, 0) for n, own in enumerate(x.shape)]
    return x if x.shape[axis] == size else lax.pad(x, jnp.zeros((), x.dtype), widths)


def broadcastable(*operands: Array) -> list[Array]:
    """With one formula for each open axis: where a skip connection adds, jax cannot tell that h is 2 * (h // 2)."""
    result = list(operands)
    for axis in range(-max(len(getattr(x, "shape", ())) for x in operands), 0):
        sizes = {n: x.shape[axis] for n, x in enumerate(result) if len(getattr(x, "shape", ())) >= -axis}
        sizes = {n: size for n, size in sizes.items() if size != 1}
        if len(set(sizes.values())) > 1:
            size = functools.reduce(jax.core.max_dim, sizes.values())
            for n, own in sizes.items():
                x = with_size(result[n], axis, size)
                result[n] = jnp.where(jnp.asarray(own) == 1, lax.slice_in_dim(x, 0, 1, axis=axis % x.ndim), x)
    return result


def _scaled(size: Any, scaling: Scaling, rounding: str) -> Any:
    numerator, denominator = ratio(tuple(map(tuple, scaling)), rounding)  # type: ignore[arg-type]
    product = size * numerator
    if rounding == "trunc" and denominator > 1:
        return jax.core.max_dim(product, 0) // denominator - jax.core.max_dim(-product, 0) // denominator
    return (product + (denominator - 1) * (rounding == "ceil")) // denominator


def _equal(a: Any, b: Any) -> bool:
    """Of two open sizes that may or may not be equal, `==` says False. This raises."""
    return a >= b and a <= b


def _require(condition: bool, message: str) -> None:
    if condition is not True:
        raise ValueError(message)


def _cond(condition: Array, if_true: Entry, if_false: Entry, operands: Sequence[Any]) -> Any:
    condition = condition if isinstance(condition, bool) else condition.reshape(())
    return lax.cond(condition, lambda: if_true(*operands), lambda: if_false(*operands))


def _while(test: Entry, body: Entry, carried: Sequence[Array], fixed: Sequence[Any]) -> Any:
    return lax.while_loop(lambda x: test(*x, *fixed)[0].reshape(()), lambda x: body(*x, *fixed), carried)


_PYTHON = ("getitem", "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg", "lt", "le", "gt", "ge")

ENTRIES: Entries = {
    **{f"python.{name}": plain(getattr(operator, name)) for name in _PYTHON},
    "python.eq": plain(_equal),
    "python.ne": plain(lambda a, b: not _equal(a, b)),
    "python.sym_max": plain(jax.core.max_dim),
    "python.sym_min": plain(jax.core.min_dim),
    "python.sym_sum": plain(sum),
    "python.sym_float": plain(lambda size: size * 1.0),
    "python.scaled_size": plain(_scaled),
    "sym_size.int": plain(lambda x, dim: x.shape[dim]),
    "sym_numel": plain(lambda x: math.prod(x.shape)),
    "_local_scalar_dense": plain(lambda x: x.reshape(())),  # `.item()`: the number stays on the device
    "_assert_scalar": plain(_require),
    "python.cond": plain(_cond),
    "python.while_loop": plain(_while),
}

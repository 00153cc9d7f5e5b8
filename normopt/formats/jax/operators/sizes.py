"""Arithmetic on sizes that are open, and control flow."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from normopt.formats.jax.operators.base import Array, Entries, Entry, plain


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
    "sym_size.int": plain(lambda x, dim: x.shape[dim]),
    "sym_numel": plain(lambda x: math.prod(x.shape)),
    "_local_scalar_dense": plain(lambda x: x.reshape(())),  # `.item()`: the number stays on the device
    "_assert_scalar": plain(_require),
    "python.cond": plain(_cond),
    "python.while_loop": plain(_while),
}

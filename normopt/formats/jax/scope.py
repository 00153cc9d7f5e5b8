"""Runs in jax's child: the constraints on a program's open sizes."""

import re
from collections.abc import Sequence
from typing import Any

import jax

_MOST_OPERATIONS = 8  # in a constraint that jax reasons with: the time for that grows exponentially with them


def symbolic_scope(constraints: Sequence[str]) -> Any:
    """jax checks every constraint on each call. It reasons with those that it had when it first compared two sizes."""
    simple = [text for text in constraints if text.count("(") <= _MOST_OPERATIONS]
    if not (rest := [text for text in constraints if text not in simple]):
        return jax.export.SymbolicScope(simple)
    axis = re.findall(r"[a-z]\w*\b(?!\()", rest[0])[0]
    scope = jax.export.SymbolicScope([*simple, f"{axis} >= 1"])
    jax.core.max_dim(jax.export.symbolic_shape(axis, scope=scope)[0], 2)
    for text in rest:
        scope._parse_and_process_explicit_constraint(text)
    return scope

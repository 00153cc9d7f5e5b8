"""Runs in jax's child: trace a graph through the table of operators."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from normopt.errors import ExportError, summary
from normopt.formats.jax.graph import Graph, Kind, Node, Value
from normopt.formats.jax.operators import OPERATORS
from normopt.formats.jax.operators.base import Call, Entries, dtype_of, spoilt


def evaluate(graph: Graph, precision: str | None, *inputs: Any, table: Entries = OPERATORS) -> list[Any]:
    values = dict(zip(graph.inputs, inputs, strict=True))
    requirements: list[Any] = []

    def resolve(argument: Any) -> Any:
        if isinstance(argument, Graph):
            return functools.partial(evaluate, argument, precision, table=table)
        if isinstance(argument, list | tuple):
            return [resolve(part) for part in argument]
        return values[argument.name] if isinstance(argument, Value) else argument

    for node in graph.nodes:
        keywords = {key: resolve(argument) for key, argument in node.kwargs.items()}
        first = node.result[0] if isinstance(node.result, list) and node.result else node.result
        call = Call(dtype_of(first.dtype) if first else None, precision, requirements=requirements)
        values[node.name] = _lower(node, functools.partial(table[node.operator], call, *resolve(node.args), **keywords))
    return spoilt(resolve(graph.outputs), requirements)


def _lower(node: Node, entry: Callable[[], Any]) -> Any:
    try:
        with jax.named_scope(node.module or "model"):  # so that a profile reads in the model's own names
            return _as_in_torch(entry(), node.result)
    except ExportError:
        raise
    except Exception as error:
        raise ExportError(f"{node.place()} cannot be lowered ({summary(error)})") from error


def _as_in_torch(value: Any, kind: Any) -> Any:
    """Entries may compute in a wider type. An entry gives None for a result that only training reads."""
    if isinstance(kind, list):
        return [_as_in_torch(*pair) for pair in zip(value, kind, strict=True)]
    if not isinstance(kind, Kind) or value is None:
        return value
    sizes = zip(jnp.shape(value), kind.shape, strict=True)
    if any(isinstance(own, int) and isinstance(wanted, int) and own != wanted for own, wanted in sizes):
        raise ValueError(f"its shape is {jnp.shape(value)}, and in torch {kind.shape}")
    return jnp.asarray(value, dtype_of(kind.dtype))

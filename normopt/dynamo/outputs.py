"""Keep out of the program the outputs that need none: a size would close its axes, and an input would prevent it."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from normopt.dynamo.inputs import example_of

Answer = Callable[[Sequence[Any]], Any]  # an output, from the graph's inputs


def take_known_outputs(graph: fx.Graph) -> dict[int, Answer]:
    """They become None in the graph. Returns them by their places."""
    values = [example_of(node) for node in graph.find_nodes(op="placeholder")]
    outputs: Any = graph.output_node().args[0]
    known = {n: answer for n, node in enumerate(outputs) if (answer := _answer(example_of(node), values))}
    graph.output_node().args = (tuple(None if n in known else node for n, node in enumerate(outputs)),)
    return known


def _answer(y: Any, values: list[Any]) -> Answer | None:
    if isinstance(y, torch.Tensor):
        return next((operator.itemgetter(n) for n, x in enumerate(values) if x is y), None)
    places = {x.node.expr: n for n, x in enumerate(values) if isinstance(x, torch.SymInt)}
    if not isinstance(y, torch.SymInt) or not (formula := y.node.expr).free_symbols <= places.keys():
        return None
    symbols = list(formula.free_symbols)

    @functools.lru_cache(256)  # SymPy is slow
    def evaluate(*sizes: int) -> int:
        return int(formula.subs(list(zip(symbols, sizes, strict=True))))

    return lambda args: evaluate(*[args[places[symbol]] for symbol in symbols])

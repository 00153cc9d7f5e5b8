"""torch 2.9 captures `size << 1`, but cannot save it."""

import operator

from torch import fx

_AS_ARITHMETIC = {operator.lshift: operator.mul, operator.rshift: operator.floordiv}


def respell_shifts(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if node.target in _AS_ARITHMETIC and isinstance(bits := node.args[1], int):
            node.target, node.args = _AS_ARITHMETIC[node.target], (node.args[0], 2**bits)
    module.recompile()

"""Whether two captured programs compute the same over a region of sizes."""

import hashlib
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from normopt.formats.resizing import RESIZERS
from normopt.formats.sizes.grid import Grid, Mask
from normopt.formats.sizes.symbols import SYMBOLIC, NotOfSizes, Symbols

# These return their input's values if the result has its shape and dtype.
_SHAPING = {
    "contiguous", "clone", "alias", "detach", "to", "slice", "narrow", "view", "reshape", "expand", "repeat",
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d",
}  # fmt: skip
_SHIFTING = {"pad", "constant_pad_nd", "roll"}  # and these if they move by zero


class Steps:
    """Numbers the steps of programs. Equal steps on equal arguments get one number, and an idle step gets none."""

    def __init__(self, grid: Grid, region: Mask, tables: bool = True) -> None:
        """Without `tables`, the tensors that depend on no input's values are told apart by their shapes alone."""
        self.grid, self.region, self.tables = grid, region, tables
        self.known: dict[str, int] = {}

    def of(self, program: ExportedProgram, symbols: Symbols) -> list[Any]:
        signature = program.graph_signature
        stored = {spec.arg.name: spec.target for spec in signature.input_specs}
        labels: dict[fx.Node, Any] = {}
        data, effects = set[fx.Node](), list[Any]()
        for node in program.graph.nodes:
            value = node.meta.get("val")
            if node.name in signature.user_inputs or (
                not isinstance(value, SYMBOLIC) and data.intersection(node.all_input_nodes)
            ):
                data.add(node)
            writes = getattr(getattr(node.target, "_schema", None), "is_mutable", False)
            if isinstance(value, SYMBOLIC) and (label := self._number(value, symbols)) is not None:
                labels[node] = label
                continue
            if node.op == "call_function" and self._is_idle(node, symbols):
                labels[node] = labels[node.all_input_nodes[0]]
                continue
            text: Any
            if not self.tables and node not in data and isinstance(value, Tensor):
                text = value.dtype, [self._number(size, symbols) for size in value.shape]
            elif node.op == "placeholder":
                constant = program.constants.get(stored[node.name] or "")
                text = _fingerprint(constant) if isinstance(constant, Tensor) else stored[node.name] or node.name
            elif node.op == "get_attr":
                text = getattr(getattr(program.graph_module, node.target), "code", node.target)
            else:
                text = node.target, fx.node.map_arg((node.args, node.kwargs), labels.__getitem__)
            labels[node] = ("step", self.known.setdefault(repr((text, len(effects) * (node in data))), len(self.known)))
            if node.op == "output" or (writes and (self.tables or node in data)):
                effects.append(labels[node])
        return effects

    def _number(self, size: Any, symbols: Symbols) -> Any:
        try:
            values = self.grid(symbols.of(size))[self.region]
        except NotOfSizes:
            return None
        return values[0].item() if (values == values[0]).all() else hashlib.sha1(values.tobytes()).hexdigest()

    def _is_idle(self, node: Any, symbols: Symbols) -> bool:
        name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "")
        if name in _SHIFTING:
            amounts = [x.meta["val"] if isinstance(x, fx.Node) else x for x in node.args[1]]
            return all(self._number(amount, symbols) == 0 for amount in amounts)
        if name not in _SHAPING and not (node.target in RESIZERS and node.args[1] is not None):
            return False
        before, after = (
            (x.dtype, [self._number(size, symbols) for size in x.shape])
            for x in (node.args[0].meta["val"], node.meta["val"])
        )
        return before == after and None not in after[1]


def _fingerprint(x: Tensor) -> Any:
    content = np.asarray(x.detach().cpu().contiguous().flatten().view(torch.uint8))
    return x.dtype, x.shape, hashlib.sha1(content.tobytes()).hexdigest()

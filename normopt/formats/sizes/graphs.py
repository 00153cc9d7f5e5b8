"""Expressions as nodes of a captured graph, in the operators that torch can save."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from normopt.formats.sizes.expressions import INFIX, Condition, interpreter

_aten = torch.ops.aten
_TARGETS: dict[str, Any] = {
    **{name: getattr(operator, name, None) for name in INFIX},
    "and": operator.and_, "or": operator.or_, "not": torch.sym_not, "where": torch.sym_ite, "min": torch.sym_min,
    "max": torch.sym_max, "sqrt": torch._sym_sqrt, "float": torch.sym_float, "trunc": math.trunc,  # type: ignore[attr-defined]
}  # fmt: skip
_UNSAVED = {math.floor: "floor", math.ceil: "ceil", round: "round", operator.abs: "abs"}


class _Writer:
    """Adds nodes at the graph's insertion point, with the metadata of `like`."""

    def __init__(self, like: fx.Node) -> None:
        self.graph = like.graph
        self.meta: dict[str, Any] = {key: like.meta[key] for key in ("nn_module_stack", "torch_fn") if key in like.meta}

    def call(self, target: Any, *args: Any, value: Any = ...) -> fx.Node:
        node = self.graph.call_function(target, args)
        value = target(*fx.node.map_arg(args, lambda x: x.meta["val"])) if value is ... else value
        node.meta = {**self.meta, "val": value}
        return node

    def step(self, name: str, *args: Any) -> fx.Node:
        step, x = self.step, args[0]
        if name in ("and", "or"):  # with a formula here, torch's loader warns that it cannot reason with it
            return self.call(_TARGETS[name], *args, value=True)
        if name in _TARGETS:
            return self.call(_TARGETS[name], *args)
        if name == "abs":
            return step("max", x, step("mul", x, -1))
        if isinstance(x.meta["val"], torch.SymInt):
            return x
        if name == "ceil":
            return step("mul", step("floor", step("mul", x, -1.0)), -1)
        if name == "round":  # a tie goes to the even side: then the two ways of rounding it differ by one
            up, down = step("floor", step("add", x, 0.5)), step("ceil", step("sub", x, 0.5))
            return step("sub", up, step("mul", step("sub", up, down), step("mod", up, 2)))
        whole = step("trunc", x)  # one too many below zero; any fraction of a size's arithmetic shows at this scale
        excess = step(
            "trunc", step("min", step("max", step("mul", step("sub", step("float", whole), x), 2.0**60), 0.0), 1.0)
        )
        return step("sub", whole, excess)


def respell_rounding(module: fx.GraphModule) -> None:
    """torch captures `math.ceil(size / stride)`, as in "same" padding, but cannot save it."""
    for node in [node for node in module.graph.nodes if node.target in _UNSAVED and not any(node.args[1:])]:
        with module.graph.inserting_before(node):
            spelt = _Writer(node).step(_UNSAVED[node.target], node.args[0])
        spelt.meta["val"] = node.meta["val"]
        node.replace_all_uses_with(spelt)
        module.graph.erase_node(node)


def add_checks(module: fx.GraphModule, axes: Sequence[dict[int, str]], conditions: Sequence[Condition]) -> None:
    """`axes` names the open axes of the graph's last placeholders."""
    inputs = module.graph.find_nodes(op="placeholder")[-len(axes) :]
    body = next(node for node in module.graph.nodes if node.op != "placeholder")
    places = {name: (x, axis) for x, own in zip(inputs, axes, strict=True) for axis, name in own.items()}
    writer, sizes = _Writer(body), dict[str, fx.Node]()

    def leaf(x: Any) -> Any:
        if isinstance(x, str) and x not in sizes:
            tensor, axis = places[x]
            sizes[x] = writer.call(_aten.sym_size.int, tensor, axis, value=tensor.meta["val"].shape[axis])
        return sizes[x] if isinstance(x, str) else x

    lower = interpreter(leaf, writer.step)
    with module.graph.inserting_before(body):
        for condition in conditions:
            message = f"Guard failed. {condition.message()}"
            writer.call(_aten._assert_scalar.default, lower(condition.test), message, value=None)

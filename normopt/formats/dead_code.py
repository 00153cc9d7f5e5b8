"""Drop the tensors that no output needs from a captured graph. fx alone keeps all that feeds an in-place operator."""

import operator
from typing import Any

import torch
from torch import Tensor, fx

_DEEPEST = 32


def drop_dead_code(module: fx.GraphModule) -> None:
    for node in reversed(module.graph.nodes):
        if node.op == "call_function" and not node.users and _makes_tensors(node) and not _has_effects(node):
            module.graph.erase_node(node)
    module.recompile()


def drop_dead_calls(graph: Any) -> None:
    """Of TorchScript, where a call of a module counts as needed whatever it returns. Each round inlines one level."""
    for _ in range(_DEEPEST):
        if graph.findAllNodes("prim::CallMethod"):
            torch._C._jit_pass_inline(graph)
    torch._C._jit_pass_dce(graph)


def _makes_tensors(node: fx.Node) -> bool:
    """Arithmetic on sizes and its checks stay."""
    value = node.meta.get("val")
    return any(isinstance(x, Tensor) for x in (value if isinstance(value, tuple | list) else [value]))


def _has_effects(node: fx.Node) -> bool:
    if (schema := getattr(node.target, "_schema", None)) is None:
        return node.target is not operator.getitem
    if torch.Tag.nondeterministic_seeded in _tags(node) and "dropout" not in schema.name:
        return "attention" not in schema.name  # later draws depend on it
    written = [n for n, x in enumerate(schema.arguments) if x.alias_info and x.alias_info.is_write]
    return bool(written) and not (written == [0] and _is_private(node.args[0]))


def _is_private(node: Any) -> bool:
    """Whether its one user alone can see its memory."""
    if not isinstance(node, fx.Node) or len(node.users) > 1 or not hasattr(node.target, "_schema"):
        return False
    schema = node.target._schema
    may_alias = torch.Tag.maybe_aliasing_or_mutating in _tags(node) and "norm" not in schema.name
    return _is_private(node.args[0]) if may_alias or any(y.alias_info for y in schema.returns) else True


def _tags(node: fx.Node) -> Any:
    return getattr(node.target, "tags", ())

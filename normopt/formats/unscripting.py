"""Run TorchScript's graphs in Python, so that torch.export sees their operators, and their arithmetic on sizes.

Only the capture uses this. The files are checked against the scripted module itself.
"""

import inspect
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from normopt import trees


class _Size:
    """A size that a trace has made a tensor. It stays a number for as long as integer arithmetic is all it meets."""

    def __init__(self, number: Any) -> None:
        self.number = number


@dataclass(frozen=True)
class _Node:
    kind: str
    inputs: list[int]
    outputs: list[int]
    blocks: list["_Block"]
    detail: Any  # a constant's value, an attribute's name, or an operator's schema


@dataclass(frozen=True)
class _Block:
    inputs: list[int]
    nodes: list[_Node]
    outputs: list[int]


def _ids(values: Any) -> list[int]:
    return [value.unique() for value in values]


def _parse(block: Any) -> _Block:
    nodes = []
    for node in block.nodes():
        detail: Any = None
        if node.kind() == "prim::Constant" and node.output().type().kind() != "FunctionType":
            detail = node.output().toIValue()
            if isinstance(detail, Tensor) and not detail.dim() and detail.dtype == torch.int64:
                detail = _Size(int(detail))
        elif node.kind() == "prim::GetAttr":
            detail = node.s("name")
        elif node.schema() != "(no schema)":
            detail = torch._C.parse_schema(node.schema())
        blocks = list(map(_parse, node.blocks()))
        nodes.append(_Node(node.kind(), _ids(node.inputs()), _ids(node.outputs()), blocks, detail))
    return _Block(_ids(block.inputs()), nodes, _ids(block.outputs()))


def _divide(a: Any, b: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc" and (a < 0) != (b < 0):
        return -(-a // b)
    return a // b if rounding_mode else NotImplemented


def _raise(message: str, *_: Any) -> None:
    raise RuntimeError(message)


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _convolution(x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, *rest: Any) -> Tensor:
    """A trace records private operators for this, which take no symbolic sizes."""
    transposed, extra, groups = rest[:3] if len(rest) > 1 else (False, None, *rest)
    if transposed:
        return getattr(torch, f"conv_transpose{weight.dim() - 2}d")(
            x, weight, bias, stride, padding, extra, groups, dilation
        )
    return getattr(torch, f"conv{weight.dim() - 2}d")(x, weight, bias, stride, padding, dilation, groups)


# On the tensors that hold sizes, by the operator's name.
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "mul": operator.mul, "floor_divide": operator.floordiv, "remainder": operator.mod, "neg": operator.neg,
    "div": _divide, "detach": operator.pos,
}  # fmt: skip
# On numbers, lists and dicts, which torch's own operators would copy, or take only with known values.
_ON_VALUES: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "neg", "pow", "abs")},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge", "__and__", "__or__")},
    "div": operator.truediv, "remainder": operator.mod, "__not__": torch.sym_not, "sqrt": torch.sym_sqrt,
    "floor": math.floor, "ceil": math.ceil, "Int": torch.sym_int, "Float": torch.sym_float, "Bool": bool,
    "min": lambda *x: min(*x), "max": lambda *x: max(*x),  # looked up on each call, as torch.export replaces them
    "__getitem__": operator.getitem, "__contains__": operator.contains, "_set_item": operator.setitem,
    "len": len, "list": list, "append": _append, "extend": list.extend, "insert": list.insert,
    "pop": lambda x, *at: x.pop(*at), "add_": operator.iadd,
    "reverse": list.reverse, "slice": lambda items, *bounds: items[slice(*bounds)],
    "keys": list, "values": lambda table: list(table.values()), "items": lambda table: list(table.items()),
    "__range_length": lambda *bounds: len(range(*bounds)), "__derive_index": lambda n, start, step: start + n * step,
}  # fmt: skip
# Whatever their arguments.
_ALWAYS: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items), "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2], strict=True)),
    "prim::TupleIndex": operator.getitem, "prim::unchecked_cast": lambda x: x, "prim::Uninitialized": lambda: None,
    "prim::RaiseException": _raise, "aten::warn": lambda *_: None, "aten::format": lambda text, *_: text,
    "aten::__is__": operator.is_, "aten::__isnot__": operator.is_not, "prim::device": lambda x: x.device,
}  # fmt: skip
_ON_TENSORS: dict[str, Callable[..., Any]] = {
    "size": lambda x, *axis: x.size(*axis) if axis else list(x.shape), "dim": Tensor.dim, "numel": Tensor.numel,
    "len": lambda x: x.shape[0], "Bool": bool, "Int": lambda x: torch.sym_int(x.item()),
    "Float": lambda x: torch.sym_float(x.item()), "ScalarImplicit": Tensor.item,
    "_convolution": _convolution, "_convolution_mode": _convolution,
}  # fmt: skip


def _as_tensors(tree: Any) -> Any:
    return trees.map_leaves(
        lambda x: torch.scalar_tensor(x.number, dtype=torch.int64) if isinstance(x, _Size) else x, tree
    )


def _call(node: _Node, arguments: list[Any]) -> Any:
    space, _, name = node.kind.partition("::")
    first: Any = arguments[0] if arguments else None
    if node.kind in _ALWAYS:
        return _ALWAYS[node.kind](*arguments)
    if node.kind == "prim::NumToTensor":
        return _Size(first) if type(first) in (int, torch.SymInt) else torch.scalar_tensor(first, dtype=torch.float64)
    if isinstance(first, _Size) and name in ("Int", "IntImplicit", "ScalarImplicit"):
        return first.number
    if isinstance(first, _Size) and name in _ON_SIZES and not any(isinstance(x, Tensor | float) for x in arguments):
        number = _ON_SIZES[name](*(x.number if isinstance(x, _Size) else x for x in arguments))
        if number is not NotImplemented:
            return _Size(number)
    if name in _ON_VALUES and (isinstance(first, list | dict) or not trees.tensors(_as_tensors(arguments))):
        return _ON_VALUES[name](*arguments)
    arguments = _as_tensors(arguments)
    if name in _ON_TENSORS and isinstance(arguments[0], Tensor):
        return _ON_TENSORS[name](*arguments)
    if (schema := node.detail) is None or (schema.is_mutable and not trees.tensors(arguments)):
        raise NotImplementedError(f"TorchScript's {node.kind} cannot be captured")
    given = list(zip(schema.arguments, arguments, strict=True))
    function = getattr(getattr(getattr(torch.ops, space), name), schema.overload_name or "default")
    return function(
        *(x for own, x in given if not own.kwarg_only), **{own.name: x for own, x in given if own.kwarg_only}
    )


def _run(block: _Block, arguments: list[Any], values: dict[int, Any]) -> list[Any]:
    values.update(zip(block.inputs, arguments, strict=True))
    for node in block.nodes:
        given = [values[n] for n in node.inputs]
        if node.kind == "prim::Constant":
            results = [list(node.detail) if isinstance(node.detail, list) else node.detail]
        elif node.kind == "prim::GetAttr":
            results = [given[0].member(node.detail)]
        elif node.kind == "prim::If":
            results = _run(node.blocks[0 if given[0] else 1], [], values)
        elif node.kind == "prim::Loop":
            (most, goes_on, *results), count = given, 0
            while goes_on and count < most:
                (goes_on, *results), count = _run(node.blocks[0], [count, *results], values), count + 1
        elif node.kind in ("prim::ListUnpack", "prim::TupleUnpack"):
            results = given[0]
        else:
            result = _call(node, given)
            results = result if len(node.outputs) > 1 else [result] * len(node.outputs)
        values.update(zip(node.outputs, results, strict=True))
    return [values[n] for n in block.outputs]


class _Unscripted(nn.Module):
    """A scripted module's tensors, children and methods."""

    def __init__(self, script: Any) -> None:
        super().__init__()
        self.training, self._attribute = False, partial(getattr, script)
        self._modules.update({name: _mirror(child) for name, child in script._modules.items()})
        self._buffers.update(dict(script._buffers.items()))
        for name, x in script._parameters.items():
            self._parameters[name] = None if x is None else nn.Parameter(x.detach(), requires_grad=False)
        methods = {name: script._c._get_method(name) for name in script._c._method_names()}
        self._methods = {name: (_parse(method.inlined_graph), method.schema) for name, method in methods.items()}

    def member(self, name: str) -> Any:
        table = next((own for own in (self._modules, self._parameters, self._buffers) if name in own), None)
        return self._attribute(name) if table is None else table[name]

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("_methods", ()):
            return partial(self.call, name)
        return super().__getattr__(name) if name.startswith("_") else self.member(name)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        block, schema = self._methods[method]
        rest = [kwargs.get(own.name, own.default_value) for own in schema.arguments[1 + len(args) :]]
        return _as_tensors(_run(block, [self, *args, *rest], {})[0])


def _mirror(script: Any) -> nn.Module:
    """Its arguments have names: torch 2.9 writes broken shape guards for `*args`."""

    def forward(self: _Unscripted, *args: Any, **kwargs: Any) -> Any:
        return self.call("forward", *args, **kwargs)

    arguments = script._c._get_method("forward").schema.arguments if script._c._has_method("forward") else []
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [inspect.Parameter(f"input_{n}", kind, default=None) for n in range(len(arguments))]
    vars(forward)["__signature__"] = inspect.Signature(parameters)
    return type("Unscripted", (_Unscripted,), {"forward": forward})(script)


def unscripted(model: nn.Module) -> nn.Module:
    """With each scripted part replaced. `model` must be a copy."""
    if isinstance(model, torch.jit.ScriptModule):
        return _mirror(model)
    for name, child in model._modules.items():
        model._modules[name] = None if child is None else unscripted(child)
    return model

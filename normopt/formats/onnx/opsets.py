"""Write a graph in the opset that was asked for, with the lowest IR version that serves.

torch's exporter starts at opset 18. Asked for 17, it keeps 18 without an error wherever onnx's converter lacks a step.
It also writes what only later opsets define, which onnx's checker and ONNX Runtime let pass, and other runtimes do not.
"""

import re
from collections.abc import Callable
from typing import Any

from normopt.errors import ExportError, InputError

DEFAULT_OPSET = 20
LOWEST_EXPORTED = 18


def require_known(opset: int) -> None:
    import onnx

    if opset > (highest := onnx.defs.onnx_opset_version()):
        raise InputError(f"--opset {opset}: the highest that onnx {onnx.__version__} knows is {highest}.")


def set_opset(model: Any, opset: int) -> None:
    import onnx
    from onnxscript import ir, version_converter

    for node in list(ir.traversal.RecursiveGraphIterator(model.graph)):
        if not node.domain and _fault(node, max(opset, LOWEST_EXPORTED)):
            _EARLIER_FORMS.get(node.op_type, lambda _: False)(node)
    if model.opset_imports[""] < opset:
        version_converter.convert_version(model, opset, fallback=True)
    elif model.opset_imports[""] == LOWEST_EXPORTED > opset:
        for node in list(ir.traversal.RecursiveGraphIterator(model.graph)):
            _require_defined(node, LOWEST_EXPORTED)
            changed = not node.domain and onnx.defs.get_schema(node.op_type, LOWEST_EXPORTED).since_version > opset
            if changed and not _TO_17.get(node.op_type, lambda _: False)(node):
                raise ExportError(f"its {node.op_type} needs opset {LOWEST_EXPORTED}; pass --opset {LOWEST_EXPORTED}")
            node.version = None
        model.opset_imports[""] = opset
    if model.opset_imports[""] != opset:
        raise ExportError(f"the exporter cannot write opset {opset}; pass --opset {model.opset_imports['']}")
    ir.passes.common.RemoveUnusedNodesPass()(model)
    for graph in (model.graph, *model.functions.values()):
        for node in ir.traversal.RecursiveGraphIterator(graph):
            _require_defined(node, opset)
            if node.op_type == "ConstantOfShape" and (value := node.attributes.get_tensor("value")) is not None:
                # The schema wants one axis, and some of the exporter's functions write a scalar.
                node.attributes.add(ir.AttrTensor("value", ir.tensor(value.numpy().reshape(1), value.dtype)))
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


def _require_defined(node: Any, opset: int) -> None:
    import onnx

    if not node.domain and (fault := _fault(node, opset)):
        for later in range(opset + 1, onnx.defs.onnx_opset_version() + 1):
            if not _fault(node, later):
                raise ExportError(f"its {fault} needs opset {later}; pass --opset {later}")


def _fault(node: Any, opset: int) -> str | None:
    """What this opset does not define of a node."""
    import onnx
    from onnxscript import ir

    if not onnx.defs.has(node.op_type, opset):
        return node.op_type
    schema = onnx.defs.get_schema(node.op_type, opset)
    newest = onnx.defs.get_schema(node.op_type)
    for name, attribute in node.attributes.items():
        if name not in schema.attributes:
            return f"{node.op_type} with '{name}'"
        # A schema lists an attribute's values only in its prose.
        if attribute.type == ir.AttributeType.STRING and name in newest.attributes:
            word = re.compile(rf"\b{re.escape(attribute.value)}\b")
            if word.search(newest.attributes[name].description) and not word.search(
                schema.attributes[name].description
            ):
                return f"{node.op_type} with the {name} '{attribute.value}'"
    if any(x is not None for x in node.inputs[schema.max_input :]):
        return f"{node.op_type} with {len(node.inputs)} inputs"
    for x, formal in zip(node.inputs, schema.inputs, strict=False):
        if x is not None and isinstance(x.type, ir.TensorType):
            if f"tensor({x.dtype.name.lower()})" not in formal.types:
                return f"{node.op_type} on {x.dtype.name.lower()}"
            rank, until = _ONLY_RANK.get(node.op_type, (0, 0))
            if opset < until and x.shape is not None and len(x.shape) != rank:
                return f"{node.op_type} on {len(x.shape)} axes"
    return None


def _drop_defaults(node: Any, **defaults: Any) -> bool:
    """Whether the attributes that opset 18 added all had the value that means the old behaviour."""
    found = {name: node.attributes.pop(name).value for name in defaults if name in node.attributes}
    return all(value == defaults[name] for name, value in found.items())


def _replace(node: Any, build: Callable[[Any], Any]) -> bool:
    from onnxscript import ir

    tape = ir.tape.Tape()
    outputs = build(tape)
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], tape.nodes, node.outputs, outputs)
    return True


def _reduce(node: Any) -> bool:
    """The axes were an attribute."""
    from onnxscript import ir

    given = node.inputs[1] if len(node.inputs) > 1 else None
    constant = None if given is None else ir.convenience.get_const_tensor(given)
    if given is not None and constant is None:
        return False
    axes = [] if constant is None else constant.numpy().reshape(-1).tolist()
    if not _drop_defaults(node, noop_with_empty_axes=0) and not axes:
        return False
    attributes = {**node.attributes, **({"axes": axes} if axes else {})}
    return _replace(node, lambda tape: [tape.op(node.op_type, node.inputs[:1], attributes)])


def _split(node: Any) -> bool:
    """The last part could not be shorter, so the sizes are spelt out."""
    if node.attributes.pop("num_outputs", None) is None:
        return True
    count, axis = len(node.outputs), node.attributes.get_int("axis", 0)

    def build(tape: Any) -> Any:
        def ints(*values: int) -> Any:
            return tape.op("Constant", [], {"value_ints": list(values)})

        shape = node.inputs[0].shape
        if shape is not None and isinstance(size := shape[axis], int):
            sizes = ints(*[part := -(-size // count)] * (count - 1), size - part * (count - 1))
        else:
            total = tape.op("Gather", [tape.op("Shape", node.inputs[:1]), ints(axis)])
            each = tape.op("Div", [tape.op("Add", [total, ints(count - 1)]), ints(count)])
            last = tape.op("Sub", [total, tape.op("Mul", [each, ints(count - 1)])])
            sizes = tape.op("Concat", [*[each] * (count - 1), last], {"axis": 0})
        return tape.op_multi_out("Split", [node.inputs[0], sizes], {"axis": axis}, num_outputs=count)

    return _replace(node, build)


def _mish(node: Any) -> bool:
    [x] = node.inputs
    return _replace(node, lambda tape: [tape.op("Mul", [x, tape.op("Tanh", [tape.op("Softplus", [x])])])])


def _wrap(node: Any) -> bool:
    """Circular padding, as the two ends of each axis around the whole."""
    from onnxscript import ir

    pads = ir.convenience.get_const_tensor(node.inputs[1])
    if node.attributes.get_string("mode") != "wrap" or pads is None or any(node.inputs[3:]) or pads.numpy().min() < 0:
        return False

    def build(tape: Any) -> Any:
        def part(x: Any, *bounds: int) -> Any:
            return tape.op("Slice", [x, *(tape.op("Constant", [], {"value_ints": [n]}) for n in bounds)])

        x = tape.op("Identity", node.inputs[:1]) if not pads.numpy().any() else node.inputs[0]
        for axis, (before, after) in enumerate(pads.numpy().reshape(2, -1).T.tolist()):
            head = [part(x, -before, 2**63 - 1, axis)] if before else []
            tail = [part(x, 0, after, axis)] if after else []
            x = tape.op("Concat", [*head, x, *tail], {"axis": axis}) if head or tail else x
        return [x]

    return _replace(node, build)


def _undilated(node: Any) -> bool:
    return set(node.attributes.get_ints("dilations", [0])) == {1} and bool(node.attributes.pop("dilations"))


def _scatter(node: Any) -> bool:
    return node.attributes.get_string("reduction", "none") not in ("max", "min")


# The ranks that a schema states only in its prose: the one that an operator takes, and the opset that lifts that.
_ONLY_RANK = {"GridSample": (4, 20)}
# Each rewrites a node that the opset does not define into ones that it does, or returns False.
_EARLIER_FORMS: dict[str, Callable[[Any], bool]] = {"Pad": _wrap, "AveragePool": _undilated}
_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")
# Each makes a node mean the same in opset 17, or returns False.
_TO_17: dict[str, Callable[[Any], bool]] = {
    **{f"Reduce{name}": _reduce for name in _REDUCTIONS},
    "Split": _split,
    "Mish": _mish,
    "Pad": lambda node: all(x is None for x in node.inputs[3:]),
    "Resize": lambda node: _drop_defaults(node, antialias=0, keep_aspect_ratio_policy="stretch", axes=None),
    "ScatterND": _scatter,
    "ScatterElements": _scatter,
}

"""Write a graph in the opset that was asked for, with the lowest IR version that serves.

torch's exporter starts at opset 18. Asked for 17, it keeps 18 without an error wherever onnx's converter lacks a step.
"""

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

    if model.opset_imports[""] < opset:
        version_converter.convert_version(model, opset, fallback=True)
    elif model.opset_imports[""] == LOWEST_EXPORTED > opset:
        for node in list(ir.traversal.RecursiveGraphIterator(model.graph)):
            changed = not node.domain and onnx.defs.get_schema(node.op_type, LOWEST_EXPORTED).since_version > opset
            if changed and not _TO_17.get(node.op_type, lambda _: False)(node):
                raise ExportError(f"its {node.op_type} needs opset {LOWEST_EXPORTED}; pass --opset {LOWEST_EXPORTED}")
            node.version = None
        model.opset_imports[""] = opset
        ir.passes.common.RemoveUnusedNodesPass()(model)
    if model.opset_imports[""] != opset:
        raise ExportError(f"the exporter cannot write opset {opset}; pass --opset {model.opset_imports['']}")
    model.ir_version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])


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


def _scatter(node: Any) -> bool:
    return node.attributes.get_string("reduction", "none") not in ("max", "min")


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

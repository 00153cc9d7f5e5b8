"""The names of an ONNX file's inputs, outputs and open axes."""

import math
from collections import Counter
from pathlib import Path
from typing import Any

from normopt.formats.base import Port, Signature


def name_ports(model: Any, inputs: list[str], outputs: list[str]) -> None:
    from onnxscript import ir

    graph, wanted = model.graph, {*inputs, *outputs}
    for value in [value for name, value in graph.initializers.items() if name in wanted]:
        value.name = f"{value.name}.weight"
    for value, name in zip((*graph.inputs, *graph.outputs), inputs + outputs, strict=True):
        value.name = name
    ir.passes.common.NameFixPass()(model)  # an inner tensor that had one of these names gives way


def name_axes(model: Any, axes: list[dict[int, str]]) -> None:
    """The exporter's symbols give way to the axes' names. A size that follows from them is named for its place."""
    graph = model.graph
    names = {x.shape[axis]: name for x, own in zip(graph.inputs, axes, strict=True) for axis, name in own.items()}
    for y in graph.outputs:
        for axis, size in enumerate(y.shape or ()):
            if not isinstance(size, int) and size.value is not None:
                names.setdefault(size, f"{y.name}_{axis}")
    for value in {*graph.inputs, *graph.outputs, *(output for node in graph for output in node.outputs)}:
        if value.shape is not None and any(size in names for size in value.shape):
            value.shape = type(value.shape)([names.get(size, size) for size in value.shape])
    for x, own in zip(graph.inputs, axes, strict=True):  # two axes may have had one symbol
        x.shape = type(x.shape)([own.get(axis, size) for axis, size in enumerate(x.shape)])


def signature(path: Path) -> Signature:
    import onnx

    model = onnx.load(path, format="protobuf", load_external_data=False)

    def port(value: Any) -> Port:
        kind = value.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type).name if kind.elem_type else "not a tensor"
        return Port(value.name, dtype, [size.dim_value or size.dim_param or "?" for size in kind.shape.dim])

    graph, weights = model.graph, Counter[int]()
    for tensor in graph.initializer:
        weights[tensor.data_type] += math.prod(tensor.dims)
    stored = {tensor.name for tensor in graph.initializer}
    opset = next(entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx"))
    half = weights[onnx.TensorProto.FLOAT16] > weights[onnx.TensorProto.FLOAT]
    inputs = [port(x) for x in graph.input if x.name not in stored]
    return Signature(inputs, [port(y) for y in graph.output], opset, model.ir_version, half)

"""ONNX, run on ONNX Runtime."""

import io
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normopt.errors import ExportError
from normopt.formats import pt2, torchscript
from normopt.formats.base import Format, Runner, Subject, Written
from normopt.formats.onnx.stand_ins import stand_ins
from normopt.graph.shapes import batch_size, is_batched
from normopt.host.progress import verbose

# A protobuf message ends at 2 GiB. Leave room for the graph.
LARGEST_SINGLE_FILE = 2**31 - 2**26


def input_names(count: int) -> list[str]:
    return ["input" if n == 0 else f"input_{n}" for n in range(count)]


def export(subject: Subject, path: Path) -> Written:
    from onnxscript import ir

    from normopt.formats.onnx.cleanup import clean_up

    if any(x.dtype == torch.bfloat16 for x in subject.example):
        raise ExportError("ONNX Runtime cannot run bfloat16 on the CPU, so the file could not be checked; use float16")
    names = input_names(len(subject.example))
    if subject.value_branch:
        model, written = _from_source(subject, names)
    else:
        program, written = pt2.most_general(subject)
        with stand_ins(program.graph_module):
            exported = torch.onnx.export(
                program, input_names=names, output_names=subject.output_names, dynamo=True, optimize=False,
                verbose=False,
            )  # fmt: skip
        assert exported is not None
        model = exported.model
    clean_up(model)
    if written.dynamic_batch:
        _name_batch_axis(model)
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value is not None)
    ir.save(model, path, external_data=f"{path.name}.data" if size > LARGEST_SINGLE_FILE else None)
    return written


def _from_source(subject: Subject, names: list[str]) -> tuple[Any, Written]:
    """Only the TorchScript-based exporter can turn a Python `if` into an ONNX If."""
    import onnx
    from onnxscript import ir

    batch = batch_size(subject.example) if subject.other_batch else None
    axes = {name: {0: "batch"} for name, x in zip(names, subject.example, strict=True) if is_batched(x, batch)}
    file: Any = io.BytesIO()
    scripted = torchscript.compile_source(subject)
    torch.onnx.export(
        scripted, subject.example, file, input_names=names, output_names=subject.output_names, dynamic_axes=axes,
        dynamo=False,
    )  # fmt: skip
    return ir.from_proto(onnx.load_from_string(file.getvalue())), Written(dynamic_batch=bool(axes))


def _name_batch_axis(model: Any) -> None:
    symbols = {x.shape[0] for x in model.graph.inputs if len(x.shape) and not isinstance(x.shape[0], int)}
    for value in (*model.graph.inputs, *(output for node in model.graph for output in node.outputs)):
        if value.shape is not None and any(size in symbols for size in value.shape):
            value.shape = type(value.shape)(["batch" if size in symbols else size for size in value.shape])


def load(path: Path) -> Runner:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 2 if verbose() else 4
    options.intra_op_num_threads = torch.get_num_threads()
    # Idle threads would otherwise spin, and slow whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    positions = {entry.name: int(entry.name.partition("_")[2] or 0) for entry in session.get_inputs()}

    def run(*inputs: Tensor) -> list[Tensor]:
        feed = {name: inputs[position].cpu().contiguous().numpy() for name, position in positions.items()}
        return [torch.as_tensor(output) for output in session.run(None, feed)]

    return run


_IMPORTS = (f"{__name__}.cleanup", "onnxscript.function_libs.torch_lib.ops", "torch.onnx._internal.exporter._compat")
_OPENING = 'session = onnxruntime.InferenceSession("{path}")'
ONNX = Format("model.onnx", "ONNX Runtime", export, load, imports=pt2.PT2.imports + _IMPORTS, opening=_OPENING)

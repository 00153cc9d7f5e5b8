"""torch's TorchScript-based exporter, for the models that torch.export cannot capture.

Only it turns a Python `if` into an ONNX If, and torchvision's detectors have paths of their own for its tracer.
"""

import io
import math
from collections.abc import Callable
from typing import Any

import torch

from normopt import trees
from normopt.errors import ExportError
from normopt.formats import torchscript
from normopt.formats.axes import is_batch
from normopt.formats.base import Written
from normopt.formats.decisions import survey, traceable
from normopt.formats.subject import Runner, Subject
from normopt.graph.state import unchanged
from normopt.host.progress import log

_HIGHEST_OPSET = 20


def export(subject: Subject, opset: int, write: Callable[[Any, tuple[str, ...]], Runner]) -> Written | None:
    """None if it does no better. `write` finishes and saves a model with these open axes, and loads it."""
    try:
        decisions = survey(subject.flattened(), subject.example)
        module = torchscript.compile_source(subject) if decisions.on_values else traceable(subject.flattened())
        wanted, cause = subject.request.dynamic, None
        frozen = not decisions.on_values and decisions.places  # a trace keeps the outcome of each test on a size
        if frozen and wanted:
            raise ExportError(
                f"the {wanted[0]} cannot stay open: the model must be traced, and {frozen[0]} reads a size"
            )
        if decisions.has_fractions and wanted:
            raise ExportError(
                f"the {wanted[0]} cannot stay open: the model must be traced, and a trace computes a fraction of a "
                "size in 32 bits; write that with //, or leave out --dynamic"
            )
        if subject.other_batch and "batch" not in wanted:
            axes = ("batch", *wanted)
            if not frozen and subject.agrees(write(_convert(module, subject, axes, opset), axes), subject.other_batch):
                return Written.along(axes)
            cause = "the model must be traced, and the trace holds the path for one batch size"
        write(_convert(module, subject, wanted, opset), wanted)
        return Written.along(wanted, cause)
    except (ExportError, OSError):
        raise
    except Exception:
        log.debug("The TorchScript-based exporter failed too", exc_info=True)
        return None


def _resizes_inexactly(node: Any) -> bool:
    from onnxscript import ir

    if node.op_type != "Resize":
        return False
    if len(node.inputs) > 3 and node.inputs[3] is not None:  # it is given the sizes
        return node.attributes.get_string("mode", "nearest") == "nearest"
    scales = ir.convenience.get_const_tensor(node.inputs[2])
    return scales is None or not all(math.log2(scale).is_integer() for scale in scales.numpy())


def _convert(module: Any, subject: Subject, axes: tuple[str, ...], opset: int) -> Any:
    import onnx
    from onnxscript import ir

    names = [f"given_{n}" for n in range(len(subject.example))]
    axes = subject.axes.with_batches(axes)
    shapes = subject.axes.shapes(subject.example, {name: name for name in axes})
    open_axes = {
        name: {n: size for n, size in enumerate(shape) if size in axes}
        for name, shape in zip(names, shapes, strict=True)
    }
    file: Any = io.BytesIO()
    with torch.no_grad(), unchanged(module):
        scripted = [isinstance(part, torch.jit.ScriptModule) for part in module.modules()]
        if any(scripted) and not scripted[0]:  # the exporter's own tracer refuses scripted parts
            module = torch.jit.trace(module, trees.fresh(subject.example), strict=False, check_trace=False)
        torch.onnx.export(
            module, trees.fresh(subject.example), file, input_names=names, dynamic_axes=open_axes, dynamo=False,
            opset_version=min(opset, _HIGHEST_OPSET),
        )  # fmt: skip
    model = ir.from_proto(onnx.load_from_string(file.getvalue()))
    if (sides := [axis for axis in axes if not is_batch(axis)]) and any(
        map(_resizes_inexactly, model.graph.all_nodes())
    ):
        raise ExportError(
            f"the {sides[0]} cannot stay open: torch.export cannot capture the model, and the older exporter's "
            "resizing takes other pixels at some sizes; resize by a power of two, or leave the axis out of --dynamic"
        )
    for position, (name, x) in enumerate(zip(names, subject.example, strict=True)):
        if all(value.name != name for value in model.graph.inputs):  # it drops an input that nothing reads
            kind = ir.TensorType(ir.tensor(x).dtype)
            model.graph.inputs.insert(position, ir.Value(name=name, shape=ir.Shape(shapes[position]), type=kind))
    return model

"""What the passes that put in kernels share."""

import torch

from normopt import ops
from normopt.graph.edits import Edits
from normopt.graph.trace import Frame, Op, Refused, Value
from normopt.passes.base import Plan


def require_float32(plan: Plan, frames: list[Frame]) -> None:
    if plan.dtype != torch.float32 or any(value.device.type != "cpu" for frame in frames for value in frame.inputs):
        raise Refused("the kernel is for float32 on the CPU")


def require_float32_kernels(plan: Plan, frames: list[Frame]) -> None:
    if not ops.native_status().available:
        raise Refused("the bundled kernels are not built; see `normopt doctor`")
    require_float32(plan, frames)


def activation_name(op: Op) -> str | None:
    if op.name == "hardtanh" and (op.arg(1, "min_val"), op.arg(2, "max_val")) == (0, 6):
        return "relu6"
    if op.name == "gelu":
        return "gelu" if op.arg(1, "approximate", "none") == "none" else None
    return op.name if op.name in ("relu", "relu6", "silu", "hardswish") else None


def take_activation(edits: Edits, results: list[Value]) -> str | None:
    """If one activation module reads these results, and nothing else, plan to empty it and return its name."""
    if any(value.escape or len(value.readers) != 1 for value in results):
        return None
    readers = [value.readers[0] for value in results]
    op = readers[0]
    name = activation_name(op)
    if name is None or set(readers) != set(edits.recording.runs[op.slot]) or op.frame.method != "forward":
        return None
    try:
        edits.recording.require_changeable(op.frame.module)
    except Refused:
        return None
    if not edits.is_chain(op.frame.module, {op.position}):
        return None
    edits.replace(op, None)
    return name

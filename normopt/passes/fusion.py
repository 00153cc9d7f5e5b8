"""Find the activation that a layer can take over."""

from normopt.graph.edits import Edits
from normopt.graph.trace import Op, Refused, Value


def _activation_name(op: Op) -> str | None:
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
    name = _activation_name(op)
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

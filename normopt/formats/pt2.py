"""torch.export's archive. Its programs also feed the ONNX and StableHLO exporters."""

import io
import math
import operator
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from normopt.formats import capturing, devices, shifts
from normopt.formats.base import Format, Port, Signature, Written
from normopt.formats.dead_code import drop_dead_code
from normopt.formats.screening import screen_pt2
from normopt.formats.subject import Runner, Subject
from normopt.verification.compare import dtype_name


def capture(subject: Subject, dynamic_batch: bool) -> ExportedProgram:
    return capturing.capture(subject, ("batch",) if dynamic_batch else ()).program


def most_general(subject: Subject) -> tuple[ExportedProgram, Written]:
    """With the axes that were asked for open, and the batch too if the model allows it."""
    captured, written = capturing.most_general(subject, lambda captured: captured.program.module())
    return captured.program, written


def save(program: ExportedProgram, path: Path, metadata: dict[str, str] | None = None) -> None:
    """Through memory: torch's writer aborts the process if the disk fills up under it."""
    buffer = io.BytesIO()
    drop_dead_code(program.graph_module)
    shifts.respell_shifts(program.graph_module)
    torch.export.save(program, buffer, extra_files=metadata)
    path.write_bytes(buffer.getbuffer())


def _respell_rounding(program: ExportedProgram) -> None:
    """torch captures `math.ceil(size / stride)`, as in "same" padding, but cannot save it."""
    graph = program.graph
    for node in [node for node in graph.nodes if node.target in (math.ceil, math.floor)]:
        quotient: Any = node.args[0]
        size, divisor = quotient.args if quotient.target is operator.truediv else (None, None)
        if isinstance(size, torch.fx.Node) and isinstance(size.meta["val"], torch.SymInt) and type(divisor) is int:
            extra = divisor - 1 if node.target is math.ceil else 0
            with graph.inserting_before(node):
                raised = graph.call_function(operator.add, (size, extra))
            raised.meta = {**node.meta, "val": size.meta["val"] + extra}
            node.target, node.args = operator.floordiv, (raised, divisor)
            if not quotient.users:
                graph.erase_node(quotient)
    program.graph_module.recompile()


def export(subject: Subject, path: Path) -> Written:
    program, written = most_general(subject)
    _respell_rounding(program)
    if subject.request.any_device and devices.free_program(program):
        subject.captures.clear()  # the other formats have no use for that
    graphs = [module.graph for module in program.graph_module.modules() if isinstance(module, torch.fx.GraphModule)]
    traces = {node: node.meta.pop("stack_trace", None) for graph in graphs for node in graph.nodes}  # they hold paths
    save(program, path, subject.request.metadata)
    for node, trace in traces.items():  # the next format names lines by them
        node.meta["stack_trace"] = trace
    return written


def load(path: Path) -> Runner:
    screen_pt2(path)
    return torch.export.load(path).module()


def load_on(path: Path, device: torch.device) -> Runner:
    screen_pt2(path)
    return torch.export.load(path).module().to(device)


def signature(path: Path) -> Signature:
    screen_pt2(path)
    program = torch.export.load(path)
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}

    def ports(names: Iterable[Any]) -> list[Port]:
        return [
            Port(name, dtype_name(x.dtype), [size if isinstance(size, int) else str(size) for size in x.shape])
            for name in names
            if isinstance(name, str) and isinstance(x := values.get(name), torch.Tensor)
        ]

    return Signature(ports(program.graph_signature.user_inputs), ports(program.graph_signature.user_outputs))


_IMPORTS = ("torch.export._trace", "torch._export.serde.serialize", "torch.export.pt2_archive._package")
_OPENING = "import torch\nmodel = torch.export.load({path}).module()\noutputs = model({tensors})"
PT2 = Format("model.pt2", "PyTorch", export, load, imports=_IMPORTS, opening=_OPENING, load_on=load_on)

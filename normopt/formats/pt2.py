"""torch.export's archive. Its programs also feed the ONNX and StableHLO exporters."""

import copy
import io
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from normopt.formats import capturing, devices, shifts
from normopt.formats.base import Format, Port, Signature, Written
from normopt.formats.dead_code import drop_dead_code
from normopt.formats.screening import screen_pt2
from normopt.formats.sizes.graphs import add_checks, respell_rounding
from normopt.formats.subject import Runner, Subject
from normopt.verification.compare import dtype_name


def capture(subject: Subject, dynamic_batch: bool) -> ExportedProgram:
    return capturing.capture(subject, ("batch",) if dynamic_batch else ()).program


def save(program: ExportedProgram, path: Path, metadata: dict[str, str] | None = None) -> None:
    """Through memory: torch's writer aborts the process if the disk fills up under it."""
    buffer = io.BytesIO()
    drop_dead_code(program.graph_module)
    shifts.respell_shifts(program.graph_module)
    torch.export.save(program, buffer, extra_files=metadata)
    path.write_bytes(buffer.getbuffer())


def _finished(subject: Subject, captured: capturing.Captured) -> ExportedProgram:
    """A copy with its checks, which torch can save. The other formats go on from the capture."""
    program, module = captured.program, copy.deepcopy(captured.program.graph_module)
    for node, original in zip(module.graph.nodes, program.graph.nodes, strict=True):
        node.name = original.name  # a copy renames `input`
    if all(x.is_contiguous() for x in subject.example):
        _take_any_layout(module, program.graph_signature.user_inputs)
    add_checks(module, subject.axes.only(captured.sizes), captured.conditions)
    respell_rounding(module)
    for part in (part for part in module.modules() if isinstance(part, torch.fx.GraphModule)):
        for node in part.graph.nodes:
            node.meta.pop("stack_trace", None)  # it holds paths
    module.recompile()
    program = program._update(module, copy.deepcopy(program.graph_signature))
    if subject.request.any_device:
        devices.free_program(program)
    return program


def _take_any_layout(module: torch.fx.GraphModule, inputs: Iterable[Any]) -> None:
    """The graph's views were chosen for the example's strides. An input that the model writes to stays as it is."""
    body = next(node for node in module.graph.nodes if node.op != "placeholder")
    for x in (node for node in module.graph.find_nodes(op="placeholder") if node.name in inputs):
        written = any(getattr(getattr(user.target, "_schema", None), "is_mutable", False) for user in x.users)
        if x.meta["val"].dim() > 1 and not written and _has_views(module):
            with module.graph.inserting_before(body):
                packed = module.graph.call_function(torch.ops.aten.contiguous.default, (x,))
            packed.meta = {**body.meta, "val": x.meta["val"]}
            for user in [user for user in x.users if user is not packed and user.op != "output"]:
                user.replace_input_with(x, packed)


def _has_views(module: torch.fx.GraphModule) -> bool:
    aten = torch.ops.aten
    return any(
        node.target in (aten.view.default, aten.view_as.default, aten.as_strided.default) for node in module.graph.nodes
    )


def export(subject: Subject, path: Path) -> Written:
    captured, written = capturing.most_general(subject, lambda captured: captured.program.module())
    save(_finished(subject, captured), path, subject.request.metadata)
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

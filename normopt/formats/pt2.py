"""torch.export's archive. Its programs also feed the ONNX and StableHLO exporters."""

import io
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from normopt import trees
from normopt.formats.base import Format, Runner, Subject, Written
from normopt.formats.screening import screen_pt2
from normopt.graph.shapes import batch_size, is_batched, with_batch


def capture(subject: Subject, dynamic_batch: bool) -> ExportedProgram:
    if dynamic_batch not in subject.programs:
        example = trees.fresh(subject.example)
        shapes: Any = None
        if dynamic_batch:
            batch = batch_size(example)
            batched = [is_batched(x, batch) for x in example]
            example = with_batch(example, 2) if batch == 1 else example  # a size of 1 would become a constant
            shapes = torch.export.ShapesCollection()
            for x in (x for x, flag in zip(example, batched, strict=True) if flag):
                shapes[x] = {0: torch.export.Dim.DYNAMIC}
        with torch.no_grad():
            subject.programs[dynamic_batch] = torch.export.export(
                subject.module, example, dynamic_shapes=shapes, strict=False
            )
    return subject.programs[dynamic_batch]


def most_general(subject: Subject) -> tuple[ExportedProgram, Written]:
    """With a dynamic batch if the model allows one, and otherwise with the example's."""
    if subject.other_batch and not subject.value_branch and not subject.batch_branch:
        try:
            program = capture(subject, dynamic_batch=True)
            # torch.export assumes, without looking, that a batch of 1 takes the same path as any other.
            single = next((x for x in (subject.example, subject.other_batch) if batch_size(x) == 1), None)
            unbounded = all(size.upper > 2**15 and size.lower <= 2 for size in program.range_constraints.values())
            if unbounded and subject.agrees(program.module(), single or subject.other_batch):
                return program, Written(dynamic_batch=True)
        except Exception:
            pass
    return capture(subject, dynamic_batch=False), Written()


def save(program: ExportedProgram, path: Path) -> None:
    """Through memory: torch's writer aborts the process if the disk fills up under it."""
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    path.write_bytes(buffer.getbuffer())


def export(subject: Subject, path: Path) -> Written:
    program, written = most_general(subject)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds this machine's paths
    save(program, path)
    return written


def load(path: Path) -> Runner:
    screen_pt2(path)
    return torch.export.load(path).module()


_IMPORTS = ("torch.export._trace", "torch._export.serde.serialize", "torch.export.pt2_archive._package")
PT2 = Format("model.pt2", "PyTorch", export, load, imports=_IMPORTS)

"""TorchScript: traced, or compiled from source where the model branches on tensor values."""

import io
import warnings
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from normopt import trees
from normopt.formats.base import Format, Runner, Subject, Written
from normopt.formats.screening import screen_torchscript
from normopt.graph.shapes import batch_size, is_batched


def _require_shape(x: Tensor, shape: list[int]) -> Tensor:
    matches = x.dim() == len(shape)
    for axis in range(min(x.dim(), len(shape))):
        matches = matches and (shape[axis] < 0 or shape[axis] == x.size(axis))
    if not matches:
        raise ValueError(f"This file takes the shape {shape} (-1: any), not {list(x.shape)}. Convert again for it.")
    return x


class _Guarded(nn.Module):
    """A trace runs on any shape, even where it has frozen a size. This refuses the shapes that it gets wrong."""

    def __init__(self, model: nn.Module, shapes: list[list[int]]) -> None:
        super().__init__()
        self.model = model
        self.shapes = shapes
        self.require = torch.jit.script(_require_shape)

    def forward(self, *inputs: Tensor) -> Any:
        return self.model(*(self.require(x, shape) for x, shape in zip(inputs, self.shapes, strict=True)))


def _trace(module: nn.Module, example: tuple[Tensor, ...]) -> tuple[Any, bool]:
    """The trace, and whether it turned a size into a constant."""
    with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        traced = torch.jit.trace(module, trees.fresh(example), strict=False, check_trace=False)
    return traced, any(issubclass(warning.category, torch.jit.TracerWarning) for warning in caught)


def compile_source(subject: Subject) -> Any:
    return torch.jit.script(subject.without_layout())


def export(subject: Subject, path: Path) -> Written:
    if subject.value_branch:
        program = compile_source(subject)
        written = Written(subject.other_batch is not None, subject.other_resolution is not None)
    else:
        module = subject.module
        try:
            program, froze_size = _trace(module, subject.example)
        except RuntimeError:  # a TorchScript dict or list holds one type only
            module = subject.flattened()
            program, froze_size = _trace(module, subject.example)
        dynamic_batch = subject.agrees(program, subject.other_batch) and not subject.batch_branch
        written = Written(dynamic_batch, not froze_size and subject.agrees(program, subject.other_resolution))
        if not (written.dynamic_batch and written.any_resolution):
            written = Written(dynamic_batch)
            batch = batch_size(subject.example)
            shapes = [
                [-1, *x.shape[1:]] if dynamic_batch and is_batched(x, batch) else [*x.shape] for x in subject.example
            ]
            program, _ = _trace(_Guarded(module, shapes), subject.example)
    _save(program, path)
    return written


def _save(program: Any, path: Path) -> None:
    """Without the debug records, which hold this machine's paths and copies of the source files."""
    with zipfile.ZipFile(io.BytesIO(program.save_to_buffer())) as full, zipfile.ZipFile(path, "w") as lean:
        for entry in full.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                lean.writestr(entry.filename, full.read(entry), entry.compress_type)


def load(path: Path) -> Runner:
    screen_torchscript(path)
    return torch.jit.load(path)


TORCHSCRIPT = Format("model.torchscript.pt", "TorchScript", export, load)

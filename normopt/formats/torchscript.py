"""TorchScript: traced, or compiled from source where the model branches on tensor values."""

import io
import warnings
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from normopt import trees
from normopt.formats import capturing, devices
from normopt.formats.base import Format, Written
from normopt.formats.dead_code import drop_dead_calls
from normopt.formats.decisions import Decisions, survey
from normopt.formats.screening import screen_torchscript
from normopt.formats.subject import Runner, Subject
from normopt.graph.modules import duplicate
from normopt.graph.state import unchanged
from normopt.models import outputs


def _require_shape(x: Tensor, shape: list[int]) -> Tensor:
    matches = x.dim() == len(shape)
    for axis in range(min(x.dim(), len(shape))):
        matches = matches and (shape[axis] < 0 or shape[axis] == x.size(axis))
    if not matches:
        raise ValueError(f"This file takes the shape {shape} (-1: any), not {list(x.shape)}. Convert again for it.")
    return x


def _require_same(found: Tensor, frozen: list[float], where: str) -> Tensor:
    if not torch.equal(found.double().flatten().cpu(), torch.tensor(frozen, dtype=torch.float64)):
        raise ValueError(f"With this input, {where} takes another path than this file holds. Convert again for it.")
    return found


class _Guarded(nn.Module):
    """A trace runs on any shape, even where it has frozen a size. This refuses the inputs that it would get wrong."""

    def __init__(self, model: nn.Module, shapes: list[list[int]], harmless: Collection[str | None]) -> None:
        super().__init__()
        self.model = model
        self.shapes = shapes
        self.harmless = harmless
        self.require = torch.jit.script(_require_shape)
        self.require_same = torch.jit.script(_require_same)

    def forward(self, *inputs: Tensor) -> Any:
        inputs = tuple(self.require(x, shape) for x, shape in zip(inputs, self.shapes, strict=True))
        with Decisions(lambda x, outcome, where: where in self.harmless or self.require_same(x, outcome, where)):
            return self.model(*inputs)


class _Selecting(nn.Module):
    def __init__(self, model: nn.Module, names: tuple[str, ...]) -> None:
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs: Tensor) -> Any:
        return outputs.select(self.model(*inputs), self.names)


def _trace(module: nn.Module, example: tuple[Tensor, ...]) -> tuple[Any, bool]:
    """The trace, and whether torch warned that it turned something into a constant."""
    with torch.no_grad(), unchanged(module), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        traced = torch.jit.trace(module, trees.fresh(example), strict=False, check_trace=False)
    return traced, any(issubclass(warning.category, torch.jit.TracerWarning) for warning in caught)


def compile_source(subject: Subject) -> Any:
    module = subject.without_layout()
    if not (names := outputs.kept_by(module)):
        return torch.jit.script(module)
    # The compiler reads the source of the model's own `forward`, which returns every output.
    return _trace(_Selecting(torch.jit.script(module), names), subject.example)[0]


def export(subject: Subject, path: Path) -> Written:
    module = subject.module
    decisions = survey(subject.flattened(), subject.example)
    if decisions.on_values:
        try:
            program = compile_source(subject)
        except Exception as error:
            raise decisions.unexportable(error) from error
        written = Written(subject.other_batch is not None, subject.other_resolution is not None)
    else:
        try:
            program, warned = _trace(duplicate(module, share_tensors=True), subject.example)
        except RuntimeError:  # a TorchScript dict or list holds one type only
            module = subject.flattened()
            program, warned = _trace(duplicate(module, share_tensors=True), subject.example)
        written = Written(True, True)
        general = not (warned or decisions.places)
        if not (general and all(subject.agrees(program, x) for x in (subject.other_batch, subject.other_resolution))):
            program, written = _guarded(subject, module, decisions)
        if subject.request.any_device:
            devices.free_trace(program)
    if any(map(outputs.kept_by, module.modules())):
        drop_dead_calls(program.graph)
    _save(program, path, subject.request.metadata)
    return written


def _guarded(subject: Subject, module: nn.Module, decisions: Decisions) -> tuple[Any, Written]:
    """For the example's resolution, and any batch if that is right."""

    def trace(sizes: dict[str, int], harmless: Collection[str | None] = ()) -> Any:
        shapes = subject.axes.shapes(subject.example, sizes)
        return _trace(_Guarded(duplicate(module, share_tensors=True), shapes, harmless), subject.example)[0]

    if not subject.other_batch:
        return trace({}), Written()
    cause = "the trace holds the path for one batch size"
    try:
        program = trace({"batch": -1}, _harmless_places(subject) if decisions.places else ())
        larger = subject.axes.resized(subject.example, {"batch": 2 * subject.axes.sizes["batch"] + 1})
        if subject.agrees(program, subject.other_batch) and subject.agrees(program, larger):
            return program, Written(dynamic_batch=True)
    except capturing.NotOpen as error:
        cause = str(error)
    return trace({}), Written(fixed_batch=cause)


def _harmless_places(subject: Subject) -> set[str | None]:
    """Where the model tests its batch to no effect. Raises NotOpen if another test has one."""
    try:
        captured, _ = capturing.opened(subject, ("batch",), lambda captured: captured.program.module())
    except capturing.NotOpen:
        raise
    except Exception:
        return set()  # torch.export cannot tell, so every check stays in the trace
    return {condition.place for condition in captured.conditions.found if condition.decided}


def _save(program: Any, path: Path, metadata: dict[str, str]) -> None:
    """Without the debug records, which hold this machine's paths and copies of the source files."""
    buffer = io.BytesIO(program.save_to_buffer(_extra_files=metadata))
    with zipfile.ZipFile(buffer) as full, zipfile.ZipFile(path, "w") as lean:
        for entry in full.infolist():
            if not entry.filename.endswith(".debug_pkl"):
                lean.writestr(entry.filename, full.read(entry), entry.compress_type)


def load(path: Path, device: torch.device | None = None) -> Runner:
    screen_torchscript(path)
    return torch.jit.load(path, map_location=device)


_OPENING = "import torch\nmodel = torch.jit.load({path})\noutputs = model({tensors})"
TORCHSCRIPT = Format("model.torchscript.pt", "TorchScript", export, load, opening=_OPENING, load_on=load)

"""TorchScript: traced, or compiled from source where the model branches on tensor values."""

import contextlib
import dataclasses
import io
import itertools
import warnings
import zipfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from normopt import trees
from normopt.formats import capturing, devices
from normopt.formats.axes import Sizes, describe
from normopt.formats.base import Format, Written
from normopt.formats.dead_code import drop_dead_calls
from normopt.formats.decisions import Decisions, survey, traceable
from normopt.formats.screening import screen_torchscript
from normopt.formats.sizes.expressions import INFIX, Condition, evaluator, interpreter
from normopt.formats.subject import Runner, Subject
from normopt.graph.conversions import Scope, open_conversions
from normopt.graph.state import unchanged
from normopt.host.progress import log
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


_SPELLINGS = {
    **{name: f"{{}} {sign} {{}}" for name, sign in INFIX.items()},
    **{name: f"torch.{name}(float({{}}))" for name in ("floor", "ceil")},
    "where": "{1} if {0} else {2}", "not": "not {}", "trunc": "int({})", "sqrt": "torch.sqrt({})",
    "round": "int(round(float({})))", "min": "min({}, {})", "max": "max({}, {})", "abs": "abs({})",
    "float": "float({})",
}  # fmt: skip
_CHECKERS = itertools.count()  # TorchScript keeps one definition for each name of a class


def _checker(axes: list[dict[int, str]], conditions: Sequence[Condition]) -> Any:
    """A scripted module of the inputs that raises unless the conditions hold, and returns the first."""
    lines, sizes = [], dict[str, str]()

    def require(test: str, message: str) -> None:
        lines.extend([f"if not ({test}):", f"    raise ValueError({message!r})"])

    def step(name: str, *parts: str) -> str:
        lines.append(f"v{len(lines)} = {_SPELLINGS[name].format(*parts)}")
        return f"v{len(lines) - 1}"

    for n, own in enumerate(axes):
        for axis, name in own.items():
            if sizes.setdefault(name, size := f"x{n}.size({axis})") != size:
                require(f"{size} == {sizes[name]}", f"This file takes one {name} for all its inputs")
    lower = interpreter(lambda x: sizes[x] if isinstance(x, str) else f"({x!r})", step)
    for condition in conditions:
        require(lower(condition.test), condition.message())
    heading = f"def forward(self, {', '.join(f'x{n}' for n in range(len(axes)))}):"
    checker = type(f"Sizes{next(_CHECKERS)}", (torch.jit.ScriptModule,), {"__module__": __name__})()
    checker.define("\n    ".join([heading, *lines, "return x0\n"]))
    return checker


class _Guarded(nn.Module):
    """A trace runs on any shape, even where it has frozen a size. This refuses the inputs that it would get wrong."""

    def __init__(
        self, model: nn.Module, shapes: list[list[int]], scopes: Collection[Scope], check: Any, settled: Collection[Any]
    ) -> None:
        super().__init__()
        self.model = traceable(model)
        self.shapes, self.check = shapes, check
        self.require = torch.jit.script(_require_shape)
        self.watching = lambda: Decisions(torch.jit.script(_require_same), settled)
        self.converting = lambda decisions: open_conversions(scopes, decisions.is_size)

    def forward(self, *inputs: Tensor) -> Any:
        inputs = tuple(self.require(x, shape) for x, shape in zip(inputs, self.shapes, strict=True))
        inputs = (self.check(*inputs), *inputs[1:]) if self.check is not None else inputs
        with self.watching() as decisions, self.converting(decisions):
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
        written = _everywhere(subject, subject.other_batch is not None, subject.other_resolution is not None)
    else:
        try:
            program, warned = _trace(traceable(module), subject.example)
        except RuntimeError:  # a TorchScript dict or list holds one type only
            module = subject.flattened()
            program, warned = _trace(traceable(module), subject.example)
        written = _everywhere(subject, True, True)
        general = not (warned or decisions.places or decisions.has_fractions)
        if not (general and all(subject.agrees(program, x) for x in (subject.other_batch, subject.other_resolution))):
            program, written = _guarded(subject, module, decisions)
        if subject.request.any_device:
            devices.free_trace(program)
    if any(map(outputs.kept_by, module.modules())):
        drop_dead_calls(program.graph)
    _save(program, path, subject.request.metadata)
    return written


def _everywhere(subject: Subject, batch: bool, resolution: bool) -> Written:
    return Written(batch, resolution, open_depth=(resolution and "depth" in subject.axes.sizes) or None)


def _guarded(subject: Subject, module: nn.Module, decisions: Decisions) -> tuple[Any, Written]:
    """Open along the axes that were asked for, and the batch if that is right."""
    wanted, cause = subject.request.dynamic, None
    if decisions.has_fractions and not decisions.places and subject.other_resolution:
        with contextlib.suppress(capturing.NotOpen):
            return _open_trace(subject, module, decisions, tuple(a for a in subject.axes.sizes if "_" not in a))
    if subject.other_batch and "batch" not in wanted:
        try:
            return _open_trace(subject, module, decisions, ("batch", *wanted))
        except capturing.NotOpen as error:
            cause = error.cause
    program, written = _open_trace(subject, module, decisions, wanted)
    return program, dataclasses.replace(written, fixed_batch=cause)


def _open_trace(
    subject: Subject, module: nn.Module, decisions: Decisions, axes: tuple[str, ...]
) -> tuple[Any, Written]:
    """The model's tests on sizes are checked as in the other formats. Any other read must give what it gave here."""
    captured = None
    if axes and decisions.places:
        try:
            captured = capturing.capture(subject, axes)
        except capturing.NotOpen:
            raise
        except Exception:
            log.debug("torch.export cannot tell, so every read is checked", exc_info=True)
    names, inputs = subject.axes.with_batches(axes), subject.example
    shapes = subject.axes.shapes(inputs, dict.fromkeys(names, -1))
    check, settled, conditions = None, set(), captured.conditions if captured else ()
    if captured:
        check = _checker(subject.axes.only(names), conditions)
        settled = {decision.position for decision in captured.recorder.decisions}
        inputs = subject.axes.resized(inputs, captured.sizes) if settled else inputs  # on the most general path
    try:
        program = _trace(_Guarded(module, shapes, decisions.scopes.values() if axes else (), check, settled), inputs)[0]
    except Exception:  # the code needs a plain number after all
        program = _trace(_Guarded(module, shapes, (), check, settled), inputs)[0]
    points: list[Sizes] = [{name: subject.axes.sizes[name] for name in names}]
    points += [{"batch": size} for size in (1, 2 * subject.axes.sizes["batch"] + 1)] if "batch" in axes else []
    points += subject.axes.other_sizes(axes, subject.accepts) if set(axes) - {"batch"} else []
    for point in points if axes else ():
        at = evaluator({**subject.axes.sizes, **point})
        taken = all(at(condition.test) for condition in conditions) and subject.accepts(point)
        if taken and not subject.agrees(program, subject.axes.resized(subject.example, point)):
            known = {decision.place for decision in captured.recorder.decisions} if captured else set()
            where = next((place for place in decisions.places if place not in known), "the model")
            raise capturing.NotOpen(point, f"a trace freezes a size that {where} reads, and fails at {describe(point)}")
    return program, Written.along(axes, conditions=conditions)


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

"""Capture a model with torch.export, with as many axes open as it is right for."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram

from normopt import trees
from normopt.errors import ExportError
from normopt.formats.axes import Axes, Sizes, is_batch
from normopt.formats.base import Written
from normopt.formats.sizes import trial
from normopt.formats.sizes.exploring import Captured, NotOpen, Refused, explore
from normopt.formats.sizes.expressions import Condition, apply
from normopt.formats.sizes.formulas import general_shapes
from normopt.formats.sizes.grid import Grid
from normopt.formats.sizes.recorder import Recorder
from normopt.formats.subject import Runner, Subject
from normopt.formats.unscripting import unscripted
from normopt.graph.conversions import Scope, open_conversions
from normopt.graph.modules import duplicate
from normopt.graph.state import unchanged
from normopt.host.progress import log


class _Exporter:
    """Captures the path that the model takes at any given sizes."""

    def __init__(self, subject: Subject, sizes: Sizes) -> None:
        self.subject = subject
        self.names = subject.axes.only(sizes)
        self.inputs = subject.axes.resized(subject.example, sizes) if sizes else trees.fresh(subject.example)
        self.grid = Grid([sizes, {axis: subject.axes.sizes[axis] for axis in sizes}]) if sizes else None
        self.scopes: dict[int, Scope] = {}

    def __call__(self, sizes: Sizes) -> Captured:
        recorder = Recorder(sizes, self.names, self.grid)
        try:
            program = self.export(recorder)
        except Exception as error:
            raise Refused(recorder.decisions) from error
        numbers = [d.scope for d in recorder.decisions if d.scope is not None and not isinstance(d.answer, bool)]
        if fresh := {id(scope): scope for scope in numbers if id(scope) not in self.scopes}:
            self.scopes |= fresh
            try:
                return self(sizes)
            except Refused:  # the code needs a plain number after all
                log.debug("A size cannot stay symbolic", exc_info=True)
                self.scopes |= {key: {} for key in fresh}
        return Captured(program, sizes, recorder)

    def export(self, recorder: Recorder) -> ExportedProgram:
        shapes: Any = torch.export.ShapesCollection()
        for x, own in zip(self.inputs, self.names, strict=True):
            if own:
                shapes[x] = dict.fromkeys(own, torch.export.Dim.AUTO)
        module = unscripted(duplicate(self.subject.module, share_tensors=True))  # it may keep what it sees
        _forget_assignments(module)
        dynamic, conversions = shapes if recorder.sizes else None, open_conversions(self.scopes.values())
        with torch.no_grad(), unchanged(module), recorder.recording(module), conversions, general_shapes():
            return torch.export.export(module, self.inputs, dynamic_shapes=dynamic, strict=False)


def _forget_assignments(model: nn.Module) -> None:
    """torch 2.9 refuses a model that keeps a tensor in an attribute, as a cache of anchors does. Later ones undo it."""
    before: dict[nn.Module, dict[str, Any]] = {}

    def note(*_: Any) -> None:
        before.update({module: dict(vars(module)) for module in model.modules()})

    def undo(*_: Any) -> None:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)

    model.register_forward_pre_hook(note, prepend=True)
    model.register_forward_hook(undo)


def capture(subject: Subject, axes: tuple[str, ...]) -> Captured:
    """With the conditions under which it is the model. Raises NotOpen if one of these axes cannot stay open."""
    if axes not in subject.captures:
        try:
            subject.captures[axes] = _explored(subject, subject.axes.with_batches(axes))
        except NotOpen as error:
            if "batch_1" in subject.axes.sizes:  # the batch may yet stay open without the others
                subject.axes = Axes(subject.arguments)
                return capture(subject, axes)
            subject.captures[axes] = error
    if isinstance(found := subject.captures[axes], NotOpen):
        raise found
    return found


def _explored(subject: Subject, axes: tuple[str, ...]) -> Captured:
    first, export = one_path(subject, axes)
    return explore(subject, first, export) if axes else first


def one_path(subject: Subject, axes: tuple[str, ...]) -> tuple[Captured, Callable[[Sizes], Captured]]:
    """A first capture, and a function that captures the path for any other sizes.

    Not at the example's sizes: a size of 1 would become a constant, and so would what a model has cached.
    """
    example = {name: subject.axes.sizes[name] for name in axes}
    sizes = {name: size + is_batch(name) for name, size in example.items()}
    if not all(map(is_batch, axes)):
        sizes |= next(subject.axes.other_sizes(axes, subject.accepts), {})
    export = _Exporter(subject, {name: max(size, 2) for name, size in sizes.items()})
    try:
        return export(sizes), export
    except Refused as refusal:
        error = refusal.__cause__ or refusal
    if axes and not subject.accepts(sizes):
        with contextlib.suppress(Refused):
            return export(example), export
    raise error


def most_general(
    subject: Subject, build: Callable[[Captured], Runner], least: Sizes | None = None
) -> tuple[Captured, Written]:
    """Open along the axes that were asked for, and the batch if it can be. `build` makes the file to try."""
    wanted = subject.request.dynamic
    fixed_batch = None
    if "batch" not in wanted and subject.other_batch:
        try:
            return opened(subject, ("batch", *wanted), build, least)
        except OSError:
            raise
        except Exception as error:
            log.debug("The batch cannot stay open", exc_info=True)
            fixed_batch = getattr(error, "cause", None) or str(
                error if isinstance(error, ExportError) else subject.unexportable(error)
            )
    captured, written = opened(subject, wanted, build, least)
    return captured, dataclasses.replace(written, fixed_batch=fixed_batch)


def opened(
    subject: Subject, axes: tuple[str, ...], build: Callable[[Captured], Runner], least: Sizes | None = None
) -> tuple[Captured, Written]:
    """Raises NotOpen if one of these axes cannot stay open. The file that `build` made last is the one to keep.

    `least` has the sizes below which this format cannot go.
    """
    captured = capture(subject, axes)
    floors = [
        Condition(apply("ge", axis, size), None, True)
        for axis, size in (least or {}).items()
        if axis in axes and size > 1
    ]
    if floors:  # they stand for the conditions that only smaller sizes break
        grid = Grid([captured.sizes])
        large = grid.holds(floor.test for floor in floors)
        kept = [c for c in captured.conditions if grid(c.test).all() or not grid(c.test)[large].all()]
        captured = dataclasses.replace(captured, conditions=(*floors, *kept))
    captured.recorder.later.clear()
    runner = build(captured)
    if axes and (more := trial.runtime_conditions(subject, captured, runner)):
        captured = dataclasses.replace(captured, conditions=(*captured.conditions, *more))
        build(captured)
    return captured, Written.along(axes, conditions=captured.conditions)

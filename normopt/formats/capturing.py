"""Capture a model with torch.export, with as many axes open as it is right for."""

import math
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from normopt import trees
from normopt.errors import ExportError
from normopt.formats.axes import Sizes, describe
from normopt.formats.base import Written
from normopt.formats.conditions import Conditions, Witnesses, witnesses
from normopt.formats.places import is_model_code
from normopt.formats.subject import Runner, Subject
from normopt.formats.unscripting import unscripted
from normopt.graph.modules import duplicate
from normopt.graph.state import unchanged
from normopt.host.progress import log

_aten = torch.ops.aten
_COPIES = (_aten.contiguous.default, _aten.clone.default, _aten.alias.default)
_CHEAP_ELEMENTS = 2**18  # inputs this small are run even where the example is much smaller
_TINY = 32  # a file may refuse an image with a shorter side, as the price of an open resolution


class NotOpen(ExportError):
    """An axis cannot stay open."""


@dataclass(frozen=True)
class Captured:
    program: ExportedProgram
    sizes: Sizes  # of the open axes, as they were during the capture
    conditions: Conditions


def _export(subject: Subject, inputs: tuple[Tensor, ...], sizes: Sizes) -> Captured:
    names = [{axis: name for axis, name in own.items() if name in sizes} for own in subject.axes.names]
    shapes: Any = torch.export.ShapesCollection()
    for x, own in zip(inputs, names, strict=True):
        if own:
            shapes[x] = dict.fromkeys(own, torch.export.Dim.AUTO)
    module, conditions = duplicate(subject.module, share_tensors=True), Conditions()  # it may keep what it sees
    module = unscripted(module)
    if sizes:
        module.register_forward_pre_hook(lambda _, given: conditions.watch(given, names), prepend=True)
    _forget_assignments(module)
    with torch.no_grad(), unchanged(module):
        program = torch.export.export(module, inputs, dynamic_shapes=shapes if sizes else None, strict=False)
    return Captured(program, sizes, conditions)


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
    """Not at the example's sizes: a size of 1 would become a constant, and so would what a model has cached."""
    if axes not in subject.captures:
        sizes = {name: subject.axes.sizes[name] for name in axes}
        if set(axes) - {"batch"}:
            sizes |= next(subject.axes.other_sizes(axes, subject.accepts), {})
        if "batch" in axes:
            sizes["batch"] += 1
        inputs = subject.axes.resized(subject.example, sizes) if axes else trees.fresh(subject.example)
        subject.captures[axes] = _export(subject, inputs, sizes)
    return subject.captures[axes]


def most_general(subject: Subject, build: Callable[[Captured], Runner]) -> tuple[Captured, Written]:
    """Open along the axes that were asked for, and the batch if it can be. `build` makes the file to try."""
    wanted = subject.request.dynamic
    fixed_batch = None
    if "batch" not in wanted and subject.other_batch:
        try:
            return opened(subject, ("batch", *wanted), build)
        except OSError:
            raise
        except Exception as error:
            log.debug("The batch cannot stay open", exc_info=True)
            fixed_batch = str(error if isinstance(error, NotOpen) else subject.unexportable(error))
    captured, written = opened(subject, wanted, build)
    return captured, Written.along(written.open_axes(), fixed_batch)


def opened(subject: Subject, axes: tuple[str, ...], build: Callable[[Captured], Runner]) -> tuple[Captured, Written]:
    """Raises NotOpen if one of these axes cannot stay open."""
    captured = capture(subject, axes)
    program, conditions = captured.program, captured.conditions
    given = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")][-len(subject.example) :]
    for x, names in zip(given, subject.axes.names, strict=True):
        for name in (name for axis, name in names.items() if name in axes and _is_constant(x.shape[axis])):
            where = conditions.fixing(name, captured.sizes)
            raise NotOpen(f"the {name} cannot stay open: {where or 'the model'} makes it a constant")
    _lift_conditions(captured, [])
    runner = build(captured)
    if axes:
        _lift_conditions(captured, _Trial(subject, captured, runner).refusals())
    return captured, Written.along(axes)


def _is_constant(size: Any) -> bool:
    return isinstance(size, int) or size.node.expr.is_number


def _lift_conditions(captured: Captured, kept: list[Any]) -> None:
    """Make the program refuse only the sizes that break these guards."""
    from torch.utils._sympy.numbers import int_oo
    from torch.utils._sympy.value_ranges import ValueRanges

    program, guards = captured.program, captured.conditions
    for symbol in guards.symbols.keys() & program.range_constraints.keys():
        program.range_constraints[symbol] = ValueRanges(2, int_oo)  # which lets 1 through too
    every, guards[:] = list(guards), kept
    program._guards_code = program._update(program.graph_module, program.graph_signature)._guards_code if kept else []
    guards[:] = every


class _Trial:
    """Runs a file on the other side of each condition. Sizes that are too large to run are captured instead."""

    def __init__(self, subject: Subject, captured: Captured, runner: Runner) -> None:
        self.subject, self.captured, self.runner = subject, captured, runner
        try:
            self.slack = subject.slack(runner)
        except Exception as error:
            own = {name: subject.axes.sizes[name] for name in captured.sizes}
            raise NotOpen(
                f"the {' and '.join(own)} cannot stay open: the model takes another path at {describe(own)}"
            ) from error
        self.outcomes: dict[str, bool | None] = {}  # None where the model itself refuses the size

    def refusals(self) -> list[Any]:
        """The guards that stand for the model's own refusals. Raises if the file is wrong beyond another."""
        sizes, example = self.captured.sizes, self.subject.axes.sizes
        budget = max(4 * self.elements(example), 2 * self.elements(sizes), _CHEAP_ELEMENTS)
        found = witnesses(self.captured.conditions, sizes, lambda point: self.elements(point) <= budget)
        kept = [condition.guard for group in found if self.is_refusal(group) for condition in group.conditions]
        for axis in sizes:  # torch.export assumes, with no note, that a size of 1 is like any other
            point = {**{name: example[name] for name in sizes}, axis: 1}
            self.require(point, self.run, None)
        return kept

    def is_refusal(self, group: Witnesses) -> bool:
        where = group.conditions[0].place
        outcomes = [self.require(point, self.run, where) for point in group.cheap]
        for point in group.costly:
            outcomes.append(self.require(point, self.compare_paths, where))
            if outcomes[-1]:
                break
        return bool(outcomes) and not any(outcomes)

    def elements(self, sizes: Sizes) -> int:
        return max(map(math.prod, self.subject.axes.shapes(self.subject.example, sizes)))

    def require(self, point: Sizes, test: Callable[[Sizes], bool | None], where: str | None) -> bool | None:
        if (key := describe(point)) not in self.outcomes:
            self.outcomes[key] = test(point)
        if self.outcomes[key] is False:
            tried = self.captured.sizes, self.subject.axes.sizes
            changed = [name for name, size in point.items() if all(size != sizes[name] for sizes in tried)]
            axes = " and ".join(changed or point)
            raise NotOpen(f"the {axes} cannot stay open: {where or 'the model'} takes another path at {key}")
        return self.outcomes[key]

    def run(self, point: Sizes) -> bool | None:
        inputs = self.subject.axes.resized(self.subject.example, point)
        if (expected := self.subject.answer(inputs)) is None:
            return None
        try:
            return self.subject.distance(self.runner, inputs, expected) <= self.slack
        except Exception:
            return any(size < _TINY for name, size in point.items() if name != "batch")

    def compare_paths(self, point: Sizes) -> bool | None:
        from torch._subclasses.fake_tensor import FakeTensorMode

        example = self.subject.example
        with FakeTensorMode():
            shapes = zip(self.subject.axes.shapes(example, point), example, strict=True)
            inputs = tuple(torch.empty(shape, dtype=x.dtype, device=x.device) for shape, x in shapes)
        try:
            other = _export(self.subject, inputs, point).program
        except Exception as error:
            log.debug("No capture at %s", describe(point), exc_info=True)
            frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
            return None if is_model_code(frame) or isinstance(error, AssertionError) else False
        steps: dict[str, int] = {}
        return _steps(other, steps) == _steps(self.captured.program, steps)


def _steps(program: ExportedProgram, known: dict[str, int]) -> list[Any]:
    """What a program computes, apart from copies. Equal steps on equal arguments get one number from `known`."""
    labels: dict[fx.Node, Any] = {}
    steps = []
    for node in program.graph.nodes:
        if isinstance(value := node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool):
            labels[node] = str(value)
        elif node.target in _COPIES:
            labels[node] = labels[node.all_input_nodes[0]]
        else:
            text = repr((node.target, fx.node.map_arg((node.args, node.kwargs), lambda x: ("step", labels[x]))))
            labels[node] = known.setdefault(text, len(known))
            steps.append(labels[node])
    return steps

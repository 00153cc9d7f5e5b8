"""Compile a model for a file: with no call of torch left, and with the axes open that were asked for."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normopt import trees
from normopt.compiler import sizes
from normopt.compiler.effects import is_from_data
from normopt.compiler.opening import Compiled, compiled
from normopt.compiler.recording import Kernel, Unplannable
from normopt.compiler.steps.callback import Boundary
from normopt.compiler.tracing.tracer import trace
from normopt.compiler.views import View
from normopt.errors import ExportError
from normopt.formats.axes import Sizes, describe, is_batch
from normopt.formats.base import Written
from normopt.formats.sizes.exploring import NotOpen
from normopt.formats.sizes.expressions import Condition, Expression, apply
from normopt.formats.subject import Runner, Subject
from normopt.graph.modules import duplicate, float_dtype
from normopt.graph.state import unchanged
from normopt.host.progress import log
from normopt.verification.compare import dtype_name

_MOST_TRIALS = 8  # of the model, to see whether it takes a size that a condition refuses
_FAR = 32  # a side is open if it takes a size this far from the example's, which is more than a stride's remainder


class Opened(NamedTuple):
    compiled: Compiled
    outline: Any  # of the result
    conditions: list[sizes.Condition]

    def broken(self, point: Sizes) -> sizes.Condition | None:
        return next((condition for condition in self.conditions if not condition.holds(point)), None)


def most_general(subject: Subject, build: Callable[[Opened], Runner]) -> Written:
    """Open along the axes that were asked for, and the batch if it can be. `build` writes the file, and loads it."""
    if (dtype := float_dtype(subject.module)) not in (None, torch.float32) and not subject.is_rounded:
        raise ExportError(
            f"it takes a model in float32, and this one is in {dtype_name(dtype)}; "
            "convert it with --dtype float32, and for 16 bits add --precision bf16 or fp16"
        )
    wanted, fixed_batch = subject.request.dynamic, None
    if "batch" not in wanted and subject.other_batch:
        try:
            return _opened(subject, ("batch", *wanted), build)
        except NotOpen as error:
            fixed_batch = error.cause
    return dataclasses.replace(_opened(subject, wanted, build), fixed_batch=fixed_batch)


def _opened(subject: Subject, asked: tuple[str, ...], build: Callable[[Opened], Runner]) -> Written:
    example = {axis: subject.axes.sizes[axis] for axis in subject.axes.with_batches(asked)}
    try:
        opened = _compile(subject, example)
    except ExportError as error:
        log.debug("Compiling with these axes open failed: %s", asked, exc_info=True)
        if not example:
            raise
        _compile(subject, {})  # which raises if the axes are not to blame
        raise NotOpen([axis for axis in example if not is_batch(axis)] or example, f"then {error}") from error
    others = [_other_size(opened, example, axis) for axis in example]
    runner = build(opened)
    if not subject.is_rounded:  # a rounded file has the conditions of the exact one, which is checked first
        for point in {describe(point): point for point in (*others, _smallest(opened, example))}.values():
            if point != example and not subject.agrees(runner, subject.axes.resized(subject.example, point)):
                raise NotOpen([a for a in point if point[a] != example[a]], f"the file differs at {describe(point)}")
    return Written.along(example, conditions=_limits(subject, opened, example))


def _compile(subject: Subject, axes: Sizes) -> Opened:
    module, outlines = duplicate(subject.module, share_tensors=True), []  # it may keep what it sees

    def call(inputs: list[Tensor]) -> Any:
        output = module(*inputs)
        outlines.append(trees.map_tensors(lambda _: None, output))
        return [y.contiguous() for y in trees.tensors(output)]

    inputs, names = [x.contiguous() for x in subject.example], subject.axes.only(axes)
    try:
        try:
            with unchanged(module):
                recording = trace(call, inputs, names)
        except Unplannable:  # it may write to its input, as in `x /= 255`, and so need a copy
            with unchanged(module):
                recording = trace(lambda given: call([x.clone() for x in given]), inputs, names)
        outputs: Any = [View.constant(y) if isinstance(y, Tensor) else y for y in recording.outputs]
        found = compiled(dataclasses.replace(recording, outputs=outputs), subject.request.winograd, exact_masks=False)
    except Unplannable as error:
        part = "convert the part before that on its own, such as the backbone, or " * is_from_data(error)
        way_out = f"{part}use --format onnx, or normopt.load"
        raise ExportError(f"{error}, which a native file cannot hold; {way_out}") from error
    except Exception as error:
        raise subject.unexportable(error) from error
    _require_kernels(found)
    # The inputs' sizes are the axes themselves, whatever the conditions have tied those to.
    given = []
    for view, own, x in zip(recording.inputs, names, inputs, strict=True):
        shape = [recording.axes.sizes[own[n]] if n in own else size for n, size in enumerate(x.shape)]
        given.append(View.new(shape, x.dtype)._replace(buffer=view.buffer))
    found = found._replace(steps=[Boundary(writes=given), *found.steps[1:]])
    return Opened(found, outlines[0], list(recording.axes.conditions()))


def _require_kernels(found: Compiled) -> None:
    missing: dict[str, str | None] = {}
    for step in found.callbacks():
        function = step.op.function
        name = (
            function.reference.__name__ if isinstance(function, Kernel) else f"{function.namespace}.{function._opname}"
        )
        odd = dict.fromkeys(dtype_name(x.dtype) for x in step.reads if x.dtype is not torch.float32)
        missing.setdefault(name + (f" on {' and '.join(odd)}" if odd else ""), step.op.place)
    if missing:
        listed = [name + (f" ({place})" if place else "") for name, place in missing.items()]
        more = f", and {len(listed) - 3} more" if len(listed) > 3 else ""
        raise ExportError(
            f"the runtime has no kernel for this use of {', '.join(listed[:3])}{more}; "
            "do that step outside the model, or use --format onnx, or normopt.load"
        )


def _other_size(opened: Opened, example: Sizes, axis: str) -> Sizes:
    """One that the program takes. Raises NotOpen if it has none worth the name."""
    size = example[axis]
    first = size + (1 if is_batch(axis) else min(_FAR, size))
    sides = [name for name in example if not is_batch(name)] if not is_batch(axis) else [axis]
    for moved in [axis], sides:  # the image may have to stay square
        for other in range(first, 3 * size + 2 * _FAR):
            if not opened.broken(point := {**example, **{name: example[name] + other - size for name in moved}}):
                return point
    condition = opened.broken({**example, axis: 2 * size})
    raise NotOpen([axis], f"the program holds only where {condition.text() if condition else describe(example)}")


def _smallest(opened: Opened, example: Sizes) -> Sizes:
    """Where sizes of 1, and windows that are larger than the image, show."""
    point = dict(example)
    for axis, size in example.items():
        point[axis] = next(n for n in range(1, size + 1) if not opened.broken({**point, axis: n}))
    return point


def _nearby(subject: Subject, example: Sizes) -> Iterator[Sizes]:
    """First the sizes that the checks will try."""
    sides = [axis for axis in example if not is_batch(axis)]
    yield from subject.axes.other_sizes(sides, subject.accepts) if sides else ()
    for step in range(1, 2 * _FAR):
        for axis, size in example.items():
            yield from (
                {axis: other} for other in (size + step, size - step) if other > 0 and (axis in sides or step < 5)
            )


def _limits(subject: Subject, opened: Opened, example: Sizes) -> Iterator[Condition]:
    """The conditions that are seen to refuse a size which the model takes."""
    narrows: dict[sizes.Condition, bool] = {}
    for n, point in enumerate(_nearby(subject, example) if opened.conditions else ()):
        broken = opened.broken({**example, **point})
        if broken and not narrows.get(broken) and (n < 3 or (broken not in narrows and len(narrows) < _MOST_TRIALS)):
            narrows[broken] = subject.accepts(point)
    for test in (test for test, does in narrows.items() if does):
        sides = [_expression(test.left), _expression(test.right)]
        whole = apply("ge", *sides[::-1]) if test.relation == "le" else apply(test.relation, *sides)
        yield Condition(whole, test.place, True, test._replace(place=None).text())


def _expression(x: sizes.Int) -> Expression:
    if not isinstance(x, sizes.Size):
        return x

    def term(numbers: tuple[int, ...], factor: int) -> Expression:
        atoms = [x.axes.atoms[n] for n in numbers]
        factors = [apply(a.name, *map(_expression, a.arguments)) if a.arguments else a.name for a in atoms]
        return functools.reduce(functools.partial(apply, "mul"), [factor] * (factor != 1 or not atoms) + factors)  # type: ignore[operator]

    return functools.reduce(functools.partial(apply, "add"), [term(*pair) for pair in x.terms.items()])

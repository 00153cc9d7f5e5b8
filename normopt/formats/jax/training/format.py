"""Write the training program beside the one for inference, and check it."""

import contextlib
import dataclasses
import functools
import itertools
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from normopt import trees
from normopt.errors import ExportError, summary
from normopt.formats import capturing
from normopt.formats.axes import Axes
from normopt.formats.base import Written
from normopt.formats.jax import format as jax
from normopt.formats.jax.capturing import storable
from normopt.formats.jax.graph import TrainingProgram
from normopt.formats.jax.training import reference
from normopt.formats.jax.training.capturing import Step, describe, state_of
from normopt.formats.jax.training.checking import Comparison, Opened
from normopt.formats.jax.training.reference import CHILD
from normopt.formats.screening import refuse
from normopt.formats.subject import Request, Runner, Subject
from normopt.graph.calls import Inputs
from normopt.graph.modules import duplicate, float_dtype, seeded
from normopt.graph.state import unchanged
from normopt.verification.compare import Tolerance
from normopt.verification.verdict import Verdict

PATH = "jax/train.jax"
FILES = PATH, "jax/parameters.safetensors", "jax/buffers.safetensors"
_MOST_ITEMS = 8  # of a batch that is checked, if the program takes others
_TIGHT = 1e-3  # with a wider tolerance than this, the file's check could miss a fault
_FILE, _FLOAT64 = Opened("file"), Opened("float64", wide=True)


class _Subject(Subject):
    def slack(self, program: Runner) -> float:
        """Statistics of a few values round badly. A program that is wrong for a size is further off than this."""
        return max(super().slack(program), 0.05)


def _in_training(original: nn.Module) -> nn.Module:
    model = duplicate(original)
    model.train()  # which need not return it
    return model


def _resized(example: Inputs, **sizes: int) -> Inputs:
    return Axes(example).resized(example, sizes)


def _takes(model: nn.Module, inputs: Inputs) -> bool:
    try:
        with torch.no_grad(), seeded(), unchanged(model):
            Step(model, inputs, contextlib.nullcontext)(*trees.fresh(trees.tensors(inputs)))
    except Exception:
        return False
    return True


def open_file(folder: Path) -> list[list[int | str]]:
    """Screens it, and leaves it open for `check`. Returns the shapes of the model's inputs."""
    found = jax.worker.call(f"{CHILD}:open_file", _FILE.name, str((folder / PATH).parent.resolve()))
    if isinstance(found, str):
        raise refuse(folder / PATH, found)
    return found


def export(original: nn.Module, example: Inputs, request: Request, folder: Path) -> tuple[TrainingProgram, Written]:
    """Into the bundle's `jax/`."""
    jax.worker.start()
    model = _in_training(original)
    batch = Axes(example).sizes.get("batch")
    other = _resized(example, batch=3 if batch == 2 else 2) if batch else None
    other = other if other and _takes(model, other) else None
    example = other if other and batch == 1 and not _takes(model, example) else example  # as BatchNorm may not
    output = reference.require_pure(model, other or example)
    places = itertools.count()
    outputs = trees.map_tensors(lambda _: next(places), output)
    step = Step(model, example, functools.partial(reference.drawing, 0, float_dtype(model) or torch.float32))
    tensors, others = tuple(trees.tensors(example)), other and tuple(trees.tensors(other))
    subject = _Subject(step, tensors, others, None, "forward decides by a tensor's values", Request(request.dynamic))
    subject.module = subject.flattened()
    (folder / PATH).parent.mkdir(exist_ok=True)
    known, programs = jax.worker.call(f"{CHILD}:operators"), []

    def run(*inputs: Tensor) -> list[Tensor]:
        outcome = _FILE.run(model, inputs, 0)
        found = dict(trees.leaves(outcome.output))
        return [found[name] for name, _ in trees.leaves(outputs)] + [outcome.buffers[name] for name in step.names]

    def build(captured: capturing.Captured) -> Runner:
        program, constants = describe(captured.program, model, outputs, known)
        forward = dataclasses.replace(
            jax.with_open_sizes(program.program, subject, captured), precision=request.precision
        )
        jax.require_lowered(forward.graph, known)
        arrays = {name: jax.to_array(x) for name, x in constants.items()}
        programs.append(dataclasses.replace(program, program=forward, constants=arrays))
        if problem := jax.worker.call(f"{CHILD}:write", programs[-1], str((folder / PATH).parent.resolve())):
            raise ExportError(problem)
        open_file(folder)
        return run

    try:
        _, written = capturing.most_general(subject, build, jax.least_sides(subject))
    except (ExportError, OSError):
        raise
    except Exception as error:
        raise subject.unexportable(error) from error
    for file, state in zip(FILES[1:], state_of(model), strict=True):
        stored = {name: storable(name, x).clone() for name, x in state.items()}
        (folder / file).write_bytes(safetensors.torch.save(stored))
    return programs[-1], written


def batches(original: nn.Module, example: Inputs, axes: list[str]) -> list[Inputs]:
    """To check on: the example, and then one that differs along each open axis."""
    model, first = _in_training(original), example
    batch = Axes(example).sizes.get("batch", 0)
    if ("batch" in axes and batch > _MOST_ITEMS) or (batch == 1 and not _takes(model, example)):
        first = _resized(example, batch=2)
    other = {"batch": 3 if Axes(first).sizes["batch"] != 3 else 2} if "batch" in axes else {}
    if sides := [axis for axis in axes if axis != "batch"]:
        other |= next(Axes(first).other_sizes(sides, lambda size: _takes(model, _resized(first, **size))), {})
    return [first, second] if other and _takes(model, second := _resized(first, **other)) else [first]


def check(
    original: nn.Module,
    batches: list[Inputs],
    folder: Path,
    precision: str | None,
    tolerance: Tolerance,
    program: TrainingProgram | None = None,
) -> tuple[Verdict, Verdict | None]:
    """On the file; and on `program` in float64, if that is given and the first could miss a fault."""
    model, found, exact = _in_training(original), [], None
    try:
        for file, state in zip(FILES[1:], state_of(model), strict=True):
            stored = safetensors.torch.load_file(folder / file)
            for name in sorted(stored.keys() | state.keys()):
                if not (name in stored and name in state and _equal(stored[name], storable(name, state[name]))):
                    return Verdict.failure(f"{file} does not hold the original's {name}"), None
        for key, inputs in enumerate(batches):
            comparison = Comparison(model, inputs, key, precision)
            found += comparison.differences(_FILE, tolerance)
            if not Verdict.of(found):
                break
            if program and exact is None and any(difference.tolerance > _TIGHT for difference in found):
                jax.worker.call(f"{CHILD}:open_float64", _FLOAT64.name, program)
                exact = Verdict.of(comparison.differences(_FLOAT64, tolerance))
    except OSError:
        raise
    except Exception as error:
        return Verdict.failure(f"a training step fails: {summary(error)}"), None
    finally:
        jax.worker.call(f"{CHILD}:close")
    return Verdict.of(found), exact


def _equal(a: Tensor, b: Any) -> bool:
    return a.dtype == b.dtype and torch.equal(a.nan_to_num(), b.nan_to_num())

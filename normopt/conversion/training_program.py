"""Add the training program to a bundle, and check one that is there."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

from torch import Tensor, nn

from normopt import trees
from normopt.errors import CheckFailed, ExportError, summary
from normopt.formats.axes import Axes
from normopt.formats.base import Port
from normopt.formats.jax.format import JAX
from normopt.formats.jax.graph import TrainingProgram
from normopt.formats.jax.training import format as training
from normopt.formats.subject import Request, input_names
from normopt.graph.calls import Inputs
from normopt.host.progress import log, quiet, step
from normopt.report.records import FileReport, Report
from normopt.verification.compare import LOOSEST_DEFAULT, Tolerance, dtype_name
from normopt.verification.verdict import Verdict

_WAY_OUT = "To train the module under torch-xla instead, convert with --format pt2, and call normopt.load on that."


def is_in(files: Collection[str]) -> bool:
    return all(name in files for name in training.FILES)


def add(
    original: nn.Module, example: Inputs, request: Request, tolerance: Tolerance, folder: Path, report: Report
) -> str | None:
    """Returns why it could not be written, if so."""
    try:
        with step(f"Exporting {training.PATH}", report.seconds), quiet():
            program, written = training.export(original, example, request, folder)
    except OSError:
        raise
    except Exception as error:
        log.debug("%s failed", training.PATH, exc_info=True)
        for name in training.FILES:
            (folder / name).unlink(missing_ok=True)
        cause = str(error) if isinstance(error, ExportError) else f"the exporter fails ({summary(error)})"
        return f"{training.PATH} was not written: {cause}. {_WAY_OUT}"
    check(original, example, request.precision, tolerance, folder, report, program)
    if not report.passed:
        report.notices.append(_WAY_OUT)
    if written.fixed_batch:
        report.notices.append(f"{training.PATH} takes only one batch size: {written.fixed_batch}.")
    if written.limits:
        report.notices.append(f"{training.PATH} raises unless {'; '.join(c.text() for c in written.limits)}.")
    if frozen := sorted(program.frozen):
        names = frozen[0] + f" and {len(frozen) - 1} more" * (len(frozen) > 1)
        report.notices.append(
            f"{training.PATH} gives a gradient of zero to what is frozen: {names}. Keep weight decay away from that."
        )
    if request.pixels:
        report.notices.append(f"{training.PATH} takes the model's own inputs: it holds no preprocessing.")
    return None


def check(
    original: nn.Module | None,
    example: Inputs,
    precision: str | None,
    tolerance: Tolerance,
    folder: Path,
    report: Report,
    program: TrainingProgram | None = None,
) -> None:
    """Without the original, the file can only be screened."""
    size = sum((folder / name).stat().st_size for name in training.FILES)
    file = FileReport("jax", training.PATH, JAX.runtime, size, precision=precision)
    with step(f"Checking {training.PATH} on {JAX.runtime}", report.seconds), quiet():
        try:
            shapes = training.open_file(folder)
        except (CheckFailed, ExportError) as error:
            failure = Verdict.failure(f"{JAX.runtime} does not load it: {str(error).rstrip('.')}")
            report.training = dataclasses.replace(file, verdict=failure)
            return
        if original is None:
            report.notices.append(f"{training.PATH} is intact, but its gradients are only checked with --model.")
            return
        axes = [axis for axis in Axes(example).sizes if any(axis in shape for shape in shapes)]
        batches = training.batches(original, example, axes)
        verdict, exact = training.check(original, batches, folder, precision, tolerance, program)
    tensors: list[Tensor] = trees.tensors(batches[0])
    ports = zip(input_names(example), tensors, shapes, strict=True)
    report.training = dataclasses.replace(
        file,
        verdict=verdict,
        dynamic_batch="batch" in axes,
        any_resolution={"height", "width"} <= {*axes},
        open_axes=axes,
        inputs=[Port(name, dtype_name(x.dtype), shape) for name, x, shape in ports],
        example_shapes=[list(x.shape) for x in tensors],
        second_runtime=None if exact is None else f"{JAX.runtime} in float64",
        second_verdict=exact,
    )
    if verdict and exact is None and any(found.tolerance > LOOSEST_DEFAULT for found in verdict.outputs):
        report.notices.append(
            f"The original's own gradients are so imprecise on these inputs that the check of {training.PATH} shows "
            "little. Its conversion has also checked it in float64."
        )

"""Run exported files against the original's answers. Publishing and `normopt verify` make the same checks."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from normopt import trees
from normopt.backends import BACKENDS
from normopt.backends.base import Runner, Written
from normopt.errors import CheckFailed, summary
from normopt.graph.shapes import batch_size
from normopt.models.data import UserInputs
from normopt.progress import quiet, step
from normopt.report.records import FileReport, Report
from normopt.verification.compare import Expected, Tolerance
from normopt.verification.dataset import check_stream
from normopt.verification.judge import differences
from normopt.verification.reference import Reference
from normopt.verification.verdict import Verdict

_STREAM_BATCH = 4


def _on_tensors(runner: Runner, *inputs: Any) -> Any:
    with quiet():
        return runner(*trees.tensors(inputs))


def open_export(folder: Path, format: str) -> Callable[..., Any]:
    """The file as a function of the model's own arguments."""
    backend = BACKENDS[format]
    with quiet():
        return functools.partial(_on_tensors, backend.load(folder / backend.path))


def check_export(
    folder: Path, format: str, written: Written, probes: dict[str, Expected], tolerance: Tolerance
) -> FileReport:
    """Load the file on its runtime, and run each probe whose shape it takes."""
    backend = BACKENDS[format]
    taken = {"example": True, "batch": written.dynamic_batch, "resolution": written.any_resolution}
    try:
        runner = open_export(folder, format)
    except Exception as error:
        cause = str(error) if isinstance(error, CheckFailed) else summary(error)
        verdict = Verdict.failure(f"{backend.runtime} does not load it: {cause.rstrip('.')}")
    else:
        chosen = [probe for kind, probe in probes.items() if taken.get(kind)]
        verdict = Verdict.of(differences(runner, chosen, tolerance, by_order=True))
    parts = (*folder.glob(f"{backend.path}*"), *folder.glob(f"{backend.path}/**/*"))
    size = sum(path.stat().st_size for path in parts if path.is_file())
    return FileReport(format, backend.path, backend.runtime, size, **vars(written), verdict=verdict)


def check_user_inputs(
    report: Report,
    folder: Path,
    reference: Reference,
    module: Callable[..., Any],
    probes: dict[str, Expected],
    inputs: UserInputs,
    tolerance: Tolerance,
) -> None:
    """Add to the report how the module, and each file that has passed so far, does on the user's inputs."""
    files = [file for file in report.files if file.verdict]
    with step("Checking your inputs", report.seconds):
        candidates = {"module": module} | {file.path: open_export(folder, file.format) for file in files}
        flexible = "batch" in probes and all(file.dynamic_batch for file in files)
        size = _STREAM_BATCH if flexible else batch_size(probes["example"].inputs) or 1
        report.inputs = check_stream(reference, candidates, inputs.batches(size, fill=not flexible), tolerance)
    report.notices += inputs.notices()

"""Choose the formats, and run exported files against the original's answers."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from normopt import trees
from normopt.conversion.options import Options
from normopt.errors import BackendMissing, CheckFailed, summary
from normopt.formats import FORMATS
from normopt.formats.base import Runner, Written
from normopt.graph.shapes import batch_size
from normopt.host.progress import quiet, step
from normopt.models.data import UserInputs
from normopt.models.loading import LoadedModel
from normopt.report.records import FileReport, Report
from normopt.targets.base import Candidate
from normopt.verification.compare import Expected, InOrder, Tolerance
from normopt.verification.dataset import check_stream
from normopt.verification.judge import differences
from normopt.verification.verdict import Verdict

_STREAM_BATCH = 4


def resolve_formats(options: Options) -> tuple[list[str], list[str]]:
    """The formats to write, and notices about default ones that are left out. One that is asked for must be there."""
    names = options.make_target().formats if options.formats is None else options.formats
    absent = {name: cause for name in names if (cause := FORMATS[name].missing())}
    for name, cause in absent.items() if options.formats is not None else ():
        raise BackendMissing(f"Cannot write {name}: {cause}.")
    notices = [f"{name} is left out: {cause}." for name, cause in absent.items()]
    return [name for name in names if name not in absent], notices


def user_inputs(loaded: LoadedModel, options: Options) -> UserInputs | None:
    return None if options.inputs is None else UserInputs(options.inputs, loaded.example, loaded.preprocessing)


def _on_tensors(runner: Runner, *inputs: Any) -> Any:
    with quiet():
        return InOrder(trees.tensors(runner(*trees.tensors(inputs))))


def open_export(folder: Path, name: str) -> Callable[..., Any]:
    """The file as a function of the model's own arguments."""
    format = FORMATS[name]
    with quiet():
        return functools.partial(_on_tensors, format.load(folder / format.path))


def check_export(
    folder: Path, name: str, written: Written, probes: dict[str, Expected], tolerance: Tolerance
) -> FileReport:
    """Load the file on its runtime, and run each probe whose shape it takes."""
    format = FORMATS[name]
    taken = {"example": True, "batch": written.dynamic_batch, "resolution": written.any_resolution}
    try:
        runner = open_export(folder, name)
    except Exception as error:
        cause = str(error) if isinstance(error, CheckFailed) else summary(error)
        verdict = Verdict.failure(f"{format.runtime} does not load it: {cause.rstrip('.')}")
    else:
        chosen = [probe for kind, probe in probes.items() if taken.get(kind)]
        verdict = Verdict.of(differences(runner, chosen, tolerance))
    parts = (*folder.glob(f"{format.path}*"), *folder.glob(f"{format.path}/**/*"))
    size = sum(path.stat().st_size for path in parts if path.is_file())
    return FileReport(name, format.path, format.runtime, size, **vars(written), verdict=verdict)


def check_user_inputs(candidate: Candidate, folder: Path, inputs: UserInputs, report: Report) -> None:
    """Add to the report how the module, and each file that has passed so far, does on the user's inputs."""
    files, probes = [file for file in report.files if file.verdict], candidate.probes
    with step("Checking your inputs", report.seconds):
        candidates = {"module": candidate.model} | {file.path: open_export(folder, file.format) for file in files}
        flexible = "batch" in probes and all(file.dynamic_batch for file in files)
        size = _STREAM_BATCH if flexible else batch_size(probes["example"].inputs) or 1
        batches = inputs.batches(size, fill=not flexible)
        report.inputs = check_stream(candidate.reference, candidates, batches, candidate.tolerance)
    report.notices += inputs.notices()

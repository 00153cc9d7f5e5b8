"""Convert one entry and check it, in this process."""

import contextlib
import dataclasses
import importlib
import math
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from normopt.bench.bundles import module_speedup, time_bundle
from normopt.conversion.exports import resolve_formats
from normopt.conversion.pipeline import convert_loaded, load_named
from normopt.conversion.reopening import load
from normopt.errors import CheckFailed, ExportError, NormoptError, summary
from normopt.formats import FORMATS
from normopt.gate.entry import Entry
from normopt.gate.fingerprints import path_digest
from normopt.gate.outcome import Failure, Outcome
from normopt.gate.scores import ACCURACY, METRIC
from normopt.gate.scoring import LabelledInputs, checkpoint_scores, metric_scores
from normopt.host.progress import step
from normopt.models import checkpoint_files, sources
from normopt.report.records import PassReport, Report

_TIMING_SECONDS = 3.0


def preload(entry: Entry) -> None:
    """Import what the entry's exporters would, so that each forked process finds it there. Starts no thread."""
    for module in (module for name in resolve_formats(entry)[0] for module in FORMATS[name].imports):
        with contextlib.suppress(Exception):  # only time is lost: the exporter reports what it really lacks
            importlib.import_module(module)


def unchecked(entry: Entry) -> list[str]:
    """The checks that this install cannot make. Raises if the entry asks for one of them by name."""
    return [*resolve_formats(entry)[1], *filter(None, [entry.make_target().unchecked()])]


def check(entry: Entry, scratch: Path) -> Outcome:
    outcome = Outcome()
    try:
        _check(entry, scratch / "bundle", outcome)
    except NormoptError as error:
        if error.report is not None:
            _record(entry, error.report, outcome)
        causes = error.report.failures() if error.report is not None else []
        outcome.failures.append(Failure(_kind(error), " ".join(causes) or str(error)))
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        outcome.failures.append(Failure("memory" if isinstance(error, MemoryError) else "error", summary(error)))
    return outcome


def _check(entry: Entry, bundle: Path, outcome: Outcome) -> None:
    options, target = entry.for_conversion(), entry.make_target()
    with step("Loading the model"), _noting_sources(entry, outcome):
        loaded = load_named(entry.model, options)
    labelled, outcome.doubt = LabelledInputs.find(entry, loaded)
    result = convert_loaded(loaded, dataclasses.replace(options, strict=target.audited and not target.unchecked()))
    _record(entry, result.report, outcome)
    dtype = getattr(torch, result.report.dtype)
    if entry.metric and METRIC not in outcome.scores:
        outcome.scores |= checkpoint_scores(entry, loaded)
    if labelled:
        outcome.scores[ACCURACY] = labelled.score(result.model.eval(), dtype)
    # Naming the formats makes each one required, also where `convert` would settle for a notice.
    formats, _ = resolve_formats(entry)
    if entry.min_speedup and not target.served:
        outcome.speedup = module_speedup(
            loaded.module, result.model, loaded.example, dtype, entry.train, _TIMING_SECONDS
        )
    if formats or entry.inputs or entry.load_bundle:
        result.save(bundle, formats, inputs=entry.inputs)
        _record(entry, result.report, outcome)
    # A float32 file has just been held to the module's answers, but each runtime rounds a lower precision its own way.
    if labelled and formats and entry.narrows():
        outcome.scores[ACCURACY] = labelled.with_files(outcome.scores[ACCURACY], bundle)
    architecture = loaded.module if result.report.source == "code" else None
    del loaded, result, labelled
    if entry.load_bundle:
        try:
            with step("Loading the bundle again"):
                load(bundle, architecture)
        except NormoptError as error:
            outcome.failures.append(Failure("reload", str(error).replace(str(bundle), "the bundle")))
    if entry.min_speedup and not outcome.failures:
        name, speedup = "module's training step" if entry.train else "module", outcome.speedup
        if speedup is None:
            rows = time_bundle(bundle, architecture, outcome.input_shapes[0][0], None, _TIMING_SECONDS).rows
            name, speedup = next((row.name, row.speedup) for row in rows if row.format == target.served)
            outcome.speedup = speedup
        if speedup < entry.min_speedup:
            message = f"{name} runs at {speedup:.2f}x the original's speed, and min_speedup is {entry.min_speedup:g}."
            outcome.failures.append(Failure("speed", message))


@contextlib.contextmanager
def _noting_sources(entry: Entry, outcome: Outcome) -> Iterator[None]:
    """Keep checksums of the entry's files, and of the modules that building the user's own model imports."""
    prefix, _, place = entry.model.partition(":")
    paths = [
        entry.checkpoint,
        entry.inputs,
        entry.calibration,
        entry.labels,
        place if prefix in ("local-dir", "transformers") and Path(place).is_dir() else None,
    ]
    if sources.parse(entry.model).kind in ("file", "transformers") and Path(entry.model).exists():
        paths.append(entry.model)
    known = set(sys.modules)
    yield
    paths += map(str, checkpoint_files.files_of(Path(entry.checkpoint))) if entry.checkpoint else ()
    paths += map(str, Path(entry.checkpoint).parent.glob("adapter_*")) if entry.checkpoint else ()
    if sources.parse(entry.model).kind == "code":
        paths += [getattr(module, "__file__", None) for name, module in list(sys.modules.items()) if name not in known]
    outcome.sources = {path: path_digest(Path(path)) for path in paths if isinstance(path, str) and path}


def _record(entry: Entry, report: Report, outcome: Outcome) -> None:
    outcome.rewrites = {}
    for done in report.passes:  # a recipe may run a pass twice
        outcome.rewrites[done.name] = outcome.rewrites.get(done.name, 0) + len(done.matches)
    outcome.refusals = {done.name: _reasons(done) for done in report.passes if done.refusals}
    outcome.calls_before = {kind: before for kind, before, _ in report.calls()}
    outcome.calls_after = {kind: after for kind, _, after in report.calls()}
    verdicts = {"module": report.verdict} | {file.format: file.verdict for file in report.files}
    outcome.errors = {name: verdict.error for name, verdict in verdicts.items() if verdict and verdict.error < math.inf}
    outcome.input_shapes, outcome.notices = report.input_shapes, list(report.notices)
    outcome.scores |= metric_scores(entry, report)
    made_up = "" if entry.inputs or entry.calibration else " (made up)"
    for row in report.accuracies():
        snr = "" if row.snr_db is None else f"; SNR {row.snr_db:.1f} dB"
        outcome.precision[row.candidate] = f"{entry.precision} {row.outcome()}{made_up}{snr}"
    if report.rounding:
        outcome.precision["bf16 products"] = report.rounding.text()


def _reasons(done: PassReport) -> str:
    groups = list(done.refusals_by_reason().items())[:3]
    return "; ".join(f"{len(modules)} because {reason} (first at '{modules[0]}')" for reason, modules in groups)


def _kind(error: NormoptError) -> str:
    report: Report | None = error.report
    if isinstance(error, ExportError):
        return "export"
    if not isinstance(error, CheckFailed):
        return "input"
    if report is None:
        return "pass"
    if report.audit and report.problems:
        return "fallback"
    if any(file.verdict is not None and not file.verdict.outputs for file in report.files):
        return "reload"
    return "numerics"

"""Give a checked float32 conversion a lower precision, as far as the budget allows: its module, and then its files."""

import contextlib
import dataclasses
import functools
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normopt.bundle.rounding import Rounding
from normopt.conversion import tuning
from normopt.conversion.exports import described, open_export, probes_taken, size_of
from normopt.conversion.options import Options, PathLike
from normopt.conversion.rewrite import Rewritten
from normopt.errors import CheckFailed, summary
from normopt.formats import FORMATS
from normopt.formats.base import Written
from normopt.formats.numbers import Rounded
from normopt.formats.subject import Subject
from normopt.graph.calls import split
from normopt.graph.modules import seeded, snapshot
from normopt.graph.shapes import batch_size
from normopt.graph.state import unchanged
from normopt.host.progress import step
from normopt.models.loading import LoadedModel
from normopt.precision.data import Data
from normopt.precision.sites import Narrow, Scheme, find_sites
from normopt.precision.spending import Kept, Trial, spend
from normopt.precision.study import Study
from normopt.replay import coverage
from normopt.replay.trial import replaying
from normopt.report.precision import Gain, Layer, Precision
from normopt.report.records import FileReport, Report
from normopt.targets.base import Candidate
from normopt.verification.accuracy import Accuracy, decibels
from normopt.verification.budget import Budget, drift_allowed
from normopt.verification.compare import Expected

_BATCH = 2
_LEAST_SHARE = 0.1  # of the multiplications: with less, the result does not deserve the precision's name
_LEAST_GAIN = 1.05
_FOR_BUDGET = "the budget needs it"
_GATES = "it works on pooled values, where rounding gains no time"


class Narrowing:
    """`exact` stays the float32 model, from which the files are written."""

    def __init__(
        self, loaded: LoadedModel, options: Options, rewritten: Rewritten, candidate: Candidate, data: Data | None
    ) -> None:
        assert options.precision
        self._loaded, self._options, self._rewritten, self._candidate = loaded, options, rewritten, candidate
        self._precision, self._budget = options.precision, Budget(options.min_agreement, options.min_snr)
        probes = candidate.probes
        noise = [probes[kind].inputs for kind in ("example", "batch") if kind in probes]
        self._data = data or Data.made_up(loaded, self._precision, noise)
        self._batch = _BATCH if "batch" in probes else batch_size(loaded.example) or 1
        self.exact = snapshot(rewritten.model)
        sites, refusals = find_sites(rewritten.recording())
        if not options.make_target().narrows_gates:
            refusals |= {path: _GATES for path, site in sites.items() if site.gates}
        twins: dict[str, Any] = dict(self.exact.named_modules(remove_duplicate=False))
        sites = {path: site._replace(layer=twins[path]) for path, site in sites.items() if path not in refusals}
        self._study = Study(self.exact, sites, self._precision, self._data.calibration, self._batch)
        self._study.refusals |= refusals
        self._slower: dict[str, str] = {}

    def narrow_module(self, report: Report) -> Candidate:
        """Swap the layers of the converted model. Raises CheckFailed if no choice of them meets the budget."""
        study, data, budget = self._study, self._data, self._budget
        calibrated = len(data.calibration) if self._precision == "int8" else 0
        limits = budget.min_agreement, budget.min_snr
        report.precision = Precision(self._precision, budget.text(), *limits, calibrated, data.origin)
        report.notices += data.notices
        with step("Calibrating", report.seconds):
            study.calibrate()
        if not study.scheme:
            cause = next((f"{path}: {reason}" for path, reason in study.refusals.items()), "it has none")
            self._fail(
                report, f"No convolution or linear layer can be {self._precision} ({cause}). Leave out --precision."
            )
        with step("Measuring each layer's sensitivity", report.seconds):
            self._noises = study.noises(data.judged)
        with step("Meeting the budget", report.seconds):
            measure = functools.partial(self._measure_module, data)
            self._slower = self._slower_layers()
            self._best = best = self._spend(frozenset(self._slower), measure, lambda: self._noises)
        report.precision.layers = self._layers(best.kept)
        self._record(best, report)
        scheme = self._without(best.kept)
        with step("Swapping the layers", report.seconds):
            self.applied = Narrow(self._precision, scheme)
            report.passes = [*report.passes, self._rewritten.amend(self.applied)]
            model, probes = self._candidate.model, self._candidate.probes.values()
            self._drift = drift_allowed(model, probes, best.accuracy)
        before, after = (sum(x.nbytes for x in (*m.parameters(), *m.buffers())) for m in (self.exact, model))
        speedup = self._time_module(report)
        if report.coverage:
            with self._running(model), unchanged(model), torch.no_grad(), seeded():
                report.coverage = coverage.measure(model, self._loaded.example)
        report.precision.gains = [Gain("module", len(scheme), study.share(scheme), before, after, speedup)]
        report.shortfall = report.shortfall if report.shortfall and report.shortfall.hindrances else None
        return dataclasses.replace(self._candidate, drift=self._drift)

    def _slower_layers(self) -> dict[str, str]:
        """Those that the module gains nothing from, with the reasons; unless they are nearly all that there is."""
        study, target = self._study, self._options.make_target()
        slower = {path: why for path in study.scheme if (why := target.slower_narrow(study.sites[path].layer))}
        return slower if study.share(self._without(frozenset(slower))) >= _LEAST_SHARE else {}

    def _without(self, kept: Kept) -> Scheme:
        return {path: numbers for path, numbers in self._study.scheme.items() if path not in kept}

    def _measure_module(self, data: Data, kept: Kept) -> Accuracy:
        with self._running(model := self._study.narrowed(self._without(kept))):
            placed = self._options.make_target().placed(model, self._loaded.example)
            return data.measure("module", placed, self._loaded, self._budget, self._batch)

    def _running(self, model: nn.Module) -> contextlib.AbstractContextManager[object]:
        """As the user's repeated calls will run."""
        return replaying(model, split(self._loaded.example)[2], self._rewritten.planner)

    def _spend(
        self, kept: Kept, measure: Callable[[Kept], Accuracy], noises: Callable[[], Mapping[str, float]]
    ) -> Trial:
        study, first = self._study, Trial(kept, measure(kept))
        self._first = first
        if self._budget.shortfall(first.accuracy, cautious=True) <= 0:
            return first
        return spend(
            first, measure, self._budget, noises(), study.costs, lambda k: study.share(self._without(k)) >= _LEAST_SHARE
        )

    def _layers(self, kept: Kept) -> list[Layer]:
        study = self._study
        return [
            Layer(
                path,
                study.share([path]) if path in study.work else 0.0,
                decibels(1.0, self._noises[path]) if path in self._noises else None,
                self._slower.get(path, _FOR_BUDGET) if path in kept else study.refusals.get(path),
            )
            for path in (*study.sites, *(path for path in study.refusals if path not in study.sites))
        ]

    def _record(self, trial: Trial, report: Report) -> None:
        """Put a candidate's accuracy in the report, and fail if it has missed the budget."""
        found = self._budget.judge(trial.accuracy)
        report.inputs = [*(row for row in report.inputs if row.candidate != found.candidate), found]
        report.notices += [notice for notice in found.notices if notice not in report.notices]
        if not found.passed:
            trials = {tried.kept: tried.accuracy for tried in (trial, self._first)}
            ways = ", or ".join(
                f"{self._budget.met_by(accuracy)} for {self._study.share(self._without(kept)):.0%}"
                for kept, accuracy in trials.items()
            )
            higher = "fp16" if "bf16" not in self._options.make_target().precisions else "bf16"
            other = {"int8": f"--precision {higher}", "bf16": "--precision fp16"}.get(self._precision, "no --precision")
            advice = f"It would pass with {ways} of the multiplications in {self._precision}"
            found.reason = f"{found.reason}. {advice}; for this budget, try {other}"
            self._fail(report)

    @staticmethod
    def _fail(report: Report, *problems: str) -> None:
        report.problems += problems
        raise CheckFailed(" ".join(report.failures()), report)

    def _time_module(self, report: Report) -> float | None:
        target, example = self._options.make_target(), self._loaded.example
        if report.speed is None:
            return None
        with step("Timing", report.seconds):
            timer = target.timer(example) or tuning.measure
            models = {"original": snapshot(self._loaded.module), "exact": self.exact, "result": self._candidate.model}
            with self._running(self.exact), self._running(self._candidate.model):
                times = timer(models, example)
        before, exactly, after = (times[name].median for name in ("original", "exact", "result"))
        report.speed = dataclasses.replace(report.speed, original=before, converted=after, speedup=before / after)
        self._note_no_gain("the module", exactly / after, report)
        return exactly / after

    def _note_no_gain(self, name: str, speedup: float, report: Report) -> None:
        if speedup < _LEAST_GAIN:
            report.notices.append(
                f"There is no gain in speed from {self._precision} on this machine: {name} runs at {speedup:.2f}x its "
                "speed in float32. That takes instructions for it, and layers that are large enough."
            )

    def narrow_files(
        self,
        folder: Path,
        exports: Mapping[str, Written],
        subject_for: Callable[[nn.Module], Subject],
        probes: dict[str, Expected],
        inputs: PathLike | None,
        report: Report,
    ) -> Rounding:
        """Rewrite the float32 files that have passed. `inputs` are judged on, if the module has not been yet."""
        assert report.precision
        data, drift = self._data, {"module": self._drift}
        if inputs is not None and inputs != self._options.inputs:
            with step("Checking your inputs", report.seconds):
                data = data.judging_on(self._loaded, self._precision, inputs)
                report.notices = [
                    notice for notice in report.notices if notice not in self._data.notices
                ] + data.notices
                report.precision.judged_on = data.origin
                self._first = Trial(self._best.kept, self._measure_module(data, self._best.kept))
                self._record(self._first, report)
        for number, file in enumerate(report.files):
            if file.verdict:
                with (
                    step(f"Making {file.path} {self._precision}", report.seconds),
                    tempfile.TemporaryDirectory(dir=folder) as aside,
                ):
                    written = exports[file.format]
                    report.files[number], drift[file.format] = self._narrow_file(
                        file, written, subject_for, folder, Path(aside), data, probes_taken(written, probes), report
                    )
        return Rounding(self._precision, self._budget, self._without(self._best.kept), drift)

    def _narrow_file(
        self,
        file: FileReport,
        written: Written,
        subject_for: Callable[[nn.Module], Subject],
        folder: Path,
        aside: Path,
        data: Data,
        probes: list[Expected],
        report: Report,
    ) -> tuple[FileReport, dict[str, float]]:
        """Another runtime rounds more than the module does, so its file may have to keep more layers."""
        format, study, path = FORMATS[file.format], self._study, folder / file.path
        for part in folder.glob(f"{file.path}*"):
            part.rename(aside / part.name)
        batch = self._batch if written.dynamic_batch else batch_size(self._loaded.example) or 1

        @functools.lru_cache(1)
        def write(kept: Kept) -> tuple[set[str], Callable[..., Any]]:
            scheme = self._without(kept)
            if format.narrow:
                layers = {
                    p: Rounded(study.sites[p].layer.weight, study.sites[p].layer.bias, n) for p, n in scheme.items()
                }
                found = format.narrow(aside / file.path, path, self._precision, layers)
            else:
                found, again = set(scheme), format.export(subject_for(study.narrowed(scheme)), path)
                if again.open_axes() != written.open_axes():
                    self._fail(report, f"In {self._precision}, {file.path} cannot keep its axes open.")
            try:
                return found, open_export(format.load_apart or format.load, path, written)
            except Exception as error:
                self._fail(
                    report, f"{format.runtime} does not load {file.path} in {self._precision} ({summary(error)})."
                )
                raise

        def measure(kept: Kept) -> Accuracy:
            return data.measure(file.path, write(kept)[1], self._loaded, self._budget, batch)

        best = self._spend(
            self._best.kept.difference(self._slower if format.narrow else ()),
            measure,
            lambda: study.noises(data.judged, True) if self._precision == "int8" and format.narrow else self._noises,
        )
        self._record(best, report)
        found, runner = write(best.kept)
        if not found:
            self._fail(report, f"No layer's weight was found in {file.path}, so none could be made {self._precision}.")
        assert report.precision and format.signature
        for layer in report.precision.layers:
            if (not layer.kept or (format.narrow and layer.module in self._slower)) and layer.module not in found:
                unfound = "its weight is shared, or the exporter has changed or dropped it"
                layer.kept_in_files[file.path] = _FOR_BUDGET if layer.module in best.kept else unfound
        size, speedup = size_of(folder, format), None
        if self._options.tune and self._precision == "int8":
            paths = {"exact": aside / file.path, "result": path}
            runners: dict[str, Any] = {name: open_export(format.load, at, written) for name, at in paths.items()}
            times = tuning.measure(runners, probes[0].inputs)
            self._note_no_gain(file.path, speedup := times["exact"].median / times["result"].median, report)
        report.precision.gains.append(Gain(file.path, len(found), study.share(found), file.size, size, speedup))
        file = dataclasses.replace(described(file, format.signature(path)), size=size, precision=self._precision)
        report.notices += file.notices
        return file, drift_allowed(runner, probes, best.accuracy)

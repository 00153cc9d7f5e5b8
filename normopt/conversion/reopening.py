"""Rebuild a bundle's module, and check a bundle."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from normopt import trees
from normopt.bundle.opening import Architecture, Bundle
from normopt.bundle.rounding import Rounding
from normopt.conversion import pickling
from normopt.conversion.checks import Checks, can_spot_check
from normopt.conversion.exports import FileInputs, check_export, check_user_inputs, running_together
from normopt.conversion.judging import stored_task, summary_of, truth_of
from normopt.conversion.options import Options, PathLike
from normopt.conversion.recipe import Recipe
from normopt.conversion.requests import SIZED
from normopt.conversion.rewrite import Rewritten, rewrite
from normopt.conversion.scoring import score_files, score_module
from normopt.errors import BackendMissing, CheckFailed
from normopt.formats import FORMATS
from normopt.host.garbage import without_full_collections
from normopt.host.progress import detail, log, step
from normopt.models.data import UserInputs
from normopt.models.labels import labels_of
from normopt.models.loading import LoadedModel
from normopt.precision.attention import SplitAttention
from normopt.precision.sample import answer
from normopt.precision.sites import Narrow, find_sites
from normopt.report.records import Report
from normopt.targets.base import Candidate, Target
from normopt.verification.accuracy import Tally, outputs_of
from normopt.verification.compare import Tolerance
from normopt.verification.doubts import weakness, widening
from normopt.verification.judge import differences
from normopt.verification.metric import Metric
from normopt.verification.verdict import Verdict


class Reopened(Bundle):
    """A bundle with its recipe, and a report that each check adds to."""

    def __init__(self, folder: PathLike, rtol: float | None = None, atol: float | None = None) -> None:
        tolerance = Tolerance(rtol, atol)
        super().__init__(folder)
        stored, shapes = self.manifest, [list(x.shape) for x in trees.tensors(self.example)]
        self._recipe = Recipe.from_table(self.recipe, "stored", f"{self.folder}, stored recipe")
        self.tolerance = self._recipe.tolerance if tolerance.is_default else tolerance
        self.report = Report(
            stored.model, stored.weights, stored.target, self.recipe, stored.dtype, stored.train, shapes
        )
        self.report.bundle, self.report.source = str(self.folder), self.source.kind
        if rounding := self.rounding:
            basis = "the stored probes, against the errors with which it met that"
            self.report.precision = summary_of(rounding.precision, rounding.budget, 0, basis)

    def check_module(self, model: Architecture | None, thorough: bool = True) -> tuple[Candidate, list[str]]:
        """The module, rewritten for this machine; and the notices that a caller with no report must be given.

        The last check is of the guarded module. Unless it is `thorough`, that is the only one, where that will do.
        """
        report = self.report
        with step("Rebuilding the source", report.seconds):
            original = self.original(model)
        with step("Rewriting", report.seconds):
            rewritten = rewrite(original, self.example, self._recipe, self.dtype)
        rewritten.describe_in(report)
        loaded = LoadedModel(original, self.example, report.model, self.source, report.weights, self.preprocessing)
        probes = {kind: probe for kind, probe in self.probes.items() if kind not in SIZED}  # those are for the files
        checks = Checks(loaded, rewritten, report, self.tolerance, probes)
        target, candidate = Options(target=report.target, audit=False).make_target(), checks.candidate
        stored = [probes["example"], *(probe for kind, probe in probes.items() if kind != "example")]
        spots = stored[:1] if model is None else stored  # the caller's architecture may differ at another size only
        thorough = thorough or report.train or target.examined or not can_spot_check(stored)
        if thorough:
            checks.run(Target())
        elif self.rounding:  # whose errors would hide a small change of the architecture
            report.verdict = checks.spot_check(spots)
        if self.rounding and report.verdict:
            candidate = self._narrow(self.rounding, rewritten, candidate)
        setbacks = []
        if report.verdict is None or report.verdict:
            setbacks = target.check(candidate, report)
            narrow = Narrow(self.rounding.precision, self.rounding.scheme) if self.rounding else None
            pickling.add_guards(rewritten, report, checks.candidate, narrow)
            if narrow:
                report.verdict = self._judge_narrow(candidate)
            elif not (last := checks.spot_check(spots)) or not thorough:
                report.verdict = last
        original = checks.candidate.reference.rounded
        if not report.verdict and not Verdict.of(differences(original, self.probes.values(), Tolerance())):
            report.problems.append(
                "The rebuilt original does not give the stored outputs: its code has changed since, or a setting was "
                "changed after it was built. Pass it as it was converted, with --model (model=)."
            )
        return candidate, setbacks

    def _narrow(self, rounding: Rounding, rewritten: Rewritten, candidate: Candidate) -> Candidate:
        """Swap in the stored layers."""
        report = self.report
        with step(f"Checking the module in {rounding.precision}", report.seconds):
            rewritten.amend(SplitAttention(rounding.scheme))
            sites, refusals = find_sites(rewritten.recording())
            for path, numbers in rounding.scheme.items():
                if path not in sites or (
                    numbers and not numbers.fits(sites[path].layer.weight, getattr(sites[path].layer, "groups", 1))
                ):
                    cause = refusals.get(path, "the model has no such layer, or one of another shape")
                    raise CheckFailed(
                        f"{self.folder}: {path} cannot be {rounding.precision} here: {cause}. Convert the model again."
                    )
            report.passes = [*report.passes, rewritten.amend(Narrow(rounding.precision, rounding.scheme))]
        return dataclasses.replace(candidate, drift=rounding.drift["module"])

    def _judge_narrow(self, candidate: Candidate) -> Verdict:
        """Whether it is as near to the original as when it met its budget. That error is of all the probes together."""
        assert self.rounding
        with step(f"Checking the module in {self.rounding.precision}", self.report.seconds):
            return candidate.judge(candidate.reference, candidate.model, list(candidate.probes.values()))

    def check_scores(self, candidate: Candidate, metric: Metric) -> None:
        """Of the module, and of each file that has passed so far."""
        score_module(metric, candidate, self.report)
        score_files(metric, candidate, self.folder, self.exports, self.report)

    def check_budget(self, candidate: Candidate, data: UserInputs) -> None:
        """Hold the module, and each file that has passed so far, to the budget on the user's inputs."""
        assert self.rounding
        report, budget, original = self.report, self.rounding.budget, candidate.reference.rounded
        if budget.metric and not report.scores:
            report.notices.append(
                f"The budget includes {budget.metric}, whose code a bundle does not hold. Pass --metric to check that."
            )
        # The scores are judged apart, unless they have taken the place of the default budget.
        scores = {score.candidate: score for score in report.scores if budget.max_drop is not None}
        metric, max_drop = next(((score.metric, score.max_drop) for score in scores.values()), (None, None))
        budget = dataclasses.replace(budget, metric=metric, max_drop=max_drop)
        with step("Checking your inputs", report.seconds):
            candidates, size, _ = running_together(candidate, self.folder, report, self.exports)
            labels = self.labels or labels_of(original, self.source, retrained=self.manifest.weights != "published")
            first, answered = itertools.tee((*batch, answer(original, *batch)) for batch in data.batches(size, True))
            task = stored_task(budget, original, labels, first)
            del first  # or it would hold on to every later batch
            truth, taken, done = truth_of(data, labels), FileInputs(self.example, report, self.exports), 0
            tallies = {name: Tally(name, task, labels, truth) for name in candidates}
            for names, inputs, wanted in answered:
                detail(f"Checking your inputs: {(done := done + len(names))} done")
                for name, tally in tallies.items():
                    if taken.takes(name, names, inputs):
                        tally.add(names, inputs, wanted, outputs_of(candidates[name], inputs))
        report.notices += [*data.notices(), *taken.notices(), *truth.notices()]
        rows = (dataclasses.replace(tally.result(), score=scores.get(name)) for name, tally in tallies.items())
        report.inputs = [budget.judge(row) for row in rows]
        report.notices += [notice for row in report.inputs for notice in row.notices]
        report.precision = summary_of(self.rounding.precision, budget, 0, f"{done} of your inputs")

    def passing_module(self, model: Architecture | None) -> Candidate:
        candidate, setbacks = self.check_module(model, thorough=False)
        if not self.report.passed:
            raise CheckFailed(f"{self.folder}: {' '.join(self.report.failures())}", self.report)
        for notice in self.report.notices:
            warnings.warn(notice, stacklevel=3) if notice in setbacks else log.info(notice)
        return candidate


def load(bundle: PathLike, model: Architecture | None = None) -> nn.Module:
    """Rebuild the source, apply the stored recipe for this machine, and check the result on a stored probe.

    The checksums of the weights and probes are checked too. `verify_bundle` makes every other check.

    `model` is the architecture, needed when it is your own code. The module comes back in eval mode, on the CPU.
    A bundle for `cuda` is also checked on this machine's GPU, if it has one; after `.cuda()` the module then uses
    the kernels that are right and faster there.
    """
    with without_full_collections():
        return Reopened(bundle).passing_module(model).model


def verify_bundle(
    bundle: PathLike,
    model: Architecture | None = None,
    *,
    inputs: PathLike | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    metric: str | Callable[[Any], float] | None = None,
    max_drop: float | None = None,
) -> Report:
    """Check a bundle's files against its manifest, and its module and exports against the original.

    `metric` scores them too. `max_drop` defaults to the bundle's, or else to 1% of the original's score.
    """
    Options(metric=metric, max_drop=max_drop)
    opened = Reopened(bundle, rtol, atol)
    max_drop = opened.rounding.budget.max_drop if max_drop is None and opened.rounding else max_drop
    scorer = None if metric is None else Metric(metric, max_drop)
    opened.require_intact_weights()
    data = None if inputs is None else UserInputs(inputs, opened.example, opened.preprocessing)
    report, altered, absent = opened.report, opened.manifest.altered_files(opened.folder), []
    report.problems += altered.values()
    for name, written in opened.exports.items():
        format = FORMATS[name]
        if cause := format.missing():
            absent.append(f"{format.path} could not be checked: {cause}.")
        elif not any(file.startswith(format.path) for file in altered):  # a changed file is not even opened
            with step(f"Checking {format.path} on {format.runtime}", report.seconds):
                also = Options(target=report.target).make_target().runtime(format)
                allowed = opened.rounding.drift[name] if opened.rounding else None
                file = check_export(opened.folder, name, written, opened.probes, opened.tolerance, True, also, allowed)
            report.files.append(
                dataclasses.replace(file, precision=opened.rounding.precision) if opened.rounding else file
            )
            report.notices += file.notices
    original = None
    if opened.can_rebuild(model) or data is not None or scorer or not opened.exports:
        candidate, _ = opened.check_module(model)
        original = candidate.reference.rounded
        if scorer and report.verdict:
            opened.check_scores(candidate, scorer)
        if data is not None and report.verdict and opened.rounding:
            opened.check_budget(candidate, data)
        elif data is not None and report.verdict:
            check_user_inputs(candidate, opened.folder, data, report, opened.exports, opened.labels)
    else:
        report.notices.append(
            "Only the exported files were checked, against the stored outputs. The module is your own code "
            f"({opened.source.name}): pass --model file.py:factory to check it too."
        )
        probes = list(opened.probes.values())
        report.notices += [*widening(probes, opened.tolerance), *weakness(probes, inside=False)]
    if report.train and "jax" in opened.exports:
        from normopt.conversion import training_program  # which registers operators with torch

        if training_program.is_in(opened.manifest.checksums.keys() - altered.keys()):
            precision = None if opened.exports["jax"].bf16_error is None else "bf16"
            training_program.check(original, opened.example, precision, opened.tolerance, opened.folder, report)
    if absent and report.passed:
        report.problems += absent
        raise BackendMissing(" ".join(absent), report)
    report.notices += absent
    return report

"""The checks on a rewritten module: all of them for `convert` and `verify`, and a spot check for `load`."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable

import torch
from torch import nn

from normopt import trees
from normopt.conversion.rewrite import Rewritten
from normopt.graph.calls import invoke, split
from normopt.graph.shapes import lightest
from normopt.graph.state import unchanged
from normopt.guards.entries import bare, guards_in
from normopt.host.garbage import trim_heap
from normopt.host.progress import step
from normopt.models.loading import LoadedModel
from normopt.passes.base import Site
from normopt.replay import coverage
from normopt.replay.replayer import Planner, Replayer
from normopt.replay.trial import TRIAL_CALL, replaying
from normopt.report.records import Report
from normopt.targets.base import Candidate, Target
from normopt.verification.compare import Expected, Tolerance, compare
from normopt.verification.doubts import answer_pairs, weakness
from normopt.verification.judge import differences, judge
from normopt.verification.probes import make_probe
from normopt.verification.reference import Reference
from normopt.verification.repeats import sparing_repeats
from normopt.verification.running import all_seeded
from normopt.verification.sequels import SECOND_CALL, sequel
from normopt.verification.training import training_batch, training_differences
from normopt.verification.verdict import Verdict

_STEP = "Checking the module"


def can_spot_check(probes: list[Expected]) -> bool:
    """Whether the outputs for the first of these would show a wrong module, as saturated or empty ones would not."""
    return any(x.any() for x in probes[0].outputs.values()) and not weakness(probes, inside=False)


class Checks:
    """`stored` holds a bundle's probes. A new conversion gets new ones, of each shape that the model takes."""

    def __init__(
        self,
        loaded: LoadedModel,
        rewritten: Rewritten,
        report: Report,
        tolerance: Tolerance,
        stored: dict[str, Expected] | None = None,
    ) -> None:
        self._report, self._rewritten, workload = report, rewritten, rewritten.workload
        shapes = {"example": workload.example, "batch": workload.other_batch, "resolution": workload.other_resolution}
        with step(_STEP, report.seconds):
            reference = Reference(loaded.module, getattr(torch, report.dtype))
            probes = stored or {
                kind: make_probe(reference, x, n, inner=kind == "example")
                for n, (kind, x) in enumerate(shapes.items())
                if x
            }
        self._own_example = loaded.example if loaded.source is None else None
        batch = training_batch(probes["example"].inputs, probes["batch"].inputs if "batch" in probes else None)
        self.candidate = Candidate(rewritten.model, reference, probes, batch, tolerance, planner=rewritten.planner)

    @functools.cached_property
    def _entries(self) -> dict[str, list[Expected]]:
        reference, probes = self.candidate.reference, self.candidate.probes
        light, calls = lightest(*(probe.inputs for probe in probes.values())), self._rewritten.workload.entry_points
        with sparing_repeats(*[reference.rounded, reference.exact] if len(calls) > 1 else ()):
            entries = {name: [reference.expect(light, call)] for name, call in calls.items()}
        return entries | {SECOND_CALL: sequel(reference, probes["example"])}

    @functools.cached_property
    def _given(self) -> list[Expected]:
        """The caller's own example may be real data, and is then the best probe of all. It is not stored."""
        reference = self.candidate.reference
        given = [reference.expect(self._own_example)] if self._own_example else []
        if next(answer_pairs([*self.candidate.probes.values(), *given]), None) is None:  # to see that the input matters
            given.append(make_probe(reference, self._rewritten.workload.example, 3))
        return given

    def spot_check(self, probes: list[Expected]) -> Verdict:
        """Its outputs alone. Unlike the other checks, this one is also for a module that has its guards."""
        with step(_STEP, self._report.seconds):
            return Verdict.of(differences(self.candidate.model, probes, self.candidate.tolerance))

    def judge(self, module: nn.Module) -> Verdict:
        """Its outputs and inner tensors, its other entry points, and a training step if it is to train."""
        reference, tolerance = self.candidate.reference, self.candidate.tolerance
        entries = self._entries
        with sparing_repeats(*[module] * (len(entries) > 2)):
            more = [x for name, probes in entries.items() for x in differences(module, probes, tolerance, name)]
        if self._report.train:
            with torch.inference_mode(False):  # which the caller may be in
                more += training_differences(reference.rounded, module, self.candidate.training_inputs, tolerance)
            trim_heap()
        return judge(reference, module, [*self.candidate.probes.values(), *self._given], tolerance, more)

    def _judge_replay(self) -> Verdict | None:
        """The failure of a plan, if one fails. The report gets how much is compiled, and why the whole call is not."""
        model, planner, probes = self.candidate.model, self._rewritten.planner, self.candidate.probes
        if planner is None or not all(map(planner().takes, trees.tensors(probes["example"].inputs))):
            return None
        with _replaying(model, split(probes["example"].inputs)[2], planner) as replayer:
            with unchanged(model), torch.no_grad(), all_seeded(0):
                if replayer and replayer.opens:
                    self._report.coverage = coverage.measure(model, probes["example"].inputs)
                for _ in range(1 if replayer and replayer.opens else TRIAL_CALL):
                    output = invoke(model, *trees.fresh(probes["example"].inputs))
            refusal = replayer.refusal(model) if replayer else "its forward has been patched"
            found = [] if refusal else compare(probes["example"], output, self.candidate.tolerance)
            if replayer and replayer.opens:  # so it also serves the other sizes, or the parts
                others = [probe for kind, probe in probes.items() if refusal or kind != "example"]
                found = [*found, *differences(model, others, self.candidate.tolerance)]
            has_plans = bool(replayer and not replayer.refusal())
        steps = zip(self._rewritten.passes, self._rewritten.recipe.passes, strict=True)
        done = next(report for report, step in steps if step.planner and report.matches)
        if refusal:
            whole = done.matches.pop().module
            done.refusals.append(Site(whole, refusal))
            done.matches.extend([Site(whole, "in parts, with Python between them")] * has_plans)
        verdict = Verdict.of(found) if has_plans else None
        return None if verdict is None or verdict else dataclasses.replace(verdict, culprit_pass=done.name)

    def run(self, target: Target, replay: bool = True) -> list[str]:
        """Put the verdict in the report, and then the target's own checks. Returns what `Target.check` does.

        Without `replay`, the caller owes `run_programs`.
        """
        report = self._report
        with step(_STEP, report.seconds):
            report.verdict = self.judge(self.candidate.model)
            if replay and report.verdict and (failure := self._judge_replay()) is not None:
                report.verdict = failure
        report.notices += report.verdict.notices
        return target.check(self.candidate, report) if report.verdict else []

    def run_programs(self) -> None:
        """Once the module has its guards. If they have a program for the whole call, no other is compiled."""
        checks, model = copy.copy(self), self.candidate.model
        if not _whole_replayer(model):
            checks.candidate = dataclasses.replace(self.candidate, model=bare(model, share_tensors=True))
        with step(_STEP, self._report.seconds):
            if (failure := checks._judge_replay()) is not None:
                self._report.verdict = failure


def _whole_replayer(model: nn.Module) -> Replayer | None:
    return next((x for guard in guards_in(model) if (x := guard.replayer) and not x.refusal(model)), None)


def _replaying(
    model: nn.Module, method: str, planner: Callable[[], Planner]
) -> contextlib.AbstractContextManager[Replayer | None]:
    return contextlib.nullcontext(own) if (own := _whole_replayer(model)) else replaying(model, method, planner)

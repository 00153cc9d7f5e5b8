"""Apply a recipe to a copy of a model. Checks nothing: that is the pipeline's job."""

import dataclasses
import fnmatch
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from normopt import trees
from normopt.conversion.recipe import Recipe, table_of
from normopt.errors import CheckFailed, summary, unknown
from normopt.graph import code
from normopt.graph.calls import Inputs, invoke, split
from normopt.graph.exploring import Explored, explore
from normopt.graph.modules import cast, duplicate, float_dtype, lazy_duplicate, seeded
from normopt.graph.recording import Recording, Workload
from normopt.graph.state import unchanged
from normopt.guards.checkpoints import Checkpoints
from normopt.guards.conditions import Ledger
from normopt.guards.entries import bare, guards_in, install
from normopt.guards.guard import Guard
from normopt.guards.original import Original
from normopt.guards.survey import Survey
from normopt.host.progress import detail
from normopt.layers.inference import ForInference
from normopt.models.outputs import fails_on
from normopt.passes import Pass
from normopt.passes.analysis.norms import count_calls
from normopt.passes.base import Plan, Site
from normopt.replay.replayer import Planner, Replayer, parts_of
from normopt.replay.subclasses import carries_metadata
from normopt.report.records import PassReport, Report
from normopt.report.shortfall import shortfall
from normopt.verification.running import all_seeded


@dataclass(frozen=True)
class Rewritten:
    model: nn.Module
    recipe: Recipe
    workload: Workload
    passes: list[PassReport]
    calls_before: dict[str, int]
    calls_after: dict[str, int]
    value_branch: str | None  # where the result's Python code depends on tensor values, which a trace would freeze
    # Once the checks are over, which are to see the rewritten layers alone. It takes a guard's `reopener` and `origin`.
    add_guards: Callable[[Any, dict[str, Any]], None]
    planner: Callable[[], Planner] | None  # with which the guards will replay its calls
    recording: Callable[[], Recording]  # of the model as it is now
    amend: Callable[[Pass], PassReport]  # makes one more pass, for inference, before the guards are added

    def describe_in(self, report: Report) -> None:
        report.recipe, report.passes = self.recipe.to_table(), self.passes
        report.shortfall = shortfall(self.passes)
        report.calls_before, report.calls_after = self.calls_before, self.calls_after


def rewrite(
    original: nn.Module,
    example: tuple[Any, ...],
    recipe: Recipe,
    dtype: torch.dtype,
    after_pass: Callable[[Pass, nn.Module], None] | None = None,
    before_pass: Callable[[Pass, nn.Module], None] | None = None,
    into: nn.Module | None = None,
) -> Rewritten:
    """Rewrite in the model's own precision, and cast to `dtype` at the end. `into` is a copy to rewrite."""
    if guards_in(original):
        return _rewrite_again(original, example, recipe, dtype, after_pass, before_pass)
    model = (lazy_duplicate(original) if into is None else into).eval()
    example = trees.fresh(example, float_dtype(model))
    _require_matching_globs(model, recipe.exclude)
    with seeded(), torch.inference_mode(False):
        detail("Recording")
        workload, ran, traces = _explore(model, example)
        recording = Recording(model, workload, recipe.exclude, traces)
        calls_before, first = count_calls(recording.main), recording
        way_back, ledger = Original(model, original), Ledger()
        reports = []
        stale, trains = False, True
        for rewrite_pass, following in itertools.zip_longest(recipe.passes, recipe.passes[1:]):
            detail(f"Rewriting: {rewrite_pass.name}")
            if before_pass:
                before_pass(rewrite_pass, model)
            recording, report = _run_pass(rewrite_pass, recording, recipe, dtype, ledger, not trains)
            reports.append(report)
            trains &= rewrite_pass.trainable or not report.matches
            stale |= rewrite_pass.local and bool(report.matches) and not rewrite_pass.planner
            if stale and not (following and following.local and following.name not in {r.name for r in reports}):
                recording, stale = _record_again(recording, recipe, rewrite_pass), False
            if after_pass and report.matches:
                after_pass(rewrite_pass, model)
    way_back.finish()
    applied = [done for report, done in zip(reports, recipe.passes, strict=True) if report.matches]
    planner = next((done.planner for done in applied if done.planner), None)
    if not trains:
        model.requires_grad_(False)  # it is for inference now, also when the caller forgets no_grad
    if float_dtype(model) not in (None, dtype):
        cast(model, dtype)
    branches = (f"{type(f.module).__name__} {f.branch}" for f in recording.main.frames if f.branch)
    calls_after = count_calls(recording.main)
    changed = bool(applied)

    def amend(late: Pass) -> PassReport:
        nonlocal recording, trains, changed
        with seeded(), torch.inference_mode(False):
            recording, report = _run_pass(late, recording, recipe, dtype, ledger, True)
            recording = _record_again(recording, recipe, late) if late.local else recording
        way_back.finish()
        model.requires_grad_(False)
        trains, changed = False, True
        return report

    def add_guards(reopener: Any, origin: dict[str, Any]) -> None:
        if changed:
            survey = Survey(way_back, ledger, first.traces, recording.traces, trains, ran)
            guard = Guard(survey, first.traces, recording.traces, workload)
            replayer = Replayer(planner) if planner else None
            parts = parts_of(model) if replayer and replayer.opens else ()
            entries = survey.entries([*parts, *workload.added]), survey.other_methods()
            with torch.inference_mode(False):
                way_back.seal()
            Checkpoints(way_back).install()
            guard.arm(survey, lambda: install(guard, *entries))
            for seen in zip(trees.fresh((workload.example, workload.second), dtype), first.traces, strict=False):
                guard.admit(*seen)
            guard.replayer, guard.reopener, guard.origin = replayer, reopener, origin
            if replayer and replayer.opens and not workload.hooks_itself:
                plain = trees.map_tensors(_plain, trees.fresh(workload.example, dtype))
                _compile_now(model, replayer, plain, workload.remembers)

    calls = calls_before, calls_after
    return Rewritten(
        model, recipe, workload, reports, *calls, next(branches, None), add_guards, planner, lambda: recording, amend
    )


def _plain(x: torch.Tensor) -> torch.Tensor:
    return x.as_subclass(torch.Tensor) if carries_metadata(x) else x


def _compile_now(model: nn.Module, replayer: Replayer, example: Inputs, remembers: bool) -> None:
    """So that the user's first call finds a program, or one for each part.

    The caches that the whole one rests on stay filled. But a model that remembers its input must forget the example,
    and so gets no whole program before the user repeats a call.
    """

    def call() -> None:
        with unchanged(*[model] * remembers):
            invoke(model, *trees.fresh(example))

    with torch.no_grad(), all_seeded(0), unchanged(model, unless=lambda: not replayer.refusal(model)):
        replayer.settle(call)
    if remembers:
        replayer.forgive(model)


def _rewrite_again(converted: nn.Module, *arguments: Any) -> Rewritten:
    """A model that is, or holds, a converted one. To rewrite that further, start from its original, for one guard."""
    model = duplicate(converted)
    rewritten = rewrite(bare(model), *arguments)
    steps = zip(rewritten.passes, rewritten.recipe.passes, strict=True)
    if not any(report.matches and (not step.planner or _is_new_to(model, step)) for report, step in steps):
        passes = [dataclasses.replace(report, matches=[]) for report in rewritten.passes]
        same = cast(model.eval(), arguments[2])
        return dataclasses.replace(rewritten, model=same, passes=passes, add_guards=lambda *_: None, planner=None)
    for guard in guards_in(model):
        guard.require_original("A further conversion starts from the original")
        guard.original.restore()
    return rewrite(model, *arguments)


def _is_new_to(model: nn.Module, step: Pass) -> bool:
    """Whether this planner alone is worth a new start. Not from fused layers, whose inner tensors would differ."""
    if any(isinstance(layer, ForInference) for layer in model.modules()):
        return False
    guards = [guard for guard in guards_in(model) if guard.original.model is model and guard.replayer]
    return all(table_of(step) not in guard.origin.get("recipe", {}).get("passes", ()) for guard in guards)


def _run_pass(
    rewrite_pass: Pass, recording: Recording, recipe: Recipe, dtype: torch.dtype, ledger: Ledger, frozen: bool
) -> tuple[Recording, PassReport]:
    start = time.perf_counter()
    matches: dict[Site, None] = {}
    trainable = all(step.trainable for step in recipe.passes)
    while True:
        plan = Plan(recording, dtype, recipe.tolerance.allowed(dtype, 1.0, 0.0), trainable, frozen)
        try:
            rewrite_pass.plan(recording, plan)
            if matches.keys() >= set(plan.matches):
                break
            ledger.note(rewrite_pass.name, recording, plan.edits.altered)
            rewrite_pass.apply(plan)
            matches |= dict.fromkeys(plan.matches)
        except Exception as error:
            raise _failure(rewrite_pass, error) from error
        if rewrite_pass.local:
            break
        recording = _record_again(recording, recipe, rewrite_pass)
    seconds = round(time.perf_counter() - start, 3)
    return recording, PassReport(rewrite_pass.name, list(matches), list(dict.fromkeys(plan.refusals)), seconds)


def _record_again(recording: Recording, recipe: Recipe, last: Pass) -> Recording:
    recording.release()
    try:
        return Recording(recording.model, recording.workload, recipe.exclude)
    except Exception as error:
        raise _failure(last, error) from error


def _failure(culprit: Pass, error: Exception) -> CheckFailed:
    return CheckFailed(
        f"The pass {culprit.name} fails on this model ({summary(error)}). Avoid it with --skip {culprit.name}."
    )


def _explore(model: nn.Module, example: tuple[Any, ...]) -> Explored:
    if not callable(getattr(model, method := split(example)[2], None)):
        raise unknown("method", method, ["forward", *code.entry_methods(model)], "--method")
    try:
        return explore(model, example)
    except Exception as error:
        raise fails_on(example, error) from error


def _require_matching_globs(model: nn.Module, globs: tuple[str, ...]) -> None:
    paths = [path for path, _ in model.named_modules(remove_duplicate=False)]
    for glob in globs:
        if not any(fnmatch.fnmatchcase(path, glob) for path in paths):
            raise unknown("module", glob, filter(None, paths), "--exclude")

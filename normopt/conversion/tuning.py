"""Time each stage of a rewrite, and drop the optional passes that lose: for a GPU, and before a lower precision.

Any other module for the CPU is timed when it is finished, in `outcome.py`.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from normopt import trees
from normopt.conversion.recipe import Recipe
from normopt.conversion.rewrite import Rewritten, rewrite
from normopt.conversion.training_step import step_inputs, time_steps
from normopt.graph import shapes
from normopt.graph.calls import invoke, split
from normopt.graph.modules import cast, snapshot
from normopt.graph.state import unchanged
from normopt.host.progress import detail
from normopt.host.timing import Timing, time_interleaved
from normopt.passes import Pass
from normopt.replay.trial import replaying, warm
from normopt.report.records import Speed
from normopt.targets.base import Timer
from normopt.verification.running import all_seeded

# A pass loses only by more than both of these, and more than the spread of the timings.
_LEAST_FRACTION, _LEAST_SECONDS = 0.05, 1e-4


def tune(
    original: nn.Module, example: tuple[Any, ...], recipe: Recipe, dtype: torch.dtype, timer: Timer | None, train: bool
) -> tuple[Rewritten, Speed]:
    """Rewrite, timing the model as it is before each optional pass. Only a pass under suspicion costs a rewrite.

    `timer` is a target's own, in place of `measure`. With `train`, it times training steps.
    """
    timer = functools.partial(time_steps, timer or measure) if train else timer or measure
    stages: dict[str, nn.Module] = {}

    def keep(coming: Pass, model: nn.Module) -> None:
        if coming.optional:
            stages.setdefault(coming.name, cast(snapshot(model), dtype))

    best = rewrite(original, example, recipe, dtype, before_pass=keep)
    stages = {done.name: stages[done.name] for done in best.passes if done.matches and done.name in stages}
    baseline, inputs = cast(snapshot(original), dtype), trees.fresh(example, dtype)
    inputs = step_inputs(baseline, inputs) if train else inputs

    def time(others: Mapping[str, nn.Module], **rewrites: Rewritten) -> dict[str, Timing]:
        with contextlib.ExitStack() as stack:
            for done in rewrites.values():
                stack.enter_context(replaying(done.model, split(inputs)[2], done.planner))
            return timer({"original": baseline, **others, **{name: r.model for name, r in rewrites.items()}}, inputs)

    detail("Timing")
    times = time(stages, result=best)
    before, after = times.pop("original"), times["result"]
    stages.clear()
    changes = []
    for name in _suspects(times):
        passes = tuple(step for step in best.recipe.passes if step.name != name)
        trial = rewrite(original, example, dataclasses.replace(recipe, passes=passes), dtype)
        detail(f"Timing it without {name}")
        times = time({}, result=best, trial=trial)
        before, after = times["original"], times["result"]
        if _clearly_faster(times["trial"], after):
            best, after = trial, times["trial"]
            changes.append(f"dropped {name}")
    speedup, batch, threads = before.median / after.median, shapes.batch_size(inputs), torch.get_num_threads()
    return best, Speed(before.median, after.median, speedup, batch, threads, changes, training=train)


def _suspects(times: Mapping[str, Timing]) -> Iterator[str]:
    """The passes that seem to lose, the last first. `times` are from before each, and then the result's."""
    for name, following in reversed(list(itertools.pairwise(times))):
        if any(_clearly_faster(times[name], times[later]) for later in (following, "result")):
            yield name


def _clearly_faster(a: Timing, b: Timing) -> bool:
    return b.median - a.median > max(_LEAST_SECONDS, b.median * max(_LEAST_FRACTION, (a.spread + b.spread) / 2))


def measure(models: Mapping[str, nn.Module], inputs: tuple[Any, ...]) -> dict[str, Timing]:
    def run(model: nn.Module) -> None:
        invoke(model, *trees.fresh(inputs))  # a model may write to its input

    with torch.no_grad(), all_seeded(0), unchanged(*models.values()):
        calls = {name: functools.partial(run, model) for name, model in models.items()}
        for name, model in models.items():
            warm(model, calls[name])
        # A turn that is shorter than the scheduler's leaves some rounds undisturbed.
        return time_interleaved(calls, seconds=0.2, min_rounds=3, turn=0.001, enough=1.0)

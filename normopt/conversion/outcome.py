"""Time the finished module as its user will call it, and give up what makes it slower than the original."""

import contextlib
import dataclasses
from collections.abc import Callable, Container

import torch
from torch import nn

from normopt import ops, trees
from normopt.conversion import tuning
from normopt.conversion.recipe import Recipe
from normopt.conversion.rewrite import rewrite
from normopt.conversion.saving import Conversion
from normopt.conversion.training_step import TrainingStep, step_inputs
from normopt.errors import CheckFailed, is_out_of_memory, summary
from normopt.graph.calls import Inputs, invoke
from normopt.graph.modules import lazy_duplicate
from normopt.graph.shapes import batch_size
from normopt.guards.entries import bare, guards_in
from normopt.host.garbage import trim_heap
from normopt.host.progress import step
from normopt.host.timing import Timing
from normopt.replay.replayer import PLANNED_CALL
from normopt.report.records import Speed
from normopt.report.shortfall import Shortfall
from normopt.verification.running import all_seeded

_MARGIN = 1.03  # two copies of one model differ by up to this
_TIMINGS = 3  # before a loss is believed
_SURE_GAIN = 1.5  # with less, it may be faster without one of its optional passes
_SLOW_STEP, _GOOD_GAIN = 1.0, 1.15  # a training step of so many seconds is spared that search from this gain on


@all_seeded(0)  # so that it leaves the random state alone, however many conversions it takes
def never_slower(first: Conversion, convert: Callable[[Recipe], Conversion]) -> Conversion:
    """`first`, or a conversion with fewer passes. The user's own recipe loses only its optional ones."""
    best, recipe, seconds = first, first.rewritten.recipe, first.report.seconds
    inputs, reference = trees.fresh(first.loaded.example, first.candidate.reference.dtype), first.candidate.reference
    race = _Race(step_inputs(reference.rounded, inputs) if first.report.train else inputs, first.report.train, seconds)
    original, model = race.entrant(reference.rounded), race.entrant(first.rewritten.model)
    try:
        times = race.settle(model, original)
    except Exception as error:
        first.report.notices.append(race.excuse(error, original))
        return first
    at_first, needed = _speedup(times), _without(recipe, {one.name for one in recipe.passes if one.optional})
    tried = [_applied(first)]

    def try_out(fewer: Recipe) -> None:
        nonlocal best, model, times
        if (kept := _applied(first) & {one.name for one in fewer.passes}) not in tried:
            tried.append(kept)
            with contextlib.suppress(CheckFailed):  # a pass may have kept the others within the tolerance
                other = convert(fewer)
                if _is_loss(race.settle(model, entrant := race.entrant(other.rewritten.model))):
                    best, model, times = other, entrant, race.settle(entrant, original)

    if at_first < (_GOOD_GAIN if race.trains and times[0].median > _SLOW_STEP else _SURE_GAIN):
        try_out(_without_losers(first, model, race))
    if best.report.changed and _is_loss(times):
        if first.options.recipe is None:
            best = convert(dataclasses.replace(recipe, passes=()))
        else:
            try_out(needed)
    report = best.report
    subject = "module's training step" if race.trains else "module"
    if best is not first and not report.changed:
        times = times[1], times[1]  # it is the original
        report.shortfall = Shortfall(
            f"Nothing was optimised: the converted {subject} ran at {at_first:.2f}x the original's speed at this "
            "input size, so the result has the original's layers. Convert at the size that you will use, or keep "
            "every pass with --no-tune (tune=False).",
            first.report.shortfall.hindrances if first.report.shortfall else [],
        )
    elif best is not first:
        report.notices.append(f"With every pass, the {subject} ran at {at_first:.2f}x the original's speed.")
    if report.changed and _speedup(times) * _MARGIN < 1:
        why = "your recipe's passes are kept" if _is_loss(times) else "the timings are too noisy to go by"
        report.notices.append(f"The {subject} was slower than the original, but {why}.")
    dropped = [one.name for one in recipe.passes if one.name in _applied(first) - _applied(best)]
    changes = [f"dropped {', '.join(dict.fromkeys(dropped))}"] * bool(dropped)
    size, threads = batch_size(race.inputs), torch.get_num_threads()
    report.speed = Speed(
        times[1].median, times[0].median, _speedup(times), size, threads, changes, training=race.trains
    )
    for name, more in report.seconds.items() if best is not first else ():
        seconds[name] = round(seconds.get(name, 0) + more, 3)
    report.seconds = seconds
    return best


def _without_losers(first: Conversion, model: nn.Module, race: "_Race") -> Recipe:
    """Leave out each optional pass in turn, and drop the one that costs most, until none costs anything.

    The layers are timed unchecked and without guards; and so a pass that only adds programs is settled first.
    """
    recipe, loaded = first.rewritten.recipe, first.loaded
    optional = [one for one in recipe.passes if one.optional and one.name in _applied(first)]
    if not optional:
        return recipe
    leader = race.entrant(bare(first.rewritten.model, share_tensors=True))
    if planners := {one.name for one in optional if one.planner}:
        if not _is_loss(race.settle(model, leader)):
            return recipe
        recipe = _without(recipe, planners)
    left = [name for name in dict.fromkeys(one.name for one in optional) if name not in planners]
    while left:
        trials = {}
        for name in left:
            with step(f"Rewriting without {name}", race.seconds), contextlib.suppress(CheckFailed):
                fewer = rewrite(
                    loaded.module, loaded.example, _without(recipe, {name}), first.candidate.reference.dtype
                )
                trials[name] = race.entrant(fewer.model)
        found = race.measure({"result": leader, **trials})
        name = min(found, key=lambda name: found[name].median)
        if not any(_signs_of_loss((found["result"], found[name]))) or not _is_loss(race.settle(leader, trials[name])):
            break
        recipe, leader = _without(recipe, {name}), trials[name]
        left.remove(name)
    return recipe


def _without(recipe: Recipe, names: Container[str]) -> Recipe:
    return dataclasses.replace(recipe, passes=tuple(one for one in recipe.passes if one.name not in names))


def _applied(conversion: Conversion) -> set[str]:
    return {done.name for done in conversion.report.passes if done.matches}


def _speedup(times: tuple[Timing, Timing]) -> float:
    return times[1].median / times[0].median


def _signs_of_loss(times: tuple[Timing, Timing]) -> tuple[bool, bool]:
    """Other work on the machine can move a median a long way, but it rarely spoils every round."""
    ours, theirs = times
    return ours.median > theirs.median * _MARGIN, ours.quickest > theirs.quickest * _MARGIN


def _is_loss(times: tuple[Timing, Timing]) -> bool:
    return all(_signs_of_loss(times))


@dataclasses.dataclass
class _Race:
    inputs: Inputs
    trains: bool  # whether a training step is timed, in place of a call
    seconds: dict[str, float]

    def entrant(self, model: nn.Module) -> nn.Module:
        """One that is still to be compiled may rest its programs on what it keeps of these calls, so a copy runs."""
        if self.trains:
            return TrainingStep(model)
        if not any(guard.replayer and guard.replayer.refusal(model) for guard in guards_in(model)):
            return model
        twin = lazy_duplicate(model)
        with step("Timing", self.seconds), torch.no_grad(), all_seeded(0):
            for _ in range(PLANNED_CALL):
                invoke(twin, *trees.fresh(self.inputs))
        return twin

    def measure(self, entrants: dict[str, nn.Module]) -> dict[str, Timing]:
        if not self.trains:
            with step("Timing", self.seconds):
                return tuning.measure(entrants, self.inputs)
        trim_heap()
        try:
            with step("Timing a training step", self.seconds):
                return tuning.measure(entrants, (self.inputs,))
        finally:
            ops.release_memory()  # the kernels' pool has held every activation of a step

    def settle(self, ours: nn.Module, theirs: nn.Module) -> tuple[Timing, Timing]:
        """The timings of the two. They are taken again for as long as they show any sign that `ours` is slower."""
        taken: list[tuple[Timing, Timing]] = []
        for _ in range(_TIMINGS):
            found = self.measure({"original": theirs, "result": ours})
            taken.append((found["result"], found["original"]))
            if not any(_signs_of_loss(taken[-1])):
                return taken[-1]
        return _pooled([one for one, _ in taken]), _pooled([other for _, other in taken])

    def excuse(self, error: Exception, original: nn.Module) -> str:
        """The notice for a timing that has failed; unless the result alone is at fault.

        A training step is checked on a small batch in float64, so this may be the first one at the example's size.
        """
        if not is_out_of_memory(error):
            try:
                self.measure({"original": original})
            except Exception as own:
                error = own
            else:
                raise CheckFailed(
                    f"The converted module fails where the original does not, as it is timed ({summary(error)}). "
                    "Find the pass at fault with --skip."
                ) from error
        return f"The model could not be timed at the example's size, so it is not tuned ({summary(error)})."


def _pooled(timings: list[Timing]) -> Timing:
    middle = sorted(timings, key=lambda timing: timing.median)[len(timings) // 2]
    return dataclasses.replace(middle, quickest=min(timing.quickest for timing in timings))

"""Time the finished module as its user will call it, and give up what makes it slower than the original."""

import dataclasses
from collections.abc import Callable

import torch
from torch import nn

from normopt import trees
from normopt.conversion import tuning
from normopt.conversion.recipe import Recipe
from normopt.conversion.saving import Conversion
from normopt.graph.calls import Inputs, invoke
from normopt.graph.modules import lazy_duplicate
from normopt.graph.shapes import batch_size
from normopt.guards.entries import bare, guards_in
from normopt.host.progress import step
from normopt.host.timing import Timing
from normopt.replay.replayer import PLANNED_CALL
from normopt.report.records import Speed
from normopt.report.shortfall import Shortfall
from normopt.verification.running import all_seeded

_MARGIN = 1.03  # two copies of one model differ by up to this
_TIMINGS = 3  # before a loss is believed
_SURE_GAIN = 1.5  # with less, the same layers may be faster without their programs


def never_slower(first: Conversion, convert: Callable[[Recipe], Conversion]) -> Conversion:
    """`first`, or a conversion with fewer passes. The user's own recipe loses only its optional ones."""
    best, recipe, seconds = first, first.rewritten.recipe, first.report.seconds
    inputs = trees.fresh(first.loaded.example, first.candidate.reference.dtype)
    race = _Race(inputs, seconds)
    original, model = race.entrant(first.candidate.reference.rounded), race.entrant(first.rewritten.model)
    times = race.settle(model, original)
    at_first, needed = _speedup(times), tuple(one for one in recipe.passes if not one.optional)

    if _applied(first) - {one.name for one in needed} and at_first < _SURE_GAIN:
        layers = bare(first.rewritten.model, share_tensors=True)
        if _is_loss(times) or _is_loss(race.settle(model, layers)):
            other = convert(dataclasses.replace(recipe, passes=needed))
            if _is_loss(race.settle(model, plain := race.entrant(other.rewritten.model))):
                best, times = other, race.settle(plain, original)
    if best.report.changed and _is_loss(times) and first.options.recipe is None:
        best = convert(dataclasses.replace(recipe, passes=()))
    report = best.report
    if best is not first and not report.changed:
        times = times[1], times[1]  # it is the original
        report.shortfall = Shortfall(
            f"Nothing was optimised: the converted module ran at {at_first:.2f}x the original's speed at this input "
            "size, so the result has the original's layers. Convert at the size that you will use, or keep every "
            "pass with --no-tune (tune=False).",
            [],
        )
    elif best is not first:
        report.notices.append(f"With every pass, the module ran at {at_first:.2f}x the original's speed.")
    if report.changed and _speedup(times) * _MARGIN < 1:
        why = "your recipe's passes are kept" if _is_loss(times) else "the timings are too noisy to go by"
        report.notices.append(f"The module was slower than the original, but {why}.")
    dropped = [one.name for one in recipe.passes if one.name in _applied(first) - _applied(best)]
    changes = [f"dropped {', '.join(dict.fromkeys(dropped))}"] * bool(dropped)
    size, threads = batch_size(inputs), torch.get_num_threads()
    report.speed = Speed(times[1].median, times[0].median, _speedup(times), size, threads, changes)
    for name, more in report.seconds.items() if best is not first else ():
        seconds[name] = round(seconds.get(name, 0) + more, 3)
    report.seconds = seconds
    return best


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
    seconds: dict[str, float]

    def entrant(self, model: nn.Module) -> nn.Module:
        """One that is still to be compiled may rest its programs on what it keeps of these calls, so a copy runs."""
        if not any(guard.replayer and guard.replayer.refusal(model) for guard in guards_in(model)):
            return model
        twin = lazy_duplicate(model)
        with step("Timing", self.seconds), torch.no_grad(), all_seeded(0):
            for _ in range(PLANNED_CALL):
                invoke(twin, *trees.fresh(self.inputs))
        return twin

    def settle(self, ours: nn.Module, theirs: nn.Module) -> tuple[Timing, Timing]:
        """The timings of the two. They are taken again for as long as they show any sign that `ours` is slower."""
        taken: list[tuple[Timing, Timing]] = []
        with step("Timing", self.seconds):
            for _ in range(_TIMINGS):
                found = tuning.measure({"original": theirs, "result": ours}, self.inputs)
                taken.append((found["result"], found["original"]))
                if not any(_signs_of_loss(taken[-1])):
                    return taken[-1]
        return _pooled([one for one, _ in taken]), _pooled([other for _, other in taken])


def _pooled(timings: list[Timing]) -> Timing:
    middle = sorted(timings, key=lambda timing: timing.median)[len(timings) // 2]
    return dataclasses.replace(middle, quickest=min(timing.quickest for timing in timings))

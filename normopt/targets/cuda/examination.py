"""Check a conversion for the `cuda` target on the GPU at hand."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field

import torch
from torch import nn

from normopt import ops, trees
from normopt.errors import InputError, is_out_of_memory, summary
from normopt.graph.calls import Inputs, split
from normopt.graph.modules import duplicate
from normopt.layers.triton import arm, switches
from normopt.ops.trials import NOTHING_TO_FUSE, TORCH, TRITON, Switch, Trial
from normopt.replay.replayer import Planner
from normopt.replay.trial import replaying
from normopt.targets.base import Candidate
from normopt.targets.cuda import device as gpu
from normopt.targets.cuda import speed
from normopt.verification import running
from normopt.verification.compare import Expected
from normopt.verification.reference import Reference
from normopt.verification.tf32 import with_own_tf32, without_tf32
from normopt.verification.verdict import Verdict

NO_GPU = (
    "No GPU was found, so the module was checked on the CPU only, it was not timed, and no kernel is switched on. "
    "On a machine with a GPU, normopt.load makes the check there."
)
_CLEARLY_SLOWER = 1.02
_MOST_REASONS = 4


@dataclass
class Findings:
    problem: str | None = None  # the module is wrong on the GPU, even without kernels
    setbacks: list[str] = field(default_factory=list)  # what could not be checked, or could not be kept
    results: list[str] = field(default_factory=list)
    seconds: tuple[float, float] | None = None  # of the original and the module, if they were timed


def examine(candidate: Candidate, device: torch.device, beside_original: bool = False) -> Findings:
    """Judge a copy of the module on the device, without kernels and with. Then arm the module with what passes."""
    model, probes = candidate.model, candidate.probes
    found, name = Findings(), "the GPU"
    try:
        name = gpu.name(device)
        portable = duplicate(model).to(device)
        with without_tf32():
            reference = Reference(duplicate(candidate.reference.original).to(device), probes["example"].dtype)
            moved = {kind: gpu.place(probe.inputs, device) for kind, probe in probes.items()}
            expected = [reference.expect(inputs) for inputs in moved.values()]
            verdict = _judge(candidate, reference, portable, expected)
            if not verdict.passed:
                culprit = f" The first module that diverges is {verdict.culprit}." if verdict.culprit else ""
                found.problem = f"On {name}, the converted module differs from the original: {verdict.reason}.{culprit}"
                return found
            found.results.append(
                f"Checked on {name} too, with TF32 off: error {verdict.error:.1e} ({verdict.tolerance:.1e} is allowed)."
            )
            armed = duplicate(portable)
            makers = _judge_kernels(armed, device, reference, expected, candidate, found)
        models = {"original": reference.rounded} if beside_original else {}
        del reference, expected
        models |= {"without": portable} | ({"with": armed} if makers else {})
        _time(models, candidate.planner, moved["example"], device, found)
    except (InputError, RuntimeError) as error:  # a full or busy GPU raises from the driver, or from any library
        cause = str(error).rstrip(".") if isinstance(error, InputError) else summary(error)
        found.setbacks.append(f"The check on {name} could not be made, so no kernel is switched on. {cause}.")
        return found
    board = switches(armed)
    for path, switch in arm(model, device.type, makers).items() if makers else ():
        switch.trials = board[path].trials
    return found


def _judge(candidate: Candidate, reference: Reference, model: nn.Module, expected: list[Expected]) -> Verdict:
    """To have run out of memory is not to differ."""
    verdict = candidate.judge(reference, model, expected)
    if not verdict.passed and is_out_of_memory(verdict.reason or ""):
        raise InputError(f"The converted module's {verdict.reason}")
    return verdict


def _judge_kernels(
    armed: nn.Module,
    device: torch.device,
    reference: Reference,
    expected: list[Expected],
    candidate: Candidate,
    found: Findings,
) -> tuple[str, ...]:
    """The makers whose kernels leave the model right. Slow ones count too: at another size they may be the faster."""
    board, passed = arm(armed, device.type, gpu.makers()).values(), []
    if board and (reason := ops.triton_status().reason):
        found.setbacks.append(f"No {TRITON} kernel is switched on: {reason}.")
    for maker in dict.fromkeys(maker for switch in board for maker in switch.makers):
        for switch in board:
            switch.forced = maker
        verdict, problems = _judge(candidate, reference, armed, expected), _problems(board, maker)
        # cuDNN's is for ReLU alone, so that it is no setback where it does not serve.
        notices = found.setbacks if maker == TRITON or not verdict.passed else found.results
        if not verdict.passed:
            notices.append(f"No {maker} kernel is switched on: with them, {verdict.reason}.")
        elif not any(maker in trial.right for switch in board for trial in switch.trials.values()):
            notices.append(f"No {maker} kernel is switched on: {problems or 'no layer ran in a form that one serves'}.")
        else:
            passed.append(maker)
            notices += [f"Some {maker} kernels stay off: {problems}."] if problems else []
    for switch in board:
        switch.forced, switch.makers = None, tuple(maker for maker in switch.makers if maker in passed)
    return tuple(passed)


def _time(
    models: dict[str, nn.Module],
    planner: Callable[[], Planner] | None,
    inputs: Inputs,
    device: torch.device,
    found: Findings,
) -> None:
    """The layers time their kernels during the first call."""
    if len(models) == 1:
        return
    seconds = speed.medians(models, inputs, device)
    kept = "with" if "with" in seconds and seconds["with"] <= _CLEARLY_SLOWER * seconds["without"] else "without"
    if "with" in seconds:
        _describe_kernels(switches(models["with"]).values(), seconds, kept == "with", found)
    while "with" in seconds and kept != "with" and _overrule(switches(models["with"]).values()):
        # torch's operators may lay a result out otherwise, which is a new form for the next layer.
        with with_own_tf32():
            running.run(models["with"], inputs)
    if "original" not in seconds:
        return
    found.seconds = seconds["original"], seconds[kept]
    module = models.get("with", models["without"])
    with replaying(module, split(inputs)[2], planner) as replayer:
        if planner is None or replayer is None or not all(map(planner().takes, trees.tensors(inputs))):
            return
        seconds = speed.medians({"original": models["original"], "replayed": module}, inputs, device)
    if refusal := replayer.refusal():
        found.results.append(f"A call of the example's shape is not replayed: {refusal}.")
    else:
        found.results.append("The speed is that of a CUDA graph, which serves a shape from its third call on.")
        found.seconds = seconds["original"], seconds["replayed"]


def _winners(board: Collection[Switch]) -> list[Trial]:
    return [trial for switch in board for trial in switch.trials.values() if trial.launched != TORCH]


def _overrule(board: Collection[Switch]) -> bool:
    """The layers' choices, where the model as a whole loses by them. False if there are none."""
    for trial in (winners := _winners(board)):
        trial.launched = TORCH
    return bool(winners)


def _describe_kernels(board: Collection[Switch], seconds: dict[str, float], kept: bool, found: Findings) -> None:
    times = f"{seconds['with'] * 1e3:.2f} ms with them, {seconds['without'] * 1e3:.2f} ms without"
    if not _winners(board):
        outcome = "The kernels are right, but none is faster than torch at the example's shape"
    elif not kept:
        outcome = f"The kernels are right, but stay off at the example's shape: the model takes {times}"
    else:
        won = Counter(maker for switch in board for maker in {t.launched for t in switch.trials.values()} - {TORCH})
        counts = " and ".join(f"{maker} kernels are on in {count}" for maker, count in sorted(won.items()))
        outcome = f"{counts} of {len(board)} layers at the example's shape: {times}"
    found.results.append(f"{outcome}. Each other input shape gets a trial of its own when it is first seen.")


def _problems(board: Iterable[Switch], maker: str) -> str:
    """The reasons for which its kernels failed, the commonest first."""
    trials = (trial for switch in board for trial in switch.trials.values())
    reasons = Counter(trial.problems[maker] for trial in trials if maker in trial.problems)
    del reasons[NOTHING_TO_FUSE]
    return "; ".join(f"{reason} (in {count} trials)" for reason, count in reasons.most_common(_MOST_REASONS))

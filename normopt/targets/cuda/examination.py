"""Check a conversion for the `cuda` target on the GPU at hand."""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from normopt import ops, trees
from normopt.errors import InputError, summary
from normopt.graph.calls import invoke
from normopt.graph.modules import duplicate
from normopt.host import timing
from normopt.layers.triton import arm, switches
from normopt.ops.trials import Switch
from normopt.targets.base import Candidate
from normopt.verification.compare import Expected, Tolerance
from normopt.verification.judge import judge
from normopt.verification.reference import Reference
from normopt.verification.running import run
from normopt.verification.tf32 import without_tf32

NO_GPU = (
    "No GPU was found, so the module was checked on the CPU only and no Triton kernel is switched on. "
    "On a machine with a GPU, normopt.load makes the check there."
)
_CLEARLY_SLOWER = 1.02
_MOST_REASONS = 4


@dataclass
class Findings:
    problem: str | None = None  # the module is wrong on the GPU, even without kernels
    setbacks: list[str] = field(default_factory=list)  # what could not be checked, or could not be kept
    results: list[str] = field(default_factory=list)


def find_gpu(inputs: tuple[Any, ...]) -> torch.device | None:
    """The GPU that the inputs are on, or else the current one."""
    if own := next((x.device for x in trees.tensors(inputs) if x.is_cuda), None):
        return own
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def examine(candidate: Candidate, device: torch.device) -> Findings:
    """Judge a copy of the module on the device, without kernels and with. If both pass, arm the module, where it is."""
    model, probes, tolerance = candidate.model, candidate.probes, candidate.tolerance
    found = Findings()
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else str(device)
    try:
        portable = duplicate(model).to(device)
        with without_tf32():
            reference = Reference(duplicate(candidate.reference.original).to(device), probes["example"].dtype)
            moved = {kind: trees.map_tensors(lambda x: x.to(device), probe.inputs) for kind, probe in probes.items()}
            expected = [reference.expect(inputs) for inputs in moved.values()]
            verdict = judge(reference, portable, expected, tolerance)
            if not verdict.passed:
                culprit = f" The first module that diverges is {verdict.culprit}." if verdict.culprit else ""
                found.problem = f"On {name}, the converted module differs from the original: {verdict.reason}.{culprit}"
                return found
            found.results.append(
                f"Checked on {name} too, with TF32 off: error {verdict.error:.1e} ({verdict.tolerance:.1e} is allowed)."
            )
            armed = duplicate(portable)
            if not (board := arm(armed, device.type)):
                return found
            if refusal := ops.triton_status().reason or _judge_kernels(armed, reference, expected, tolerance):
                found.setbacks.append(f"No Triton kernel is switched on: {refusal}.")
                return found
        del reference, expected
        found.results.append(_time_kernels(armed, portable, moved["example"], device))
    except (InputError, torch.OutOfMemoryError) as error:
        cause = str(error).rstrip(".") if isinstance(error, InputError) else summary(error)
        found.setbacks.append(f"The check on {name} could not be made, so no Triton kernel is switched on. {cause}.")
        return found
    if problems := _problems(board.values()):
        found.setbacks.append(f"Some Triton kernels stay off: {problems}.")
    for path, switch in arm(model, device.type).items():
        switch.trials = board[path].trials
    return found


def _judge_kernels(
    armed: nn.Module, reference: Reference, expected: list[Expected], tolerance: Tolerance
) -> str | None:
    """Why the model may not have kernels. Slow ones take part too: at another batch size they may be the faster."""
    board = switches(armed).values()
    for switch in board:
        switch.regardless_of_speed = True
    verdict = judge(reference, armed, expected, tolerance)
    for switch in board:
        switch.regardless_of_speed = False
    if not verdict.passed:
        return f"with them, {verdict.reason}"
    if not any(trial.problem is None for switch in board for trial in switch.trials.values()):
        return _problems(board) or "no layer that has one ran in a form that it serves"
    return None


def _time_kernels(armed: nn.Module, portable: nn.Module, inputs: tuple[Any, ...], device: torch.device) -> str:
    """Let each layer time its kernel, and overrule them all if the model as a whole loses."""
    run(armed, inputs)
    board = switches(armed).values()
    winners = [won for switch in board if (won := [trial for trial in switch.trials.values() if trial.won])]
    others = "Each other input shape gets a trial of its own when it is first seen."
    if not winners:
        return f"The Triton kernels are right, but none is faster than torch at the example's shape. {others}"

    def call(model: nn.Module) -> None:
        invoke(model, *trees.fresh(inputs))  # a model may write to its input

    with torch.no_grad():
        calls = {"with": functools.partial(call, armed), "without": functools.partial(call, portable)}
        timings = timing.time_interleaved(calls, seconds=0, min_rounds=7, turn=0.02, device=device)
    seconds = {name: found.median for name, found in timings.items()}
    times = f"{seconds['with'] * 1e3:.2f} ms with them, {seconds['without'] * 1e3:.2f} ms without"
    if seconds["with"] > _CLEARLY_SLOWER * seconds["without"]:
        for trial in (trial for won in winners for trial in won):
            trial.speedup = seconds["without"] / seconds["with"]
        return f"The Triton kernels are right, but stay off at the example's shape: the model takes {times}. {others}"
    return f"Triton kernels are on in {len(winners)} of {len(board)} layers at the example's shape: {times}. {others}"


def _problems(board: Iterable[Switch]) -> str:
    """The reasons for which kernels failed, the commonest first."""
    reasons = Counter(trial.problem for switch in board for trial in switch.trials.values() if trial.problem)
    return "; ".join(f"{reason} (in {count} trials)" for reason, count in reasons.most_common(_MOST_REASONS))

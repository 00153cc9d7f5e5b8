"""Compare a noisy model with a runtime that draws its own noise, by the mean and the spread of many runs."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normopt.graph.modules import seeded
from normopt.verification.compare import Expected, Tolerance, by_name, compare, named_numbers, scale_of
from normopt.verification.scales import scattered
from normopt.verification.verdict import Difference

RUNS = 32
_ELEMENTS = 2048  # of each output
_SHUFFLES = 200


def sample_runs(output_for: Callable[[int], Any], numbers: Callable[[Any], Any] = named_numbers) -> dict[str, Tensor]:
    """For each output whose size does not vary, some of its elements in a row for each seed."""
    rows: dict[str, list[tuple[int, Tensor]]] = {}
    for seed in range(1, RUNS + 1):
        for name, x in (numbers(output_for(seed)) or {}).items():
            rows.setdefault(name, []).append((x.numel(), x.cpu().flatten()[scattered(x.numel(), _ELEMENTS)].real))
    return {
        name: torch.stack([row for _, row in found])
        for name, found in rows.items()
        if len(found) == RUNS and len({size for size, _ in found}) == 1
    }


def compare_runs(expected: Expected, output_for: Callable[[int], Any], tolerance: Tolerance) -> list[Difference]:
    """An output that the noise does not reach is compared as ever."""
    assert expected.runs is not None
    theirs, ours = expected.runs(), sample_runs(output_for, lambda output: by_name(expected, output))
    found = []
    for plain in compare(expected, output_for(0), tolerance):
        a, b = theirs.get(plain.name), ours.get(plain.name)
        if a is None and plain.name in expected.outputs:
            found.append(Difference(plain.name, math.inf, 0.0, "cannot be checked: noise decides its shape"))
        elif a is None or b is None or not math.isfinite(plain.error) or ((a == a[0]).all() and (b == b[0]).all()):
            found.append(plain)
        else:
            scale = scale_of(expected.outputs[plain.name]) or 1.0
            slack = tolerance.allowed(expected.dtype, scale, expected.rounding[plain.name])
            found.append(_difference(plain.name, torch.cat([a, b]).double().nan_to_num(0, 0, 0) / scale, slack))
    return found


def _difference(name: str, runs: Tensor, slack: float) -> Difference:
    """A permutation test: the two sets of runs may differ somewhat more than any two halves of them shuffled do."""
    with seeded():
        orders = [torch.arange(len(runs)), *(torch.randperm(len(runs)) for _ in range(_SHUFFLES))]
    first = (torch.stack(orders) < RUNS).to(runs) / RUNS
    second = 1 / RUNS - first
    runs = runs - runs.mean(0)
    unit = runs.std(0) + max(slack, 1e-12)  # so that each element counts alike, whatever its scale
    runs = runs / unit
    shifts = (((first - second) @ runs).abs() - slack / unit).clamp(min=0)
    spreads = [
        ((half @ runs.square()) - (half @ runs).square()).clamp(min=0).mean(1).sqrt() for half in (first, second)
    ]
    least = float((slack / unit).median()) + 1e-12
    ratio = ((spreads[1] + least) / (spreads[0] + least)).log().abs()
    if ratio[0] > max(2 * float(ratio[1:].max()), 0.05):
        times = float(spreads[1][0] / spreads[0][0])
        return Difference(name, math.inf, 0.0, f"varies {times:.2f} times as much from run to run as the original's")
    typical = float(unit.square().mean().sqrt())
    overall, largest = (
        (float(shift[0]) * typical, max(1.5 * float(shift[1:].max()) * typical, slack))
        for shift in (shifts.square().mean(1).sqrt(), shifts.amax(1))
    )
    notice = (
        f"The model draws random noise, and this runtime draws its own, so only the mean and the spread of {RUNS} runs "
        "were compared with the original's. An error that is small beside the noise would not show."
    )
    return Difference(name, *(largest if largest[0] > largest[1] else overall), notice=notice)

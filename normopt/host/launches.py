"""Times a call on a GPU twice over: what it costs the host to launch, and what it costs the device to run."""

import statistics
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import NamedTuple

import torch

_ROUNDS, _REPEATS = 3, 5
_LEAST_CYCLES, _MOST_CYCLES = 1 << 20, 1 << 25  # about 0.6 ms and 20 ms


class Cost(NamedTuple):
    """Seconds per call."""

    host: float
    device: float  # all that is left of it in a CUDA graph

    @property
    def launched(self) -> float:
        """From Python, where the two overlap."""
        return max(self)


def time_launches(callables: Mapping[str, Callable[[], object]], device: torch.device) -> dict[str, Cost]:
    """The callables must have run before. They take turns, so that a change of the GPU's clock falls on all alike."""
    samples: dict[str, list[Cost]] = {name: [] for name in callables}
    cycles = _LEAST_CYCLES
    with torch.cuda.device(device):
        for _ in range(_ROUNDS):
            for name, function in callables.items():
                cost, queued = _behind_a_wait(function, cycles)
                while not queued and cycles < _MOST_CYCLES:
                    cycles *= 2
                    cost, queued = _behind_a_wait(function, cycles)
                samples[name].append(cost)
    return {name: Cost(*map(statistics.median, zip(*costs, strict=True))) for name, costs in samples.items()}


def _behind_a_wait(function: Callable[[], object], cycles: int) -> tuple[Cost, bool]:
    """The GPU spins while the calls are launched, and then runs them with no gaps, if all were queued by then."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(cycles)
    start.record()
    began = perf_counter()
    for _ in range(_REPEATS):
        function()
    host = perf_counter() - began
    end.record()
    queued = not start.query()
    end.synchronize()
    return Cost(host / _REPEATS, start.elapsed_time(end) / 1000 / _REPEATS), queued

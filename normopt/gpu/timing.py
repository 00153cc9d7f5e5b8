"""Time callables on a GPU, with CUDA events."""

import statistics
from collections.abc import Callable, Mapping
from time import perf_counter

import torch


def time_on(
    device: torch.device, calls: Mapping[str, Callable[[], object]], *, turn: float = 5e-4, rounds: int = 5
) -> dict[str, float]:
    """Median seconds per call. The callables take turns of about `turn` seconds each.

    Calls in a turn follow each other without a wait, as in a model. So the time is the GPU's where it has enough to
    do, and the host's where launching takes longer than running.
    """
    repeats = {}
    for name, call in calls.items():
        call()  # compiles, or searches for an algorithm
        repeats[name] = min(max(round(turn / max(_seconds(device, call, 1), 1e-6)), 2), 1000)
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for number in range(rounds):
        for name in list(calls)[:: -1 if number % 2 else 1]:
            samples[name].append(_seconds(device, calls[name], repeats[name]))
    return {name: statistics.median(times) for name, times in samples.items()}


def _seconds(device: torch.device, call: Callable[[], object], repeats: int) -> float:
    if device.type == "cpu":  # for Triton's interpreter
        began = perf_counter()
        for _ in range(repeats):
            call()
        return (perf_counter() - began) / repeats
    stream = torch.cuda.current_stream(device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    stream.synchronize()
    call()  # so that the clock does not start on an idle GPU that is waiting for its first launch
    start.record(stream)
    for _ in range(repeats):
        call()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) / 1000 / repeats

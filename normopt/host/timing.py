"""Times several callables fairly on a noisy machine."""

import gc
import math
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter, sleep

import torch


@dataclass(frozen=True)
class Timing:
    median: float  # seconds per call
    spread: float  # the interquartile range, as a fraction of the median
    rounds: int
    quickest: float = 0.0  # seconds per call in the best round, which other work has disturbed least


def time_interleaved(
    callables: Mapping[str, Callable[[], object]],
    *,
    seconds: float = 1.0,
    min_rounds: int = 5,
    warmup: int = 2,
    turn: float = 0.01,
    pause: float = 0.0,
    device: torch.device | None = None,
    enough: float = math.inf,
) -> dict[str, Timing]:
    """Times the callables in turns, so that a slow spell of the machine falls on all of them alike.

    Each is first called `warmup` times, untimed. Rounds then go on until `seconds` have passed in all, and
    `min_rounds` are done. A quick callable is called again and again for a `turn`, which would otherwise measure the
    clock, and the cache that the one before left behind. On a GPU the calls follow each other without a wait, as in a
    model: the time is the GPU's where it has enough to do, and the host's where launching takes longer than running.
    A `pause` before each turn lets the threads of another runtime stop spinning; a quick callable is then warmed again.
    No round follows once all calls have taken `enough` seconds, and a callable that would use that up warms up once.
    """
    if min_rounds < 1 or warmup < 1:
        raise ValueError("timing needs at least one round and one warm-up call")
    repeats, spent = {}, 0.0
    for name, function in callables.items():
        first = _time(function, 1, device)
        times = [first, *(_time(function, 1, device) for _ in range(warmup - 1) if first * warmup * 4 < enough)]
        repeats[name], spent = max(1, int(turn / max(min(times), 1e-7))), spent + sum(times)

    order = list(callables)
    samples: dict[str, list[float]] = {name: [] for name in order}
    collecting = gc.isenabled()
    gc.disable()
    try:
        deadline = perf_counter() + seconds
        while order and (len(samples[order[0]]) < min_rounds or perf_counter() < deadline):
            for name in order:
                if pause:
                    sleep(pause)
                    if repeats[name] > 1:
                        callables[name]()
                samples[name].append(_time(callables[name], repeats[name], device))
            # Each inherits the cache and the heap of the one before, so vary who that is.
            order[1:] = reversed(order[1:])
            if (spent := spent + sum(samples[name][-1] * repeats[name] for name in order)) >= enough:
                break
    finally:
        if collecting:
            gc.enable()
    return {name: _summarize(times) for name, times in samples.items()}


def _time(function: Callable[[], object], repeats: int, device: torch.device | None) -> float:
    if device is None or device.type != "cuda":
        began = perf_counter()
        for _ in range(repeats):
            function()
        return (perf_counter() - began) / repeats
    stream = torch.cuda.current_stream(device)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    stream.synchronize()
    function()  # so that the clock does not start on an idle GPU that is waiting for its first launch
    start.record(stream)
    for _ in range(repeats):
        function()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) / 1000 / repeats


def _summarize(times: list[float]) -> Timing:
    median = statistics.median(times)
    low, _, high = statistics.quantiles(times, method="inclusive") if len(times) > 1 else (median,) * 3
    return Timing(median, (high - low) / median, len(times), min(times))

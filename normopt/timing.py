"""Times several callables fairly on a noisy machine."""

import gc
import statistics
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from time import perf_counter

# Shorter turns would measure the clock, and the cache that the previous callable left behind.
_SHORTEST_TURN = 0.01


@dataclass(frozen=True)
class Timing:
    median: float  # seconds per call
    spread: float  # the interquartile range, as a fraction of the median
    rounds: int


def time_interleaved(
    callables: Mapping[str, Callable[[], object]], *, seconds: float = 1.0, min_rounds: int = 5, warmup: int = 2
) -> dict[str, Timing]:
    """Times the callables in turns, so that a slow spell of the machine falls on all of them alike.

    Each is first called `warmup` times, untimed. Rounds then go on until `seconds` have passed in all, and
    `min_rounds` are done. A quick callable is called many times per turn. One that starts asynchronous work must
    wait for it.
    """
    if min_rounds < 1 or warmup < 1:
        raise ValueError("timing needs at least one round and one warm-up call")
    repeats = {}
    for name, function in callables.items():
        quickest = min(_time(function, 1) for _ in range(warmup))
        repeats[name] = max(1, int(_SHORTEST_TURN / max(quickest, 1e-7)))

    order = list(callables)
    samples: dict[str, list[float]] = {name: [] for name in order}
    collecting = gc.isenabled()
    gc.disable()
    try:
        deadline = perf_counter() + seconds
        while order and (len(samples[order[0]]) < min_rounds or perf_counter() < deadline):
            for name in order:
                samples[name].append(_time(callables[name], repeats[name]))
            # Each inherits the cache and the heap of the one before, so vary who that is.
            order[1:] = reversed(order[1:])
    finally:
        if collecting:
            gc.enable()
    return {name: _summarize(times) for name, times in samples.items()}


def _time(function: Callable[[], object], repeats: int) -> float:
    start = perf_counter()
    for _ in range(repeats):
        function()
    return (perf_counter() - start) / repeats


def _summarize(times: list[float]) -> Timing:
    median = statistics.median(times)
    low, _, high = statistics.quantiles(times, method="inclusive") if len(times) > 1 else (median,) * 3
    return Timing(median, (high - low) / median, len(times))

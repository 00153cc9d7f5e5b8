import gc
import itertools

import pytest

from normopt.host import timing
from normopt.host.timing import Timing, time_interleaved


class Clock:
    """Moves only when a job runs, so that these tests do not depend on the machine."""

    def __init__(self):
        self.now, self.log = 0.0, []

    def job(self, name, durations):
        durations = iter(durations)

        def run():
            self.log.append(name)
            self.now += next(durations)

        return run


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr(timing, "perf_counter", lambda: clock.now)
    return clock


def test_median_and_spread_leave_out_the_warm_up_and_outliers(clock):
    result = time_interleaved({"a": clock.job("a", [100, 100, 1, 2, 4, 3, 50])}, seconds=0)
    assert result == {"a": Timing(median=3, spread=2 / 3, rounds=5, quickest=1)}


def test_callables_take_turns_in_a_changing_order(clock):
    jobs = {name: clock.job(name, itertools.repeat(1)) for name in "abc"}
    time_interleaved(jobs, seconds=0, min_rounds=3, warmup=1)
    assert "".join(clock.log) == "abc" + "abc" + "acb" + "abc"


def test_a_quick_callable_repeats_within_its_turn_until_the_time_is_up(clock):
    result = time_interleaved({"a": clock.job("a", itertools.repeat(2**-12))}, seconds=1)["a"]
    assert result.median == 2**-12
    assert len(clock.log) > 10 * result.rounds
    assert 1 <= clock.now < 1.1


def test_a_pause_and_the_cold_call_after_it_are_not_timed(clock, monkeypatch):
    monkeypatch.setattr(timing, "sleep", lambda seconds: clock.job("pause", [seconds])())
    job = clock.job("a", [1, 9, 1, 1, 9, 1, 1])
    assert time_interleaved({"a": job}, seconds=0, min_rounds=2, warmup=1, turn=2, pause=5)["a"].median == 1
    assert clock.log == ["a", *["pause", "a", "a", "a"] * 2]


def test_an_error_restores_garbage_collection(clock):
    with pytest.raises(StopIteration):
        time_interleaved({"a": clock.job("a", [1, 1, 1])})
    assert gc.isenabled()


def test_bad_options():
    with pytest.raises(ValueError, match="at least one round"):
        time_interleaved({}, min_rounds=0)


def test_slow_callables_are_called_only_twice_once_that_is_enough(clock):
    jobs = {name: clock.job(name, itertools.repeat(0.4)) for name in "ab"}
    assert time_interleaved(jobs, enough=1.0)["a"].median == pytest.approx(0.4)
    assert "".join(clock.log) == "abab"

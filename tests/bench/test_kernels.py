import dataclasses
import json
import math

import pytest
import torch

from normopt.bench import kernel_cases, kernels
from normopt.bench.kernels import benchmark_kernels
from normopt.host.timing import Timing

ONE_CASE = "renorm 10x10x10 dim 0"


@pytest.fixture
def untimed(monkeypatch):
    """Calls each contender once, and says that the nth took n seconds."""

    def call_once(calls, seconds):
        for call in calls.values():
            call()
        return {name: Timing(place, 0.0, 1) for place, name in enumerate(calls, 1)}

    monkeypatch.setattr(kernels, "time_interleaved", call_once)


def test_rows_progress_and_silence(capsys):
    before, told = torch.get_num_threads(), []
    rows = benchmark_kernels(threads=(2, 1), only=ONE_CASE, with_compile=False, progress=told.append, seconds=0)
    assert told == [f"{ONE_CASE}, 2 threads", f"{ONE_CASE}, 1 thread"]
    assert [row.threads for row in rows] == [2, 1]
    for row in rows:
        assert row.pytorch == min(row.spellings.values()) == row.spellings[row.pytorch_spelling]
        assert row.speedup == row.pytorch / row.ours
        assert row.floor > 0 and row.compiled is None
        assert json.loads(json.dumps(dataclasses.asdict(row)))["operation"] == "renorm"
    assert torch.get_num_threads() == before
    assert capsys.readouterr() == ("", "")


def test_every_case_runs_and_agrees_with_pytorch(untimed, monkeypatch):
    make = kernel_cases._random

    def shrunk(*shape, **options):
        # The channels must stay, to match their parameters.
        large = math.prod(shape) > 10**6 and shape[0] != 1536
        return make(*(min(n, 9) if large and not (d == 1 and n == 256) else n for d, n in enumerate(shape)), **options)

    monkeypatch.setattr(kernel_cases, "_random", shrunk)
    rows = benchmark_kernels(threads=(1,), with_compile=False)
    assert [(row.operation, row.case) for row in rows] == [(c.operation, c.name) for c in kernel_cases.cases()]
    assert {row.speedup for row in rows} == {2}


def test_a_wrong_kernel_is_not_timed(monkeypatch):
    monkeypatch.setattr(kernels.ops, "renorm", lambda x, *_: x)
    with pytest.raises(RuntimeError, match="disagree"):
        benchmark_kernels(only=ONE_CASE, with_compile=False)


def test_the_compiled_column(untimed, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    (row,) = benchmark_kernels(threads=(1,), only=ONE_CASE)
    assert (row.compiled, row.compile_error) == (5, None)

    def fail(*_):
        raise RuntimeError("no compiler\nand a long trace")

    monkeypatch.setattr(torch, "compile", lambda function, **_: fail)
    (row,) = benchmark_kernels(threads=(1,), only=ONE_CASE)
    assert (row.compiled, row.compile_error) == (None, "no compiler")


def test_an_operations_name_selects_only_that_operation():
    assert {case.operation for case in kernels._select(list(kernel_cases.cases()), "std")} == {"std"}


def test_bad_options():
    with pytest.raises(ValueError, match="the operations are std, standardize_weight"):
        benchmark_kernels(only="softmax")
    with pytest.raises(ValueError, match="positive"):
        benchmark_kernels(threads=(0,))

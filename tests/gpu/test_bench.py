"""The GPU benchmark's code, at tiny sizes. Nothing here depends on a clock."""

import json
import math
import multiprocessing.dummy
import pickle
import time

import pytest
import typer
from gpu import devices
from gpu.devices import DEVICE, ON_GPU, large
from typer.testing import CliRunner

from normopt import ops
from normopt.bench import gpu, gpu_cases
from normopt.bench.gpu_cases import Bench, cases
from normopt.cli.bench_gpu import bench_gpu
from normopt.host import timing


@pytest.fixture
def bench(monkeypatch):
    devices.prepare(monkeypatch)
    monkeypatch.setattr(timing, "time_interleaved", lambda calls, **_: dict.fromkeys(calls, timing.Timing(1e-5, 0, 1)))
    return Bench(DEVICE, rehearsal=True)


def command(line):
    app = typer.Typer()
    app.command()(bench_gpu)
    return CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.mark.parametrize("name", [pytest.param(case.name, marks=large if case.is_model else ()) for case in cases()])
def test_each_case_agrees_with_pytorch(bench, name):
    (row,) = gpu.benchmark_gpu(bench, 1e9, name, compile_until=-math.inf)
    assert (row.error, row.ours, row.compiled) == (None, 1e-5, None)


def test_the_table_names_missed_goals_and_a_wrong_case_fails_alone(bench, monkeypatch):
    monkeypatch.setattr(gpu, "find_bench", lambda rehearsal: bench)
    monkeypatch.setattr(gpu, "copy_bandwidth", lambda bench: 1e9)
    result = command("--rehearse --seconds 0 --only NCHW --json")
    assert result.exit_code == 0
    assert gpu.GpuRow(**json.loads(result.stdout)["rows"][0]).missed() == ["2x", "80%"]

    monkeypatch.setattr(ops, "group_norm_act", lambda x, *_, **__: x)
    result = command("--rehearse --seconds 0 --only NCHW")
    assert (result.exit_code, result.stdout.count("1.00x"), result.stdout.count("failed")) == (1, 3, 1)
    assert "disagree" in result.stderr
    assert command("--rehearse --only nothing").exit_code == 2


@pytest.mark.parametrize(
    ("pytorch", "compiled", "missed", "answered"),
    [(2.1, 0.96, [], True), (1.9, 0.9, ["2x", "compiled"], True), (2.1, None, [], False)],
)
def test_a_model_is_held_to_eager_and_to_torch_compile(pytorch, compiled, missed, answered):
    row = gpu.GpuRow("model", 2, True, 1.0, pytorch, compiled)
    assert (row.missed(), row.is_answered()) == (missed, answered)


def test_each_model_is_compiled_ahead_and_can_be_sent_to_a_worker(bench, monkeypatch):
    sent, converted = [], []
    monkeypatch.setattr(type(multiprocessing.get_context("spawn")), "Pool", staticmethod(multiprocessing.dummy.Pool))
    monkeypatch.setattr(gpu, "_compile", lambda *work: sent.append(pickle.loads(pickle.dumps(work))[0].name))
    monkeypatch.setattr(gpu_cases, "_converted", lambda name, *_: converted.append(name))
    gpu._compile_ahead(models := [case for case in cases() if case.is_model], bench, time.monotonic() + 600)
    assert sorted(sent) == sorted(case.name for case in models) and len(models) == len(converted) == 12


def test_the_interpreter_is_never_timed_by_accident(bench):
    result = command("--rehearse" if ON_GPU else "")
    assert result.exit_code == 3 and "TRITON_INTERPRET" in result.stderr

"""Time a bundle's module and exported files beside the original."""

import functools
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from normopt import trees
from normopt.bench.memory import peak_bytes
from normopt.bench.peers import precision, prepare
from normopt.bundle.opening import Architecture
from normopt.conversion.reopening import Reopened
from normopt.conversion.training_step import TrainingStep, step_inputs
from normopt.errors import CheckFailed, InputError, summary
from normopt.formats import FORMATS
from normopt.graph import shapes
from normopt.graph.calls import Inputs, invoke
from normopt.graph.modules import cast, snapshot
from normopt.host.progress import quiet, step
from normopt.host.timing import time_interleaved
from normopt.models.memory import require_affordable_like
from normopt.replay.replayer import PLANNED_CALL
from normopt.verification.running import all_seeded

_AMONG_PEERS: dict[str, Any] = {"turn": 0.06, "pause": 0.02}


@dataclass(frozen=True)
class Row:
    name: str
    median: float  # seconds per batch
    spread: float  # the interquartile range, as a fraction of the median
    throughput: float  # items per second
    speedup: float  # over the original
    peak_bytes: int | None  # how far resident memory rises during a call; weights are not counted
    setup_seconds: float | None = None  # for a peer: how long it took to compile or export
    format: str | None = None  # for an exported file
    precision: str | None = None  # for a peer: the type that it computes in


@dataclass(frozen=True)
class StepTimings:
    batch_size: int
    rows: list[Row]  # a training step of the original, and one of the module


@dataclass(frozen=True)
class BundleTimings:
    batch_size: int
    threads: int
    rows: list[Row]  # the original, the module, the files, the peers
    fastest: str  # of the original, the module and the files
    notices: list[str]
    training: StepTimings | None = None  # for a bundle that was converted with --train


def _time_steps(original: nn.Module, module: nn.Module, inputs: Inputs, seconds: float) -> StepTimings:
    with step("Timing a training step"), all_seeded(0):
        inputs, models = step_inputs(original, inputs), {"original": original, "module": module}
        calls = {name: functools.partial(TrainingStep(model), inputs) for name, model in models.items()}
        timings = time_interleaved(calls, seconds=seconds, min_rounds=3, warmup=1)
        peaks = {name: peak_bytes(call) for name, call in calls.items()}
    batch, base = shapes.batch_size(inputs) or 1, timings["original"].median
    rows = [
        Row(name, t.median, t.spread, batch / t.median, base / t.median, peaks[name]) for name, t in timings.items()
    ]
    return StepTimings(batch, rows)


def module_speedup(
    original: nn.Module, module: nn.Module, inputs: Inputs, dtype: torch.dtype, train: bool, seconds: float
) -> float:
    """As the row of the module in `time_bundle`, for one that is at hand. With `train`, as that of its step."""
    inputs, models = trees.fresh(inputs, dtype), {"original": cast(snapshot(original), dtype).eval(), "module": module}
    if train:
        return _time_steps(models["original"], module, inputs, seconds).rows[1].speedup
    with step("Timing"), torch.no_grad():
        calls = {name: functools.partial(invoke, model, *inputs) for name, model in models.items()}
        timings = time_interleaved(calls, seconds=seconds, warmup=PLANNED_CALL)
    return timings["original"].median / timings["module"].median


def time_bundle(
    folder: str | os.PathLike[str],
    model: Architecture | None,
    batch: int | None,
    threads: int | None,
    seconds: float,
    peers: Iterable[str] = (),
    second_runtimes: bool = False,
) -> BundleTimings:
    bundle = Reopened(folder)
    if altered := bundle.manifest.altered_files(bundle.folder):
        raise CheckFailed(" ".join(altered.values()))
    own_batch = shapes.batch_size(bundle.example) or 1
    step_batch = batch or own_batch  # nobody trains on one item
    batch = batch or (1 if "batch" in bundle.probes else own_batch)
    if batch != own_batch and "batch" not in bundle.probes:
        raise InputError(f"This model takes only a batch of {own_batch}. Leave out --batch-size.")
    before = torch.get_num_threads()
    torch.set_num_threads(threads or before)
    try:
        with step("Loading"):
            candidate = bundle.passing_module(model)
            original, module = candidate.reference.rounded, candidate.model
            if batch > own_batch:
                require_affordable_like(original, bundle.example, batch, flag="--batch-size")
            inputs = shapes.with_batch(bundle.example, batch)
            calls: dict[str, Callable[[], Any]] = {
                "original": functools.partial(invoke, original, *inputs),
                "module": functools.partial(invoke, module, *inputs),
            }
            notices = []
            for name, written in bundle.exports.items():
                format = FORMATS[name]
                if format.untimed:
                    notices.append(f"{format.path} is not timed: {format.untimed}.")
                elif written.dynamic_batch or batch == own_batch:
                    path, arguments = bundle.folder / format.path, written.arguments(inputs)
                    with quiet():
                        calls[format.path] = functools.partial(format.load(path), *arguments)
                    if second_runtimes and format.second and format.second.installed():
                        label = f"{format.path} on {format.second.name}"
                        try:
                            call = functools.partial(format.second.load(path), *arguments)
                            call()
                            calls[label] = call
                        except Exception as error:
                            notices.append(f"{label} is not timed: {summary(error)}")
                else:
                    notices.append(f"{format.path} is not timed: it takes only a batch of {own_batch}.")
        own, setup = list(calls), {}
        for name in peers:
            try:
                with step(f"Preparing {name}"), quiet():
                    start = time.perf_counter()
                    calls[name] = prepare(name, original, inputs)
                    setup[name] = time.perf_counter() - start
            except Exception as error:
                notices.append(f"{name} is not timed: {summary(error)}")
        with step("Timing"), torch.no_grad():
            peaks = {name: peak_bytes(call) for name, call in calls.items()}
            timings = time_interleaved(calls, seconds=seconds, warmup=2, **(_AMONG_PEERS if setup else {}))
        training = None
        if bundle.manifest.train:
            try:
                training = _time_steps(original, module, shapes.with_batch(bundle.example, step_batch), seconds)
            except Exception as error:
                notices.append(f"A training step is not timed: {summary(error)}")
    finally:
        torch.set_num_threads(before)
    base = timings["original"].median
    formats = {FORMATS[name].path: name for name in bundle.exports}
    rows = [
        Row(
            name, t.median, t.spread, batch / t.median, base / t.median, peaks[name], setup.get(name),
            formats.get(name), precision(name, original) if name in setup else None,
        )
        for name, t in timings.items()
    ]  # fmt: skip
    fastest = min(own, key=lambda name: timings[name].median)
    return BundleTimings(batch, threads or before, rows, fastest, notices, training)

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normopt.errors import InputError, is_out_of_memory, summary
from normopt.formats.base import Format, Runtime
from normopt.formats.subject import Runner
from normopt.graph.calls import Inputs
from normopt.graph.modules import duplicate
from normopt.host.progress import step
from normopt.report.records import Report
from normopt.targets.base import Candidate, Target, Timer
from normopt.targets.cuda import device as gpu
from normopt.targets.cuda import examination, speed
from normopt.verification import running
from normopt.verification.tf32 import without_tf32


class Cuda(Target):
    recipe, training_recipe = "cuda", "train-cuda"
    any_device = examined = True
    precisions = ("bf16", "fp16")

    def timer(self, example: Inputs) -> Timer | None:
        device = gpu.find(example)
        return None if device is None else functools.partial(speed.time_stages, device)

    def placed(self, model: nn.Module, example: Inputs) -> Callable[..., Any]:
        device = gpu.find(example)
        if device is None:
            return model
        with _needing_memory():
            twin = duplicate(model).to(device)
        return _needing_memory()(_fed_on(device, lambda *inputs: running.run(twin, inputs)))

    def runtime(self, format: Format) -> Runtime | None:
        if format.load_on is None or (device := gpu.find(())) is None:
            return None
        return Runtime(gpu.name(device), functools.partial(_load, format.load_on, device), lambda: True)

    def check(self, candidate: Candidate, report: Report) -> list[str]:
        device = gpu.find(candidate.probes["example"].inputs)
        if device is None:
            report.notices.append(examination.NO_GPU)
            return []
        with step("Checking on the GPU", report.seconds):
            found = examination.examine(candidate, device, beside_original=bool(report.speed) and not report.train)
        if report.speed and report.train:  # tuning has timed its steps; the examination times only calls
            report.speed = dataclasses.replace(report.speed, device=gpu.name(device))
        elif report.speed and found.seconds:
            before, after = found.seconds
            report.speed = dataclasses.replace(
                report.speed, original=before, converted=after, speedup=before / after, device=gpu.name(device)
            )
        else:
            report.speed = None  # tuning timed kernels that are not switched on after all
        report.notices += found.results + found.setbacks
        report.problems += filter(None, [found.problem])
        return found.setbacks


@contextlib.contextmanager
def _needing_memory() -> Iterator[None]:
    """The CPU rounds otherwise, so it cannot take a budget's measurement over unasked."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(
            f"The GPU has too little memory to measure the accuracy ({summary(error)}). Free some, or measure on the "
            "CPU by setting CUDA_VISIBLE_DEVICES to nothing."
        ) from error


def _load(load_on: Callable[[Path, torch.device], Runner], device: torch.device, path: Path) -> Runner:
    return _fed_on(device, load_on(path, device))


def _fed_on(device: torch.device, runner: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        moved = gpu.place(inputs, device)
        with without_tf32():
            return runner(*moved)

    return run

"""StableHLO through torch-xla, run on XLA's CPU device. torch-xla is only ever imported in a child process."""

import importlib.metadata
import os
import platform
import sys
from pathlib import Path

import torch
from torch import Tensor

from normopt.formats import pt2
from normopt.formats.base import Format, Runner, Subject, Written
from normopt.formats.screening import screen_stablehlo
from normopt.formats.stablehlo.readme import write_readme
from normopt.host.child import Child

# Without these, torch-xla, jax and libtpu look for a TPU, and may ask a cloud metadata server about it.
WITHOUT_TPU = {
    "PJRT_DEVICE": "CPU",
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
}
worker = Child("XLA", "torch_xla", WITHOUT_TPU)


def missing(extra: str = "xla") -> str | None:
    try:
        version = importlib.metadata.version("torch-xla")
    except importlib.metadata.PackageNotFoundError:
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            return "torch-xla has wheels for Linux x86-64 only"
        return f"torch-xla is not installed; in normopt's source folder, run: pip install '.[{extra}]'"
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        return f"torch-xla {version} does not work with torch {torch.__version__}; run: pip install '.[{extra}]'"
    return None


def lower(subject: Subject, path: Path, weights: bool) -> None:
    program = path.with_name(f"{path.name}.pt2")
    try:
        pt2.save(pt2.capture(subject, dynamic_batch=False), program)
        worker.call("normopt.formats.stablehlo.in_child:export", str(program.resolve()), str(path.resolve()), weights)
    finally:
        program.unlink(missing_ok=True)


def export(subject: Subject, path: Path) -> Written:
    lower(subject, path, weights=True)
    write_readme(path, subject.output_names)
    return Written()


def load(path: Path) -> Runner:
    screen_stablehlo(path)
    folder, token = str(path.resolve()), os.urandom(8)

    def run(*inputs: Tensor) -> list[Tensor]:
        return worker.call("normopt.formats.stablehlo.in_child:run", folder, token, [x.cpu() for x in inputs])

    return run


_UNTIMED = "XLA's CPU device says nothing about a TPU"
STABLEHLO = Format("stablehlo", "XLA on the CPU", export, load, missing, pt2.PT2.imports, _UNTIMED)

"""StableHLO through torch-xla, run on XLA's CPU device. torch-xla is only ever imported in a child process."""

import importlib.metadata
import platform
import sys
from pathlib import Path

import torch

from normopt.formats import pt2
from normopt.formats.base import Format, Written
from normopt.formats.jax import format as jax
from normopt.formats.screening import screen_stablehlo
from normopt.formats.stablehlo.readme import write_readme
from normopt.formats.subject import Runner, Subject
from normopt.host.child import Child
from normopt.host.extras import install_command

_CHILD = "normopt.formats.jax.bytecode_in_child"
worker = Child("XLA", "torch_xla", jax.WITHOUT_TPU)


def missing() -> str | None:
    try:
        version = importlib.metadata.version("torch-xla")
    except importlib.metadata.PackageNotFoundError:
        if (sys.platform, platform.machine()) != ("linux", "x86_64"):
            return "torch-xla has wheels for Linux x86-64 only"
        if sys.version_info >= (3, 14):
            return "torch-xla has no wheels for this Python; use Python 3.11 to 3.13"
        return f"torch-xla is not installed; run: {install_command('xla')}"
    if version.split(".")[:2] != torch.__version__.split(".")[:2]:
        return f"torch-xla {version} does not work with torch {torch.__version__}; run: {install_command('xla')}"
    return None


def lower(subject: Subject, path: Path, weights: bool) -> None:
    jax.worker.start()
    program = path.with_name(f"{path.name}.pt2")
    try:
        pt2.save(pt2.capture(subject, dynamic_batch=False), program)
        worker.call("normopt.formats.stablehlo.in_child:export", str(program.resolve()), str(path.resolve()), weights)
    finally:
        program.unlink(missing_ok=True)
    jax.worker.call(f"{_CHILD}:ask_for_float32", str(path.resolve()))


def export(subject: Subject, path: Path) -> Written:
    lower(subject, path, weights=True)
    write_readme(path, subject.output_names)
    return Written()


def load(path: Path) -> Runner:
    screen_stablehlo(path)
    return jax.open_in_child(_CHILD, path)


STABLEHLO = Format("stablehlo", "XLA on the CPU", export, load, missing, pt2.PT2.imports, jax.UNTIMED)

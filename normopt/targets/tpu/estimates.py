"""Have the real TPU compiler build a model's program, with no TPU, and collect its estimates."""

import contextlib
import importlib.metadata
import platform
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from normopt import trees
from normopt.errors import ExportError, summary
from normopt.formats import stablehlo
from normopt.formats.base import Written
from normopt.formats.capturing import capture
from normopt.formats.jax import format as jax
from normopt.formats.jax.training import format as training
from normopt.formats.subject import Request, Subject
from normopt.host.child import Child
from normopt.host.extras import install_command
from normopt.host.progress import quiet, step
from normopt.report.records import Report
from normopt.report.tpu import Compilation, Estimate
from normopt.targets.tpu import TPUS

_VERSIONS = {"jax": "0.10.2", "jaxlib": "0.10.2", "libtpu": "0.0.42"}
# libtpu would otherwise take a machine-wide lock, as if there were a chip to share, and write logs to /tmp.
_ENVIRONMENT = jax.WITHOUT_TPU | {"ALLOW_MULTIPLE_LIBTPU_LOAD": "1", "TPU_LOG_DIR": "disabled"}
_CHILD = "normopt.targets.tpu.estimates_in_child"
worker = Child("the TPU compiler", "jax", _ENVIRONMENT)


def missing() -> str | None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "libtpu has wheels for Linux x86-64 only"
    for name, wanted in _VERSIONS.items():
        found = f"{name} is not installed"
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            if (version := importlib.metadata.version(name)) == wanted:
                continue
            found = f"{name} is {version}, not {wanted}"
        return f"{found}; run: {install_command('tpu-compiler')}"
    return None


def estimate(
    original: nn.Module,
    converted: nn.Module | Path,
    inputs: tuple[Any, ...],
    chip: str,
    format: str,
    report: Report,
    request: Request,
) -> None:
    """Add the estimates to the report. `converted` is a module, or the folder that was made from one in `format`."""
    worker.start()
    with step(f"Compiling the converted model for TPU {chip}", report.seconds):
        after = _estimate(_build, converted, inputs, chip, format, request)
    with step(f"Compiling the original for TPU {chip}", report.seconds):
        before = _estimate(_build, original, inputs, chip, format, request) if report.changed else after
    trains = None
    if report.train and format == "jax" and (report.training or not isinstance(converted, Path)):
        with step(f"Compiling the training step for TPU {chip}", report.seconds):
            trains = _estimate(_build_step, original, converted, inputs, chip, request)
    report.compilation = Compilation(chip, TPUS[chip][1] * 2**30, before, after, format=format, training=trains)
    for name, found in (("converted model", after), ("training step", trains)):
        if found and not found.compiles:
            way_out = " Try a smaller batch, or --dtype bfloat16." if "RESOURCE_EXHAUSTED" in str(found.problem) else ""
            report.problems.append(f"The {name} does not compile for TPU {chip}: {found.problem}.{way_out}")
    if after.compiles and not before.compiles:
        report.notices.append(f"The original does not compile for TPU {chip}: {before.problem}.")
    if report.train and trains is None:
        report.notices.append("The compiler's estimates are for the exported forward pass, not for a training step.")


def _build_stablehlo(model: Subject | None, folder: Path, inputs: tuple[Any, ...], topology: str) -> dict[str, Any]:
    if model:
        stablehlo.lower(model, folder, weights=False)
    return worker.call(f"{_CHILD}:build", str(folder / "functions/forward.mlir"), topology)


def _build_jax(model: Subject | None, folder: Path, inputs: tuple[Any, ...], topology: str) -> dict[str, Any]:
    if model:
        jax.lower(model, capture(model, ()), folder, weights=False)
    return worker.call(f"{_CHILD}:build_jax", str(folder), [tuple(x.shape) for x in inputs], topology)


def _build(
    scratch: Path, model: nn.Module | Path, inputs: tuple[Any, ...], chip: str, format: str, request: Request
) -> dict[str, Any]:
    build = {"jax": _build_jax, "stablehlo": _build_stablehlo}[format]
    folder = model.resolve() if isinstance(model, Path) else scratch / format
    subject = None if isinstance(model, Path) else Subject(model, inputs, None, None, None, request)
    return build(subject, folder, Written(pixels=request.pixels).arguments(inputs), TPUS[chip][0])


def _build_step(
    scratch: Path, original: nn.Module, written: nn.Module | Path, inputs: tuple[Any, ...], chip: str, request: Request
) -> dict[str, Any]:
    """The training program is always made from the original."""
    if not isinstance(written, Path):
        training.export(original, inputs, request, scratch)
        written = (scratch / training.PATH).parent
    shapes = [tuple(x.shape) for x in trees.tensors(training.batches(original, inputs, [])[0])]
    return worker.call(f"{_CHILD}:build_step", str(written.resolve()), shapes, TPUS[chip][0])


def _estimate(build: Callable[..., dict[str, Any]], *arguments: Any) -> Estimate:
    with tempfile.TemporaryDirectory() as scratch, quiet():
        try:
            return Estimate(True, **build(Path(scratch), *arguments))
        except ExportError as error:
            return Estimate(False, str(error))
        except OSError:
            raise
        except Exception as error:
            return Estimate(False, f"the exporter fails ({summary(error)})")

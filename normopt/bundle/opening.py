"""Rebuild a bundle's module, and check a bundle."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import nn

from normopt import trees
from normopt.backends import BACKENDS
from normopt.backends.base import Written
from normopt.bundle import tensors
from normopt.bundle.checking import check_export, check_user_inputs
from normopt.bundle.manifest import PROBES, WEIGHTS, Manifest, damaged
from normopt.errors import BackendMissing, CheckFailed, InputError
from normopt.gpu import checking as gpu
from normopt.graph.modules import duplicate
from normopt.models import sources
from normopt.models.data import UserInputs
from normopt.models.images import Preprocessing
from normopt.models.sources import Source
from normopt.progress import log, step
from normopt.recipe import Recipe
from normopt.report.records import Report
from normopt.rewrite import Rewritten, rewrite
from normopt.verification.compare import DEFAULT_RTOL, Tolerance, dtype_name
from normopt.verification.judge import differences, judge
from normopt.verification.reference import Reference
from normopt.verification.verdict import Verdict

# A module, a function that returns one, or a MODEL argument such as "file.py:factory".
Architecture = nn.Module | Callable[[], nn.Module] | str


class Bundle:
    """An opened bundle, whose weights and probes are as they were written."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder = Path(folder).expanduser()
        self.manifest = manifest = Manifest.read(self.folder)
        if altered := manifest.altered_files(self.folder, (WEIGHTS, PROBES)):
            raise CheckFailed(f"{self.folder}: {' '.join(altered.values())}")
        try:
            self.dtype = {dtype_name(dtype): dtype for dtype in DEFAULT_RTOL}[manifest.dtype]
            self.source = Source(manifest.source["kind"], manifest.source["name"], dict(manifest.source["arguments"]))
            self.recipe = Recipe.from_table(manifest.recipe, "stored", f"{self.folder}, stored recipe")
            self.probes = tensors.load_probes(manifest.probes, self.folder, self.dtype)
            self.example = self.probes["example"].inputs
            self.preprocessing = Preprocessing(**manifest.preprocessing) if manifest.preprocessing else None
            self.exports = {
                name: Written(entry["dynamic_batch"], entry["any_resolution"])
                for name, entry in manifest.exports.items()
            }
            listed = {file.partition("/")[0] for file in manifest.checksums}
            for name, backend in BACKENDS.items():
                if (name in self.exports) != (backend.path in listed):
                    raise ValueError(f"no {'checksum' if name in self.exports else 'export'} for {backend.path}")
            if self.exports.keys() - BACKENDS.keys() or self.source.kind not in (
                "timm",
                "torchvision",
                "sample",
                "code",
            ):
                raise ValueError("an unknown format or kind of source")
            if self.source.kind != "code" and ":" in self.source.name:
                raise ValueError("the source is not a plain architecture name")
        except InputError:
            raise
        except (KeyError, TypeError, ValueError, AttributeError, safetensors.SafetensorError) as error:
            raise damaged(self.folder, error) from error

    def can_rebuild(self, model: Architecture | None) -> bool:
        return model is not None or self.source.kind != "code"

    def original(self, model: Architecture | None) -> nn.Module:
        """The original with its weights. Code that the manifest names is never imported."""
        if not self.can_rebuild(model):
            raise InputError(
                f"{self.folder} was made from your own code ({self.source.name}), which a bundle never runs by itself. "
                "Pass the architecture: --model file.py:factory, or normopt.load(bundle, model=...)."
            )
        if model is None:
            module = sources.build(self.source)
        elif isinstance(model, str):
            source = sources.parse(model)
            module = sources.build(
                source.with_arguments(self.source.arguments if source.kind == self.source.kind else {})
            )
        else:
            module = duplicate(model) if isinstance(model, nn.Module) else model()
        if not isinstance(module, nn.Module):
            raise InputError(f"model= must be a torch.nn.Module or return one, not {type(module).__name__}.")
        tensors.load_weights(module.cpu(), safetensors.torch.load_file(self.folder / WEIGHTS))
        return tensors.load_buffers(module, self.folder)

    def rewrite(self, original: nn.Module) -> Rewritten:
        return rewrite(original, self.example, self.recipe, self.dtype)

    def checked_module(self, original: nn.Module) -> nn.Module:
        module = self.rewrite(original).model
        verdict = Verdict.of(differences(module, self.probes.values(), self.recipe.tolerance))
        if not verdict.passed:
            raise CheckFailed(
                f"The module rebuilt from {self.folder} does not give the stored outputs: {verdict.reason}. "
                "The architecture may have changed since; `normopt verify` says more."
            )
        return module


def load(bundle: str | os.PathLike[str], model: Architecture | None = None) -> nn.Module:
    """Rebuild the source, apply the stored recipe for this machine, and check the result against the stored outputs.

    `model` is the architecture, needed when it is your own code. The module comes back in eval mode, on the CPU.
    A bundle for `cuda` is also checked on this machine's GPU, if it has one; after `.cuda()` the module then uses
    the Triton kernels that are right and faster there.
    """
    opened = Bundle(bundle)
    original = opened.original(model)
    module = opened.checked_module(original)
    if opened.manifest.target == "cuda" and (device := gpu.find_gpu(opened.example)) is not None:
        found = gpu.examine(module, original, opened.probes, opened.recipe.tolerance, device)
        if found.problem:
            raise CheckFailed(f"{opened.folder}: {found.problem}")
        for result in found.results:
            log.info(result)
        for setback in found.setbacks:
            warnings.warn(setback, stacklevel=2)
    return module


def verify_bundle(
    bundle: str | os.PathLike[str],
    model: Architecture | None = None,
    *,
    inputs: str | os.PathLike[str] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
) -> Report:
    """Check a bundle's files against its manifest, and its module and exports against the original."""
    tolerance = Tolerance(rtol, atol)
    opened = Bundle(bundle)
    tolerance = opened.recipe.tolerance if tolerance.is_default else tolerance
    data = None if inputs is None else UserInputs(inputs, opened.example, opened.preprocessing)
    report = _empty_report(opened)
    altered = opened.manifest.altered_files(opened.folder)
    report.problems += altered.values()
    absent = []
    for name, written in opened.exports.items():
        backend = BACKENDS[name]
        if cause := backend.missing():
            absent.append(f"{backend.path} could not be checked: {cause}.")
        elif not any(file.startswith(backend.path) for file in altered):  # a changed file is not even opened
            with step(f"Checking {backend.path} on {backend.runtime}", report.seconds):
                report.files.append(check_export(opened.folder, name, written, opened.probes, tolerance))
    if opened.can_rebuild(model) or data is not None or not opened.exports:
        _check_module(opened, model, data, tolerance, report)
    else:
        report.notices.append(
            "Only the exported files were checked, against the stored outputs. The module is your own code "
            f"({opened.source.name}): pass --model file.py:factory to check it too."
        )
    if absent and report.passed:
        report.problems += absent
        raise BackendMissing(" ".join(absent), report)
    report.notices += absent
    return report


def _check_module(opened: Bundle, model: Any, data: UserInputs | None, tolerance: Tolerance, report: Report) -> None:
    with step("Rebuilding the source", report.seconds):
        original = opened.original(model)
    with step("Rewriting", report.seconds):
        rewritten = opened.rewrite(original)
    report.passes, report.calls_before, report.calls_after = (
        rewritten.passes,
        rewritten.calls_before,
        rewritten.calls_after,
    )
    reference = Reference(original, opened.dtype)
    with step("Checking the module", report.seconds):
        report.verdict = judge(reference, rewritten.model, list(opened.probes.values()), tolerance)
        if not report.verdict and not Verdict.of(differences(reference.rounded, opened.probes.values(), Tolerance())):
            report.problems.append("The rebuilt original does not give the stored outputs: its code has changed since.")
    if report.verdict and report.target == "cuda":
        gpu.check_on_gpu(rewritten, reference, opened.probes, report, tolerance)
    if data is not None and report.verdict:
        check_user_inputs(report, opened.folder, reference, rewritten.model, opened.probes, data, tolerance)


def _empty_report(opened: Bundle) -> Report:
    manifest = opened.manifest
    shapes = [list(x.shape) for x in trees.tensors(opened.example)]
    report = Report(
        manifest.model, manifest.weights, manifest.target, manifest.recipe, manifest.dtype, manifest.train, shapes
    )
    report.bundle, report.source = str(opened.folder), opened.source.kind
    return report

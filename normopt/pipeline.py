"""The main job: rewrite, verify, export, reload, verify again."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normopt import trees, tuning
from normopt.bundle.writing import Conversion, write_bundle
from normopt.checking import Check, blame
from normopt.errors import CheckFailed, InputError, choose
from normopt.gpu.checking import check_on_gpu
from normopt.gpu.precision import without_tf32
from normopt.graph.modules import duplicate, float_dtype
from normopt.models.data import UserInputs
from normopt.models.loading import LoadedModel, preprocessing_of
from normopt.progress import step
from normopt.recipe import Recipe, load_recipe
from normopt.report.records import Report
from normopt.rewrite import Rewritten, rewrite
from normopt.targets import DTYPES, TARGETS
from normopt.tpu import audit as tpu_audit
from normopt.tpu.options import prepare_tpu
from normopt.verification.compare import Tolerance, dtype_name
from normopt.verification.judge import as_inputs

RecipeLike = str | os.PathLike[str] | Recipe


class Result:
    """A conversion that has passed its checks."""

    def __init__(self, conversion: Conversion) -> None:
        self._conversion = conversion
        self.model: nn.Module = conversion.rewritten.model
        self.report: Report = conversion.report

    def save(
        self,
        directory: str | os.PathLike[str],
        formats: Iterable[str] | None = None,
        *,
        force: bool = False,
        inputs: str | os.PathLike[str] | None = None,
        tpu: str | None = None,
    ) -> Path:
        """Export, check each file on its runtime, and publish a bundle. `report` then covers the files too.

        `formats` defaults to the target's. `inputs` is a folder of images or a file of arrays to check on as well.
        `tpu`, such as "v5e", has the TPU compiler build the StableHLO, and puts its estimates in the report.
        """
        loaded, destination = self._conversion.loaded, Path(directory).expanduser()
        prepare_tpu(self.report.target, audit=False, strict=False, chip=tpu)
        data = None if inputs is None else UserInputs(inputs, loaded.example, loaded.preprocessing)
        self.report = write_bundle(self._conversion, destination, formats, force, data, tpu)
        return destination


def convert(
    model: nn.Module,
    inputs: Any,
    target: str = "cpu",
    recipe: RecipeLike | None = None,
    train: bool = False,
    *,
    dtype: str | torch.dtype | None = None,
    skip: Sequence[str] = (),
    exclude: Sequence[str] = (),
    rtol: float | None = None,
    atol: float | None = None,
    tune: bool = True,
    audit: bool = True,
    strict: bool = False,
) -> Result:
    """Rewrite a copy of `model` for a target, and check it. Raises CheckFailed if it is not the same function.

    `inputs` is a tuple of example arguments. The model is converted as it behaves in eval mode, unless `train`
    asks for a result that also trains as the original does. With `tune`, a result for inference on the CPU is timed
    beside the original, and optional passes that clearly lose are dropped. With `audit`, a result for the tpu
    target is run on torch-xla; with `strict`, a host fallback, a host sync or a recompilation there raises CheckFailed.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    resolved = resolve_recipe(target, recipe, train, skip, exclude, Tolerance(rtol, atol))
    prepare_tpu(target, audit, strict)
    name = getattr(model, "pretrained_cfg", {}).get("architecture", type(model).__name__)
    example = trees.fresh(as_inputs(inputs))
    loaded = LoadedModel(duplicate(model).eval(), example, name, None, "the caller's", preprocessing_of(model, None))
    if any(getattr(module, "training", False) for module in model.modules()) and not train:
        loaded.notices.append(
            "The model, or a part of it, is in training mode. It was converted as it behaves in eval mode."
        )
    result = convert_loaded(loaded, target, resolved, train, dtype, tune=tune, audit=audit, strict=strict)
    if train:
        result.model.train(model.training)
    return result


def resolve_recipe(
    target: str,
    recipe: RecipeLike | None,
    train: bool,
    skip: Sequence[str],
    exclude: Sequence[str],
    tolerance: Tolerance,
) -> Recipe:
    target = choose("target", target, TARGETS)
    skip, exclude = ([names] if isinstance(names, str) else names for names in (skip, exclude))
    default = TARGETS[target].training_recipe if train else target
    resolved = load_recipe(recipe or default).adjusted(skip, exclude, tolerance)
    if train:
        resolved.require_trainable()
    return resolved


def inspect_loaded(
    loaded: LoadedModel, target: str, recipe: Recipe, train: bool, dtype: str | torch.dtype | None, tune: bool = False
) -> tuple[Rewritten, Report]:
    """Rewrite without checking."""
    target = choose("target", target, TARGETS)
    own = float_dtype(loaded.module) or next(
        (x.dtype for x in trees.tensors(loaded.example) if x.is_floating_point()), None
    )
    if isinstance(dtype, str):
        dtype = getattr(torch, DTYPES[choose("dtype", dtype, DTYPES)])
    working = dtype or own or torch.float32
    if not isinstance(working, torch.dtype) or not working.is_floating_point or working.itemsize < 2:
        raise InputError(f"dtype must be float32, float16 or bfloat16, not {working}.")
    shapes = [list(x.shape) for x in trees.tensors(loaded.example)]
    report = Report(loaded.name, loaded.weights, target, recipe.to_table(), dtype_name(working), train, shapes)
    if tune and target == "cpu" and not train and all(x.is_cpu for x in trees.tensors(loaded.example)):
        with step("Rewriting and timing", report.seconds):
            rewritten, report.speed = tuning.tune(loaded.module, loaded.example, recipe, working)
        report.recipe = rewritten.recipe.to_table()
    else:
        with step("Rewriting", report.seconds):
            rewritten = rewrite(loaded.module, loaded.example, recipe, working)
    report.passes, report.calls_before, report.calls_after = (
        rewritten.passes,
        rewritten.calls_before,
        rewritten.calls_after,
    )
    report.notices += loaded.notices
    if any(isinstance(module, torch.jit.ScriptModule) for module in loaded.module.modules()):
        report.notices.append("Scripted modules are left as they are, and not counted. Convert before scripting.")
    if calibrated := [site for done in report.passes for site in done.matches if site.error is not None]:
        worst = max(calibrated, key=lambda site: site.error or 0.0)
        report.notices.append(
            f"The rewrite of {len(calibrated)} layers is not exact: their eps was calibrated for the present weights. "
            f"The largest error that remains is {worst.error:.1e}, in {worst.module}. stdconv-split is exact."
        )
    if not report.changed:
        report.notices.append("Nothing to change: no pass of this recipe applies to the model.")
    return rewritten, report


@without_tf32()  # for a model that is on a GPU
def convert_loaded(
    loaded: LoadedModel,
    target: str,
    recipe: Recipe,
    train: bool,
    dtype: str | torch.dtype | None,
    *,
    tune: bool = False,
    audit: bool = True,
    strict: bool = False,
) -> Result:
    """`audit` and `strict` mean nothing for other targets than tpu."""
    if choose("target", target, TARGETS) == "tpu":
        prepare_tpu(target, audit, strict)
    rewritten, report = inspect_loaded(loaded, target, recipe, train, dtype, tune)
    recipe = rewritten.recipe
    with step("Checking the module", report.seconds):
        check = Check(loaded, rewritten, getattr(torch, report.dtype), recipe.tolerance, train)
        report.verdict = check(rewritten.model)
    report.notices += report.verdict.notices
    if not report.verdict.passed:
        with step("Finding the pass at fault", report.seconds):
            report.verdict = blame(report.verdict, loaded, recipe, check)
    elif report.target == "cuda":
        check_on_gpu(rewritten, check.reference, check.probes, report)
    elif report.target == "tpu" and audit:
        probe = None if train else check.probes["example"]
        inputs = probe.inputs if probe else check.training_inputs
        tpu_audit.audit(check.reference.rounded, rewritten.model, inputs, report, strict, probe, recipe.tolerance)
    if not report.passed:
        raise CheckFailed(" ".join(report.failures()), report)
    return Result(Conversion(loaded, recipe, rewritten, check.probes, report))

"""The main job: rewrite, verify, export, reload, verify again."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normopt import trees, tuning
from normopt.bundle.writing import Conversion, write_bundle
from normopt.errors import CheckFailed, InputError, choose
from normopt.gpu.checking import check_on_gpu
from normopt.gpu.precision import without_tf32
from normopt.graph.modules import cast, duplicate, float_dtype
from normopt.models.data import UserInputs
from normopt.models.loading import LoadedModel, preprocessing_of
from normopt.passes import Pass
from normopt.progress import step
from normopt.recipe import Recipe, load_recipe
from normopt.report.records import Report
from normopt.rewrite import Rewritten, rewrite
from normopt.targets import DTYPES, TARGETS
from normopt.tpu import audit as tpu_audit
from normopt.tpu import compiler
from normopt.verification.compare import Expected, Tolerance, dtype_name
from normopt.verification.judge import as_inputs, differences, judge
from normopt.verification.probes import make_probe
from normopt.verification.reference import Reference
from normopt.verification.training import training_batch, training_differences
from normopt.verification.verdict import Verdict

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


def prepare_tpu(target: str, audit: bool, strict: bool, chip: str | None = None) -> None:
    """Refuse options that cannot be met, and let torch-xla load while the model does."""
    if choose("target", target, TARGETS) != "tpu":
        if strict or chip:
            raise InputError(f"{'--strict' if strict else '--tpu'} is for the tpu target. Add --target tpu.")
        return
    if strict and not audit:
        raise InputError("--strict judges the audit, which --no-audit leaves out. Pass one of them.")
    if strict:
        tpu_audit.require_installed()
    if chip:
        compiler.require_installed(chip)
    if audit:
        tpu_audit.warm_up()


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


def inspect_for_tpu(
    loaded: LoadedModel, rewritten: Rewritten, report: Report, audit: bool, strict: bool, chip: str | None
) -> None:
    """Add the audit and the TPU compiler's estimates to an inspection."""
    dtype = getattr(torch, report.dtype)
    original, example = cast(duplicate(loaded.module), dtype), trees.fresh(loaded.example, dtype)
    if audit:
        inputs = training_batch(example, rewritten.workload.other_batch) if report.train else example
        tpu_audit.audit(original, rewritten.model, trees.fresh(inputs, dtype), report, strict)
    if chip:
        compiler.estimate(original, rewritten.model, example, chip, report)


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
        check = _Check(loaded, rewritten, getattr(torch, report.dtype), recipe.tolerance, train)
        report.verdict = check(rewritten.model)
    report.notices += report.verdict.notices
    if not report.verdict.passed:
        with step("Finding the pass at fault", report.seconds):
            report.verdict = _blame(report.verdict, loaded, recipe, check)
    elif report.target == "cuda":
        check_on_gpu(rewritten, check.reference, check.probes, report)
    elif report.target == "tpu" and audit:
        probe = None if train else check.probes["example"]
        inputs = probe.inputs if probe else check.training_inputs
        tpu_audit.audit(check.reference.rounded, rewritten.model, inputs, report, strict, probe, recipe.tolerance)
    if not report.passed:
        raise CheckFailed(" ".join(report.failures()), report)
    return Result(Conversion(loaded, recipe, rewritten, check.probes, report))


class _Check:
    """Judges a module on new inputs of each shape that the model takes, and through each of its entry points."""

    def __init__(
        self, loaded: LoadedModel, rewritten: Rewritten, dtype: torch.dtype, tolerance: Tolerance, train: bool
    ):
        workload = rewritten.workload
        self.reference = Reference(loaded.module, dtype)
        self._tolerance = tolerance
        self._train = train
        shapes = {"example": workload.example, "batch": workload.other_batch, "resolution": workload.other_resolution}
        self.probes: dict[str, Expected] = {
            kind: make_probe(self.reference, like, number) for number, (kind, like) in enumerate(shapes.items()) if like
        }
        batch = self.probes["batch"].inputs if "batch" in self.probes else None
        self.training_inputs = training_batch(self.probes["example"].inputs, batch)
        last = list(self.probes.values())[-1].inputs
        self._entries = {
            name: (call, self.reference.expect(last, call)) for name, call in workload.entry_points.items()
        }
        # The caller's own example may be real data, and is then the best probe of all. It is not stored.
        self._given = [self.reference.expect(loaded.example)] if loaded.source is None else []

    def __call__(self, module: nn.Module) -> Verdict:
        more = [
            dataclasses.replace(difference, name=f"{name} {difference.name}")
            for name, (call, expected) in self._entries.items()
            for difference in differences(functools.partial(call, module), [expected], self._tolerance)
        ]
        if self._train:
            more += training_differences(self.reference.rounded, module, self.training_inputs, self._tolerance)
        return judge(self.reference, module, [*self.probes.values(), *self._given], self._tolerance, more)


class _Found(Exception):
    pass


def _blame(verdict: Verdict, loaded: LoadedModel, recipe: Recipe, check: _Check) -> Verdict:
    """Rewrite again, judging after each pass. If the untouched model fails too, no pass is to blame."""
    dtype = check.reference.dtype

    def after_pass(done: Pass, model: nn.Module) -> None:
        if not (partial := check(cast(duplicate(model), dtype))).passed:
            raise _Found(dataclasses.replace(verdict, culprit=partial.culprit, culprit_pass=done.name))

    if not check(duplicate(check.reference.rounded)).passed:
        return verdict
    try:
        rewrite(loaded.module, loaded.example, recipe, dtype, after_pass)
    except _Found as found:
        return found.args[0]
    return verdict

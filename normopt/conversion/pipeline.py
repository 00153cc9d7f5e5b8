"""The main job: rewrite, verify, export, reload, verify again."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from normopt import trees
from normopt.bundle.publish import require_available
from normopt.conversion import choices, following, outcome, pickling, tuning
from normopt.conversion.blame import blame
from normopt.conversion.checks import Checks
from normopt.conversion.control_flow import explaining_control_flow
from normopt.conversion.exports import resolve_formats, user_inputs
from normopt.conversion.narrowing import Narrowing
from normopt.conversion.options import Options, PathLike
from normopt.conversion.recipe import Recipe, idle_skips, recipe_for
from normopt.conversion.requests import request_of
from normopt.conversion.rewrite import Rewritten, rewrite
from normopt.conversion.saving import Conversion, write_bundle
from normopt.conversion.scoring import score_module
from normopt.errors import CheckFailed, InputError
from normopt.graph.calls import join
from normopt.graph.modules import cast, duplicate, float_dtype, snapshot
from normopt.guards.entries import bare, guards_in
from normopt.host.progress import step
from normopt.layers.narrow import NarrowLayer
from normopt.models.examples import require_precision
from normopt.models.loading import LoadedModel, adopt, load_model
from normopt.precision.data import Data
from normopt.report.records import Report
from normopt.targets.base import Target, Untimed
from normopt.verification.compare import dtype_name
from normopt.verification.judge import as_inputs
from normopt.verification.metric import Metric
from normopt.verification.tf32 import without_tf32
from normopt.verification.training import training_batch


class Result:
    """A conversion that has passed its checks."""

    def __init__(self, conversion: Conversion) -> None:
        self._conversion = conversion
        self.model: nn.Module = conversion.rewritten.model
        self.report: Report = conversion.report
        self._condition = following.condition(self.model)

    def save(
        self,
        directory: PathLike,
        formats: Iterable[str] | None = None,
        *,
        force: bool = False,
        inputs: PathLike | None = None,
        tpu: str | None = None,
        dynamic: Sequence[str] | None = None,
        opset: int | None = None,
        input_names: Sequence[str] | None = None,
        output_names: Sequence[str] | None = None,
        embed_preprocessing: bool | None = None,
        share_example: bool | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        labels: PathLike | Sequence[str] | None = None,
    ) -> Path:
        """Export, check each file on its runtime, and publish a bundle. `report` then covers the files too.

        `formats` defaults to the target's. `inputs` is a folder of images or a file of arrays to check on as well.
        `tpu`, such as "v5e", has the TPU compiler build the program, and puts its estimates in the report.
        `dynamic` names the axes that the files must leave open, of "batch", "height" and "width". `opset` and the
        names are for ONNX. With `embed_preprocessing`, the files take uint8 images as N x H x W x C.
        `mean`, `std` and `labels` replace those that `convert` was given.

        If `model` has been trained, edited or cast since, it is converted and checked again as it is now.
        """
        asked = {"dynamic": dynamic, "opset": opset, "input_names": input_names, "output_names": output_names}
        asked |= {"embed_preprocessing": embed_preprocessing, "share_example": share_example}
        given: dict[str, Any] = {name: value for name, value in asked.items() if value is not None}
        conversion, destination = self._conversion, Path(directory).expanduser()
        if following.condition(self.model) != self._condition:
            require_available(destination, force)
            changed = following.as_it_is_now(self.model, conversion.loaded, conversion.options)
            conversion = convert_loaded(*changed, conversion.data and conversion.data.unanswered())._conversion
        options = dataclasses.replace(conversion.options, formats=formats, inputs=inputs, tpu=tpu, **given)
        late = dataclasses.replace(options, mean=mean, std=std, labels=labels)
        if conversion.data and (late.mean or late.std):
            raise InputError(
                "The precision was fitted to photos as they were normalised. Pass mean and std to convert."
            )
        loaded = choices.for_files(choices.described(conversion.loaded, late), options)
        report = dataclasses.replace(conversion.report, notices=list(conversion.report.notices))
        report.notices += [notice for notice in loaded.notices if notice not in report.notices]
        # A copy, since other threads may be calling the model.
        model = bare(conversion.rewritten.model, scripted=bool(conversion.rewritten.value_branch))
        conversion = dataclasses.replace(conversion.with_model(model), loaded=loaded, options=options, report=report)
        self.report = write_bundle(conversion, destination, force)
        return destination


def convert(
    model: nn.Module,
    inputs: Any,
    target: str = "cpu",
    recipe: PathLike | Recipe | None = None,
    train: bool = False,
    *,
    kwargs: Mapping[str, Any] | None = None,
    method: str | None = None,
    dtype: str | torch.dtype | None = None,
    skip: Sequence[str] = (),
    exclude: Sequence[str] = (),
    rtol: float | None = None,
    atol: float | None = None,
    tune: bool = True,
    audit: bool = True,
    strict: bool = False,
    precision: str | None = None,
    calibration: PathLike | Iterable[Any] | None = None,
    min_agreement: float | None = None,
    min_snr: float | None = None,
    task: str | None = None,
    metric: str | Callable[[Any], float] | None = None,
    max_drop: float | None = None,
    symmetric: bool = False,
    keep_outputs: Sequence[str] = (),
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    labels: PathLike | Sequence[str] | None = None,
) -> Result:
    """Rewrite a copy of `model` for a target, and check it. Raises CheckFailed if it is not the same function.

    `inputs` and `kwargs` are example arguments for `forward`, or for `method` in its place.
    The model is converted as it behaves in eval mode, unless `train`
    asks for a result that also trains as the original does. With `tune`, a result for the CPU or a GPU is timed
    beside the original, in a training step if it is to train, and passes that clearly lose are dropped. With `audit`,
    a result for the tpu target is searched for what XLA cannot run; with `strict`, a finding raises CheckFailed.

    `precision` is "int8", "bf16" or "fp16", for as many convolutions and linear layers as keep the result within
    `min_agreement` and `min_snr`. int8 needs `calibration`: a path, or an iterable of tensors or argument tuples.
    For the tpu target it is "bf16", and applies to the jax program that `save` writes. `task` says what the outputs
    mean, where that is not told rightly: "classify", "detect", "segment", "embed" or "dense". With `symmetric`, the
    int8 ONNX file has the form that TensorRT takes.

    `metric` is your own measure, `function(model) -> float` or "file.py:function", where higher is better. In any
    precision, it may fall by at most `max_drop`, which defaults to 1% of the original's score.

    With `keep_outputs`, the result returns only the outputs of these names. `mean` and `std` say how photos are
    normalised, for pixels from 0 to 1. `labels` are the class names in the order of the outputs, or a file of them.
    """
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    options = Options(
        target=target, recipe=recipe, train=train, dtype=dtype, skip=skip, exclude=exclude, rtol=rtol, atol=atol,
        tune=tune, audit=audit, strict=strict, precision=precision, min_agreement=min_agreement, min_snr=min_snr,
        calibration=calibration, keep_outputs=keep_outputs, mean=mean, std=std, labels=labels,
        task=task, metric=metric, max_drop=max_drop, symmetric=symmetric,
    )  # fmt: skip
    args = (inputs,) if isinstance(inputs, torch.Tensor) else inputs
    example = trees.fresh(as_inputs(join(tuple(args), kwargs, method) if isinstance(args, tuple | list) else args))
    _require_no_gradient_hooks(model, options)
    loaded = choices.applied(adopt(model, example), options)
    if any(getattr(module, "training", False) for module in model.modules()) and not train:
        loaded.notices.append(
            "The model, or a part of it, is in training mode. It was converted as it behaves in eval mode."
        )
    if train and model.training and (held := _held_in_eval_mode(model)):
        loaded.notices.append(
            f"{held} is in eval mode, but the result trains as after model.train(). To keep a layer in eval mode, "
            "do so in the model's own train method."
        )
    result = convert_loaded(loaded, options)
    if train:
        result.model.train(model.training)
    return result


def _require_no_gradient_hooks(model: nn.Module, options: Options) -> None:
    """A copy of a parameter has none of its hooks, so no check would see that they are gone."""
    for name, x in model.named_parameters() if options.train else ():
        if x._backward_hooks or x._post_accumulate_grad_hooks:
            raise InputError(
                f"The parameter {name} has a hook on its gradient, which the result would not have. "
                "Register it on the converted module instead, or change the gradient in your training loop."
            )


def _held_in_eval_mode(model: nn.Module) -> str | None:
    """The first layer that `train()` would take out of it."""
    held = {path for path, module in model.named_modules() if not getattr(module, "training", True)}
    modules = duplicate(model, share_tensors=True).train().named_modules() if held else ()
    return next((path for path, module in modules if path in held and module.training), None)


def load_named(model: str, options: Options) -> LoadedModel:
    """The model that a MODEL argument names. What can be refused of the options is refused before that slow step."""
    recipe_for(options)
    resolve_formats(options)
    options.make_target().prepare()
    if options.metric:
        Metric(options.metric)
    loaded = load_model(
        model,
        checkpoint=options.checkpoint,
        checkpoint_key=options.checkpoint_key,
        ema=options.ema,
        random_weights=options.random_weights,
        arguments=options.model_args,
        input_shapes=options.input_shapes,
        method=options.method,
    )
    require_precision(options.input_shapes, options.dtype or float_dtype(loaded.module))
    _require_no_gradient_hooks(loaded.module, options)
    loaded = choices.applied(loaded, options)
    user_inputs(loaded, options)
    request_of(loaded, options)
    return loaded


def _is_timed_on_cpu(loaded: LoadedModel, options: Options) -> bool:
    is_on_cpu = all(x.is_cpu for x in trees.tensors(loaded.example))
    return options.tune and options.make_target().tuned and is_on_cpu


def rewrite_loaded(loaded: LoadedModel, options: Options, reduced: Recipe | None = None) -> tuple[Rewritten, Report]:
    """Rewrite without checking. `reduced` is what timing has left of the options' recipe."""
    recipe, target, inputs = reduced or recipe_for(options), options.make_target(), trees.tensors(loaded.example)
    target.prepare()
    if guards_in(loaded.module) and any(isinstance(layer, NarrowLayer) for layer in loaded.module.modules()):
        raise InputError("The model, or a part of it, was already converted with a precision. Convert its original.")
    own = float_dtype(loaded.module) or next((x.dtype for x in inputs if x.is_floating_point()), torch.float32)
    dtype = getattr(torch, options.dtype) if isinstance(options.dtype, str) else options.dtype or own
    if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point or dtype.itemsize < 2:
        raise InputError(f"dtype must be float32, float16 or bfloat16, not {dtype}.")
    if options.precision and dtype != torch.float32:
        raise InputError(f"--precision is for a float32 model, and this one is {dtype_name(dtype)}. Leave it out.")
    shapes = [list(x.shape) for x in inputs]
    report = Report(loaded.name, loaded.weights, options.target, {}, dtype_name(dtype), options.train, shapes)
    rewritten = None
    timer = target.timer(loaded.example) if options.tune else None
    if timer or (options.narrows() and _is_timed_on_cpu(loaded, options)):
        try:
            with step("Rewriting and timing", report.seconds):
                rewritten, report.speed = tuning.tune(
                    loaded.module, loaded.example, recipe, dtype, timer, options.train
                )
        except Untimed as cause:
            report.notices.append(str(cause))
    if rewritten is None:
        with step("Rewriting", report.seconds):
            rewritten = rewrite(loaded.module, loaded.example, recipe, dtype)
    rewritten.describe_in(report)
    report.notices += [*loaded.notices, *idle_skips(options, recipe)]
    if any(isinstance(module, torch.jit.ScriptModule) for module in loaded.module.modules()):
        report.notices.append("Scripted modules are left as they are, and not counted. Convert before scripting.")
    if calibrated := [site for done in report.passes for site in done.matches if site.error is not None]:
        worst = max(calibrated, key=lambda site: site.error or 0.0)
        report.notices.append(
            f"The rewrite of {len(calibrated)} layers is not exact: their eps was calibrated for the present weights. "
            f"The largest error that remains is {worst.error:.1e}, in {worst.module}. stdconv-split is exact."
        )
    if not (report.changed or options.narrows() or reduced):
        kept = [done.name for done in report.passes if done.refusals]
        why = f"{', '.join(kept)} refused each layer, for the reasons that `normopt inspect` lists"
        report.notices.append(f"Nothing to change: {why if kept else 'no pass of this recipe applies to the model'}.")
    return rewritten, report


@explaining_control_flow()
def inspect_loaded(loaded: LoadedModel, options: Options) -> Report:
    """What a conversion would change, and what the target makes of that."""
    rewritten, report = rewrite_loaded(loaded, dataclasses.replace(options, tune=False))
    dtype, workload = getattr(torch, report.dtype), rewritten.workload
    example, batch = trees.fresh((loaded.example, training_batch(loaded.example, workload.other_batch)), dtype)
    options.make_target().inspect(cast(snapshot(loaded.module), dtype), rewritten.model, example, batch, report)
    return report


@without_tf32()  # for a model that is on a GPU
@explaining_control_flow()
def convert_loaded(loaded: LoadedModel, options: Options, data: Data | None = None) -> Result:
    """`data` is what an earlier conversion with these options has read."""
    if options.precision and options.narrows() and data is None:
        recipe_for(options)
        if options.min_agreement is not None:
            user_inputs(loaded, options)
        with step("Reading your data"):
            data = Data.read(loaded, options.precision, options.calibration, options.inputs)
    if data:
        options = dataclasses.replace(options, skip=(*options.skip, *data.unfit_passes()))
    metric = None if options.metric is None or options.narrows() else Metric(options.metric, options.max_drop)
    conversion = _checked(loaded, options, data)
    if _is_timed_on_cpu(loaded, options) and not options.narrows():
        conversion = outcome.never_slower(conversion, functools.partial(_checked, loaded, options, data))
    report = conversion.report
    report.scores = [row.score for row in report.accuracies() if row.score]
    if metric:
        score_module(metric, conversion.candidate, report)
        if not report.passed:
            raise CheckFailed(" ".join(report.failures()), report)
    return Result(dataclasses.replace(conversion, metric=metric))


def _checked(loaded: LoadedModel, options: Options, data: Data | None, reduced: Recipe | None = None) -> Conversion:
    target, (rewritten, report) = options.make_target(), rewrite_loaded(loaded, options, reduced)
    checks = Checks(loaded, rewritten, report, rewritten.recipe.tolerance)
    compiles_with_guards = bool(rewritten.planner and rewritten.planner().opens) and not options.narrows()
    checks.run(Target() if options.narrows() else target, replay=not compiles_with_guards)
    if report.verdict is not None and not report.verdict.passed and not report.verdict.culprit_pass:
        with step("Finding the pass at fault", report.seconds):
            report.verdict = blame(report.verdict, loaded, rewritten.recipe, checks)
    narrowing = None
    if report.passed and options.narrows():
        narrowing = Narrowing(loaded, options, rewritten, checks.candidate, data)
        target.check(narrowing.narrow_module(report), report)
    if report.passed:
        with step("Compiling", report.seconds) if compiles_with_guards else contextlib.nullcontext():
            pickling.add_guards(rewritten, report, checks.candidate, narrowing.applied if narrowing else None)
    if report.passed and compiles_with_guards:
        checks.run_programs()
    if not report.passed:
        raise CheckFailed(" ".join(report.failures()), report)
    return Conversion(loaded, options, rewritten, checks.candidate, report, narrowing, data)

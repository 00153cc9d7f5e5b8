"""From a MODEL argument and the weight options to a model that is ready to convert."""

import contextlib
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import timm
import torchvision
from torch import nn

from normopt.errors import InputError, summary
from normopt.models import checkpoint_files, checkpoints, sources
from normopt.models.examples import example_inputs
from normopt.models.images import Preprocessing
from normopt.models.seeding import seed_weights
from normopt.models.sources import Source
from normopt.sample_models import INPUT_SIZE


@dataclass
class LoadedModel:
    module: nn.Module
    example: tuple[Any, ...]
    name: str  # as the user gave it
    source: Source | None  # None for a model that was passed in from Python
    weights: str  # where they came from, in words
    preprocessing: Preprocessing | None
    notices: list[str] = field(default_factory=list)
    labels: list[str] | None = None  # the classes' names by index, where the weights are known to have them


def load_model(
    spec: str,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    checkpoint_key: str | None = None,
    ema: bool = True,
    random_weights: bool = False,
    arguments: dict[str, Any] | None = None,
    input_shapes: Sequence[Sequence[int]] = (),
) -> LoadedModel:
    """Build the model that `spec` names, as the command line does."""
    if checkpoint and random_weights:
        raise InputError("--checkpoint and --random-weights exclude each other. Pass one of them.")
    if not checkpoint and (checkpoint_key or not ema):
        raise InputError("--checkpoint-key and --no-ema choose among a checkpoint's weights. Add --checkpoint FILE.")
    source = sources.parse(spec).with_arguments(arguments or {})
    notices: list[str] = []
    published = not checkpoint and not random_weights and _has_published_weights(source)
    if checkpoint:
        model, source = _load_checkpoint(source, Path(checkpoint), checkpoint_key, ema, notices)
    else:
        model = sources.build(source, published)
    if published:
        _require_published_head(source, model)
    preprocessing = preprocessing_of(model, source)
    example = example_inputs(model, input_shapes, preprocessing)

    weights = f"checkpoint {Path(checkpoint).name}" if checkpoint else "published" if published else "the factory's"
    if random_weights or not (checkpoint or published or source.kind == "code"):
        seed_weights(model, example)
        weights = "seeded, not trained"
        if not random_weights:
            notices.append(
                f"{spec} has no published weights, so it has seeded random ones. Pass --checkpoint FILE for yours."
            )
    return LoadedModel(model, example, spec, _offline(source, model), weights, preprocessing, notices)


def _has_published_weights(source: Source) -> bool:
    if source.kind == "timm" and ":" not in source.name:
        config = timm.models.get_pretrained_cfg(source.name)
        return bool(config and config.has_weights)
    return source.kind in ("timm", "torchvision")


def _require_published_head(source: Source, model: nn.Module) -> None:
    """Asked for another class count, timm keeps the published body under a random head."""
    classes = getattr(model, "pretrained_cfg", {}).get("num_classes")
    if source.kind == "timm" and source.arguments.get("num_classes", 0) not in (0, classes):
        raise InputError(
            f"The published weights of {source.name} have {classes} classes, so the new head would be random. "
            "Pass --checkpoint FILE or --random-weights."
        )


def _load_checkpoint(
    source: Source, path: Path, key: str | None, ema: bool, notices: list[str]
) -> tuple[nn.Module, Source]:
    cuts: tuple[str, ...] = ("features_only", "out_indices") if source.arguments.get("features_only") else ()
    cuts += ("num_classes",) if source.arguments.get("num_classes") == 0 else ()
    if cuts and source.kind == "timm":
        with contextlib.suppress(InputError):  # otherwise it was saved without its head, or is refused below
            arguments = {name: value for name, value in source.arguments.items() if name not in cuts}
            whole, found = _load_checkpoint(replace(source, arguments=arguments), path, key, ema, notices)
            source = source.with_arguments({name: n for name, n in found.arguments.items() if name == "in_chans"})
            model = sources.build(source)
            checkpoints.load_into(model, checkpoints.cut_down(whole, model), path)
            return model, source
    tensors = checkpoint_files.read(path)
    model = sources.build(source)
    state, remarks = checkpoints.select(tensors, model, key, ema, path)
    sizes = {} if source.kind == "code" else checkpoints.infer_sizes(state, model)
    if sizes := {name: size for name, size in sizes.items() if name not in source.arguments}:
        source = source.with_arguments(sizes)
        model = sources.build(source)
        words = {"num_classes": "class count", "in_chans": "input channel count"}
        notices += [
            f"The checkpoint's {words[name]} is {size}: built with {name}={size}." for name, size in sizes.items()
        ]
    checkpoints.load_into(model, state, path)
    notices += remarks
    return model, source


def _offline(source: Source, model: nn.Module) -> Source:
    """The source in a form that builds the same architecture with no download."""
    if source.kind == "timm" and ":" in source.name:
        place, _, name = source.name.partition(":")
        read = (
            timm.models._hub.load_model_config_from_path
            if place == "local-dir"
            else timm.models.load_model_config_from_hf
        )
        try:
            config, architecture, arguments = read(name)
        except Exception as error:
            raise InputError(f"The config of {source.name} could not be read: {summary(error)}") from error
        classes = {"num_classes": config["num_classes"]} if "num_classes" in config else {}
        return Source("timm", architecture, classes | arguments | source.arguments)
    if source.kind == "torchvision":  # its builders switch these on when they load published weights
        flags = {name: vars(model)[name] for name in ("transform_input", "aux_logits") if name in vars(model)}
        auxiliary = {"aux_loss": True} if getattr(model, "aux_classifier", None) is not None else {}
        return source.with_arguments(flags | auxiliary)
    return source


def preprocessing_of(model: nn.Module, source: Source | None) -> Preprocessing | None:
    """What the model's own config says about its images, if it has one."""
    stem = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    arguments = source.arguments if source else {}
    if config := getattr(model, "pretrained_cfg", None):
        data = timm.data.resolve_data_config(pretrained_cfg=config)
        channels, *size = data.pop("input_size")
        wanted = arguments.get("img_size", size)
        height, width = (wanted, wanted) if isinstance(wanted, int) else wanted
        channels = arguments.get("in_chans", getattr(model, "in_chans", channels))
        return Preprocessing((channels, height, width), **data)
    if source is None or source.kind == "code":
        return None
    channels = arguments.get("in_chans", stem.in_channels if stem else 3)
    if source.kind != "torchvision":
        return Preprocessing((channels, *INPUT_SIZE[1:]))
    transform = torchvision.models.get_model_weights(source.name).DEFAULT.transforms()
    if not hasattr(transform, "mean"):  # a detector resizes and normalises for itself
        return Preprocessing((channels, 224, 224), (0.0,), (1.0,), "bilinear", 1.0, "squash")
    resize = transform.resize_size[0]
    crop = getattr(transform, "crop_size", [resize])[0]
    mean, std = tuple(transform.mean), tuple(transform.std)
    # timm takes floor(crop / crop_pct) as the size to resize to: stay on the right side of that rounding.
    return Preprocessing((channels, crop, crop), mean, std, transform.interpolation.value, crop / (resize + 1e-6))

"""Build the model that a checkpoint was trained as, and load it."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from normopt.errors import InputError
from normopt.graph.modules import duplicate
from normopt.models import checkpoint_files, checkpoints, hugging_face, sources, torchvision_models
from normopt.models.sources import Source

_WORDS = {"num_classes": "class count", "num_labels": "class count", "in_chans": "input channel count"}


def restore(
    source: Source, path: Path, key: str | None, ema: bool, given: Mapping[str, Any]
) -> tuple[nn.Module, Source, list[str]]:
    """The model in eval mode, its source with the arguments that were inferred, and notices.

    `given` are the user's own arguments, which nothing overrides.
    """
    cuts: tuple[str, ...] = ("features_only", "out_indices") if source.arguments.get("features_only") else ()
    cuts += ("num_classes",) if source.arguments.get("num_classes") == 0 else ()
    if cuts and source.kind == "timm":
        with contextlib.suppress(InputError):  # otherwise it was saved without its head, or is refused below
            arguments = {name: value for name, value in source.arguments.items() if name not in cuts}
            whole, found, notices = restore(replace(source, arguments=arguments), path, key, ema, arguments)
            source = source.with_arguments({name: n for name, n in found.arguments.items() if name == "in_chans"})
            model = sources.build(source)
            checkpoints.load_into(model, checkpoints.cut_down(whole, model), path)
            return model, source, notices
    checkpoint, renames = checkpoint_files.read(path), source.kind == "transformers"
    model = sources.construct(source)
    stored, remarks = checkpoints.select(checkpoint, model, key, ema, renames)
    state = hugging_face.renamed(stored, model) if renames else stored
    inferred = {name: size for name, size in _sizes(source, model, state).items() if size and name not in given}
    notices = [f"The checkpoint's {_WORDS[name]} is {n}: built with {name}={n}." for name, n in inferred.items()]
    if source.kind == "torchvision":
        stored, dropped = torchvision_models.without_stale_heads(source.name, state)
        arguments, doubts = torchvision_models.as_trained(source.name, model, stored, given)
        inferred, notices = inferred | arguments, notices + dropped + doubts
    if inferred:
        source = replace(source, arguments=hugging_face.with_overrides(source.arguments, inferred))
        model = sources.construct(source)
        state = hugging_face.renamed(stored, model) if renames else stored
    checkpoints.load_into(model, state, path)
    return model, source, notices + remarks + _enter_eval_mode(model)


def _sizes(source: Source, model: Any, state: dict[str, Tensor]) -> dict[str, int | None]:
    """The class count and input channels of the checkpoint, where they are not the model's."""
    if source.kind == "code":
        return {}
    own, stored = checkpoints.head_sizes(state, model) or (1, 0)
    if source.kind == "transformers":  # a detector has one output more, for no object
        return {"num_labels": max(0, model.config.num_labels + stored - own) if stored else None}
    classes = own
    if source.kind == "torchvision":  # a detector has several outputs for each class
        classes = len(torchvision_models.weights_of(source.name).meta.get("categories", ()))
    return {"in_chans": checkpoints.input_channels(state, model), "num_classes": stored * classes // own}


def _enter_eval_mode(model: nn.Module) -> list[str]:
    """Only after loading, since LoRA layers merge their adapters then. Returns a notice if the mode moves weights."""
    training, moved = model.training, []
    if any(
        type(module).train is not nn.Module.train for module in model.modules() if not hugging_face.is_model(module)
    ):
        twin = duplicate(model)
        twin.train(not training)
        other = twin.state_dict()
        moved = [
            name
            for name, x in model.state_dict().items()
            if isinstance(x, Tensor) and not (name in other and torch.equal(x, other[name]))
        ]
    model.eval()
    if not training and not moved:
        checkpoints.refresh_caches(model)
    taken, way = ("training", "model.eval()") if training else ("eval", "the model in training mode")
    return [
        f"{name} changes between training and eval mode, as when LoRA adapters merge, and a checkpoint does not "
        f"record its mode. It was taken as saved in {taken} mode; if it was not, have the factory return {way}."
        for name in moved[:1]
    ]

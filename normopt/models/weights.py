"""Decide where a model's weights come from: a library, a factory, a checkpoint, an adapter, or the MODEL's own file."""

import os
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import timm
from torch import nn

from normopt.errors import InputError
from normopt.models import adapters, checkpoint_files, checkpoints, hugging_face, model_files, sources
from normopt.models.checkpoint_files import Checkpoint
from normopt.models.folders import printable
from normopt.models.restoring import Restored, restore, restore_adapter
from normopt.models.sources import Source

_NOT_APPLIED = "is not applied. To merge it, pass that as --checkpoint."
_CLASS_COUNTS = ("num_classes", "num_labels")


def with_weights(named: Source, path: Path | None, key: str | None, ema: bool, random: bool) -> Restored:
    """The model that the user named, in eval mode. `path`, `key` and `ema` choose a checkpoint's weights."""
    if named.kind == "file":
        return _from_file(named, path, key, ema, random)
    source, notices, given = named, list[str](), named.arguments
    own = None if random else _own_adapter(named)
    checkpoint = checkpoint_files.read(file) if (file := path or own) else None
    if named.kind == "transformers":
        class_name, config, notices = hugging_face.resolve(named.name, given, checkpoint.folder if checkpoint else None)
        source = Source(named.kind, class_name, config)
    if checkpoint is None:
        found = Restored(sources.build(source), source, None) if random else _base(named, source)
    elif _is_adapter(checkpoint, source):
        found = restore_adapter(_base_for_adapter(named, source, checkpoint), checkpoint, given)
    else:
        found = _with_adapter_beside(restore(source, checkpoint, key, ema, given), checkpoint, given)
        if own and not found.adapted:
            raise InputError(
                f"{named.name} holds an adapter, and it is not clear whether that belongs on top of {path}. "
                "Name the base model as MODEL. To have the adapter too, put its two files beside the checkpoint."
            )
    if own and checkpoint and own.parent.resolve() != checkpoint.folder.resolve():
        notices.append("The checkpoint's adapter takes the place of the model's own.")
    found.notices[:0] = notices
    if named.kind == "transformers":
        found.place = hugging_face.home_of(named.name, "preprocessor_config.json")
    return found


def _own_adapter(named: Source) -> Path | None:
    """The one in the MODEL's folder or repository."""
    if named.kind == "transformers":
        return hugging_face.adapter_of(named.name)
    prefix, _, place = named.name.partition(":")
    return checkpoint_files.adapter_in(Path(place)) if (named.kind, prefix) == ("timm", "local-dir") else None


def _from_file(named: Source, path: Path | None, key: str | None, ema: bool, random: bool) -> Restored:
    if named.arguments:
        raise InputError(f"{named.name} holds a model that is already built. Leave out --model-arg.")
    own = Path(named.name).expanduser()
    file = model_files.read(own) if path else model_files.read(own, key, ema)
    if not file.layers and (path or random):
        raise InputError(
            f"{named.name} is a program with its own weights. Leave out --checkpoint and --random-weights."
        )
    kind = type(file.model).__name__
    source = Source("layers", kind, {"layers": file.layers}) if file.layers else Source("code", named.name)
    weights = None if random else f"checkpoint {printable(own.name)}"
    found = Restored(file.model, source, weights, file.notices, shapes=file.shapes)
    if path is None:
        if checkpoint_files.adapter_in(own.parent) and not random:
            found.notices.append(f"The adapter file beside it {_NOT_APPLIED}")
        return found
    if _is_adapter(checkpoint := checkpoint_files.read(path), named):
        return restore_adapter(found, checkpoint, {})
    again = _with_adapter_beside(restore(named, checkpoint, key, ema, {}), checkpoint, {})
    return replace(again, source=source, shapes=file.shapes)


def _is_adapter(checkpoint: Checkpoint, source: Source) -> bool:
    """Whether it is an adapter alone, without the weights that it adapts."""
    if checkpoint_files.files_of(checkpoint.path)[0].name in checkpoint_files.ADAPTER_FILES:
        return True
    # The user's own model may have layers of such names.
    return adapters.lacks_base(checkpoint.tensors) and not adapters.layers_in(sources.construct(source).state_dict())


def _base(named: Source, source: Source) -> Restored:
    """With the published weights, or the factory's."""
    if source.kind != "transformers":
        published = _has_published_weights(source)
        model = sources.build(source, published)
        if published:
            _require_published_head(source, model)
        return Restored(model, source, "published" if published else "the factory's" if source.kind == "code" else None)
    model, lacking, spare = hugging_face.published(named.name, source.name, source.arguments)
    place = hugging_face.base_of(named.name)
    if in_parts := [key for key in spare if adapters.ANY_PART.search(key) or key.endswith("_orig")]:
        if not os.path.isdir(place):
            raise InputError(
                f"{named.name} holds an adapter or pruned weights ({checkpoints.some(in_parts)}). "
                "Download the repository, and name its folder."
            )
        return restore(source, checkpoint_files.read(Path(place)), None, True, named.arguments)
    notices = [f"{source.name} does not use {len(spare)} of the stored tensors, such as {key}." for key in spare[:1]]
    if hugging_face.adapter_of(named.name) is None and os.path.isdir(place):
        notices += [
            f"The adapter in its subfolder {file.parent.name} {_NOT_APPLIED}"
            for file in sorted(Path(place).glob(f"*/{adapters.CONFIG}"))[:1]
        ]
    return Restored(model, source, "published", notices, lacking=lacking, origin=named.name)


def _base_for_adapter(named: Source, source: Source, adapter: Checkpoint) -> Restored:
    counts = {name: n for name, n in source.arguments.items() if name in _CLASS_COUNTS and source.kind != "code"}
    if source.kind == "transformers":
        counts = {}  # the library leaves a head of another size random, and says so
    base = _base(named, replace(source, arguments={k: x for k, x in source.arguments.items() if k not in counts}))
    if base.weights is None:
        raise InputError(
            f"{adapter.path} is an adapter, and {named.name} has no published weights to merge it into. Put its base's "
            "checkpoint in the adapter's folder, as model.safetensors or pytorch_model.bin, and pass that folder."
        )
    notices = [notice for notice in base.notices if _NOT_APPLIED not in notice]
    wanted = Path((adapters.config_in(adapter.folder) or {}).get("base_model_name_or_path") or "").name
    if wanted and named.kind == "transformers" and wanted != Path(hugging_face.base_of(named.name)).resolve().name:
        notices.append(f"The adapter was trained on {wanted}. It is right only if this model has the same weights.")
    return replace(base, source=base.source.with_arguments(counts), notices=notices)


def _with_adapter_beside(base: Restored, checkpoint: Checkpoint, given: Mapping[str, Any]) -> Restored:
    """transformers applies an adapter to the model in its folder. Any other file there may have it merged already."""
    file = checkpoint_files.adapter_in(checkpoint.folder)
    if file is None or adapters.layers_in(checkpoint.tensors):
        return base
    if not checkpoint.path.is_dir() and checkpoint.path.name not in checkpoint_files.USUAL_NAMES:
        raise checkpoint_files.beside_an_adapter(checkpoint.path)
    return restore_adapter(base, checkpoint_files.read(file), given)


def _has_published_weights(source: Source) -> bool:
    if source.kind == "timm" and ":" not in source.name:
        config = timm.models.get_pretrained_cfg(source.name)
        return bool(config and config.has_weights)
    return source.kind in ("timm", "torchvision", "transformers")


def _require_published_head(source: Source, model: nn.Module) -> None:
    """Asked for another class count, timm keeps the published body under a random head."""
    classes = getattr(model, "pretrained_cfg", {}).get("num_classes")
    if source.kind == "timm" and source.arguments.get("num_classes", 0) not in (0, classes):
        raise InputError(
            f"The published weights of {source.name} have {classes} classes, so the new head would be random. "
            "Pass --checkpoint FILE or --random-weights."
        )

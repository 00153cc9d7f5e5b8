"""A file that drops outputs, or does its own preprocessing, is compared with a model that does the same."""

import dataclasses
from typing import Any

from torch import nn

from normopt import trees
from normopt.conversion.options import Options
from normopt.errors import InputError, summary
from normopt.formats.foreign import ForeignFile
from normopt.formats.metadata import recorded_in
from normopt.formats.pixels import OnPixels, Pixels
from normopt.graph.calls import Inputs
from normopt.models import outputs, transforms
from normopt.models.loading import LoadedModel, adopt


def with_shape(file: ForeignFile, options: Options) -> Options:
    """The one input of a file that takes pixels does not have the model's shape, but its record does."""
    table = recorded_in(file.path).get("preprocessing", {})
    size = table.get("input_size") if table.get("embedded") else None
    is_shape = isinstance(size, list) and all(type(n) is int and n > 0 for n in size)
    if options.input_shapes or not (size and is_shape) or (file.signature and len(file.signature.inputs) > 1):
        return options
    return dataclasses.replace(options, input_shapes=[(2, *size)])


def as_the_file_is(file: ForeignFile, loaded: LoadedModel) -> LoadedModel:
    """The model's own preprocessing counts, so that a file with other numbers fails. Without one, the file's does."""
    recorded = recorded_in(file.path)
    if not outputs.kept_by(loaded.module) and isinstance(kept := recorded.get("source", {}).get("outputs"), list):
        outputs.keep(loaded.module, loaded.example, list(map(str, kept)))
    table = dict(recorded.get("preprocessing", {}))
    embedded = table.pop("embedded", False)
    try:
        own = transforms.from_table(table) if table else None
    except (KeyError, TypeError) as error:
        if embedded:
            raise InputError(
                f"{file.path} does its own preprocessing, and its record of that cannot be read ({summary(error)}). "
                "Upgrade normopt, or convert the model again."
            ) from error
        own = None
    loaded = dataclasses.replace(loaded, preprocessing=loaded.preprocessing or own, notices=list(loaded.notices))
    takes_floats = any(x.is_floating_point() and x.dim() == 4 for x in trees.tensors(loaded.example))
    if not (embedded and own and loaded.preprocessing and takes_floats):
        return loaded
    pixels = Pixels.of(loaded.preprocessing, loaded.example)
    if pixels != Pixels.of(own, loaded.example):
        mean, std = (",".join(map(str, values)) for values in (own.mean, own.std))
        loaded.notices.append(
            f"{file.path.name} normalises in another way than the model's config says. If that is meant, pass "
            f"--mean {mean} --std {std}."
        )
    module = OnPixels(loaded.module, pixels, loaded.example)
    return dataclasses.replace(loaded, module=module, example=pixels.as_arguments(loaded.example))


def from_python(file: ForeignFile, model: Any, inputs: Inputs) -> tuple[Any, Inputs]:
    """The same, for the arguments of `normopt.verify`."""
    recorded = recorded_in(file.path)
    differs = recorded.get("preprocessing", {}).get("embedded") or recorded.get("source", {}).get("outputs")
    if not (differs and isinstance(model, nn.Module)):
        return model, inputs
    loaded = as_the_file_is(file, adopt(model, inputs))
    return loaded.module, loaded.example

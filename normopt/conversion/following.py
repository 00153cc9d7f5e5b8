"""Notice what has been done to a result's model since the conversion, so that a bundle holds that too."""

import dataclasses

import torch
from torch import Tensor, nn

from normopt import trees
from normopt.conversion.options import Options
from normopt.graph.modules import cast, duplicate, float_dtype, user_hooks
from normopt.graph.reads import BOOKKEEPING, Reader, TooMuch
from normopt.graph.watch import Watch
from normopt.guards.entries import guards_in
from normopt.guards.premises import by_value
from normopt.models.loading import LoadedModel


def condition(model: nn.Module) -> object:
    """Equal to an earlier one only if its layers, weights and hooks are, and all that its code reads."""
    modules = list(model.modules())
    reader = Reader(Watch(), by_value, own=set(modules), follows_calls=True)
    try:
        reader.add_codes({}, ["forward"])
        found = [
            (
                reader.read(type(module)),
                list(map(id, user_hooks(module))),
                reader.read({name: x for name, x in vars(module).items() if name not in {*BOOKKEEPING, "training"}}),
                reader.read([*module._parameters.items(), *module._buffers.items()]),
                list(module._modules.items()),
            )
            for module in modules
        ]
        return found, reader.shared, [guard.look().obstacle for guard in guards_in(model)]
    except (TooMuch, RecursionError):
        return object()


def as_it_is_now(model: nn.Module, loaded: LoadedModel, options: Options) -> tuple[LoadedModel, Options]:
    """The original with all that has been done to the converted `model`, and the options to convert that with."""
    original, dtype = duplicate(model), options.dtype if options.narrows() else float_dtype(model)
    for guard in guards_in(original):
        guard.require_original("A bundle holds the original's weights, and is converted again when it is loaded")
        guard.original.restore()
    first: Tensor | None = next(iter(trees.tensors(loaded.example)), None)
    with torch.inference_mode(False):
        original = cast(original, float_dtype(loaded.module) or torch.float32).to(
            None if first is None else first.device
        )
    return dataclasses.replace(loaded, module=original.eval()), dataclasses.replace(options, dtype=dtype)

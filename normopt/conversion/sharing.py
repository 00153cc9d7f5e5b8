"""What a bundle may hold, since it is handed to others: none of the user's data, and no path of their machine."""

import dataclasses
import os
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor

from normopt import trees
from normopt.errors import InputError
from normopt.formats.foreign import named_arguments
from normopt.host.privacy import is_local_path, public_text
from normopt.models.loading import LoadedModel
from normopt.models.sources import Source
from normopt.report.records import Report
from normopt.verification.accuracy import Accuracy
from normopt.verification.compare import Expected
from normopt.verification.stand_ins import is_flat


def require_shareable(loaded: LoadedModel, probes: dict[str, Expected]) -> None:
    """Refuse buffers and probes that hold a tensor of the caller's example, or a path in it."""
    floats = [x for x in trees.tensors(loaded.example) if x.is_floating_point() and not is_flat(x)]
    for name, buffer in loaded.module.named_buffers():
        if any(buffer.shape == x.shape and torch.equal(buffer.to(x), x) for x in floats):
            raise InputError(
                f"The model's buffer {name} holds your example, and a bundle stores its buffers. Reset it before you "
                "convert; or, if it may be shared, pass share_example=True to save()."
            )
    given = named_arguments(loaded.module, probes["example"].inputs)
    leaves = {name: leaf for key, x in given.items() for name, leaf in trees.leaves(x, key)}
    tensors = [name for name, leaf in leaves.items() if isinstance(leaf, Tensor)]
    names = [tensors[position] for position in sorted({n for probe in probes.values() for n in probe.copied})]
    if names := names + [name for name, leaf in leaves.items() if _is_path(leaf)]:
        raise InputError(
            f"The model takes no made-up value for {', '.join(names)}, so the bundle would have to hold your example's "
            "to be checked with. Convert with an example that may be shared, and pass share_example=True to save()."
        )


def _place(loaded: LoadedModel) -> str:
    """The file or folder in the model's name, if it has one."""
    if loaded.source and loaded.source.kind == "code":
        return loaded.name.rpartition(":")[0] if loaded.name.rpartition(":")[0].endswith(".py") else ""
    prefix, _, place = loaded.name.partition(":")
    return place if prefix.lower() in ("transformers", "local-dir") and os.path.isdir(os.path.expanduser(place)) else ""


def public_name(loaded: LoadedModel) -> str:
    """A file goes by its last name, and a folder by the architecture that it holds."""
    if not loaded.source or not _place(loaded):
        return loaded.name
    return PurePath(loaded.name).name if loaded.source.kind == "code" else loaded.source.name


def public_source(source: Source) -> Source:
    def without_paths(table: dict[str, Any]) -> dict[str, Any]:
        kept = {key: without_paths(x) if isinstance(x, dict) else x for key, x in table.items()}
        return {key: x for key, x in kept.items() if not any(map(_is_path, (y for _, y in trees.leaves([key, x]))))}

    arguments = without_paths(source.arguments)
    withheld = [key for key, x in source.arguments.items() if key not in arguments or arguments[key] != x]
    return Source(source.kind, PurePath(source.name).name, arguments, withheld)


def _is_path(leaf: Any) -> bool:
    return isinstance(leaf, str) and is_local_path(leaf)


def public_report(report: Report, loaded: LoadedModel) -> Report:
    """The user's inputs are counted, but none is named or described."""
    name, place = public_name(loaded), _place(loaded)
    folder = os.path.abspath(os.path.expanduser(place))

    def text(given: str) -> str:
        given = getattr(given, "public", given).replace(loaded.name, name)
        for spelling in (os.path.expanduser(place), str(PurePath(place))) if place else ():
            given = given.replace(f" from {spelling}", f" from {name}")
        return public_text(given, folder, os.path.dirname(folder))

    rows = [dataclasses.replace(row, worst_input=None) for row in report.inputs]
    rows = [dataclasses.replace(row, changed=[]) if isinstance(row, Accuracy) else row for row in rows]
    return trees.map_leaves(lambda x: text(x) if isinstance(x, str) else x, dataclasses.replace(report, inputs=rows))

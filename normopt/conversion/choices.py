"""Apply what the options say of a model itself: the outputs that it keeps, its photos' scale, and its class names."""

import dataclasses
import os
from pathlib import Path

from normopt import trees
from normopt.conversion.options import Options
from normopt.errors import InputError
from normopt.graph.calls import split
from normopt.guards.entries import guards_in
from normopt.models import labels, outputs
from normopt.models.classes import IN_SORTED_ORDER, Folders
from normopt.models.loading import LoadedModel
from normopt.models.preprocessing import with_statistics


def applied(loaded: LoadedModel, options: Options) -> LoadedModel:
    """This changes the module, which is a private copy of the model."""
    for guard in guards_in(loaded.module):
        if guard.origin.get("train"):  # its layers hide their folds, and its fused norms give other inner tensors
            guard.require_original("A further conversion starts from the original")
            guard.original.restore()
    if options.keep_outputs and tuple(options.keep_outputs) != outputs.kept_by(loaded.module):
        for guard in guards_in(loaded.module):
            guard.require_original("--keep-output starts from the original")
            guard.original.restore()
        outputs.keep(loaded.module, loaded.example, options.keep_outputs)
    if options.labels is None and loaded.checkpoint and split(loaded.example)[2] == "forward":
        stored = labels.in_checkpoint(loaded.checkpoint)
        if stored and (fit := labels.fitting(stored, _shapes(loaded))):  # then a config's are another model's
            loaded.labels = fit[0] if len(fit) == 1 else _naming_the_folders(fit, options)
    return described(loaded, options)


def described(loaded: LoadedModel, options: Options) -> LoadedModel:
    """With the user's mean, std and class names, or else the names of their class folders."""
    loaded = dataclasses.replace(loaded, notices=list(loaded.notices))
    if options.mean or options.std:
        mean, std = options.mean or (), options.std or ()
        loaded.preprocessing = with_statistics(loaded.preprocessing, loaded.example, mean, std)
    if options.labels is not None:
        loaded.labels, counts = labels.given(options.labels), labels.class_counts(_shapes(loaded))
        if counts and len(loaded.labels) not in counts:
            shapes = " and ".join(str(list(shape)) for shape in _shapes(loaded))
            raise InputError(
                f"--labels gives {len(loaded.labels)} names, but the model returns {shapes}. "
                "Give one name for each class, in the order of the outputs."
            )
    elif loaded.labels is None and split(loaded.example)[2] == "forward":
        _name_by_folders(loaded, options)
    return loaded


def for_files(loaded: LoadedModel, options: Options) -> LoadedModel:
    """Files that take any height and width get photos at the size that the model's library gives them."""
    if loaded.preprocessing is None or not {"height", "width"} <= set(options.dynamic):
        return loaded
    return dataclasses.replace(loaded, preprocessing=loaded.preprocessing.at_any_size())


def data_paths(options: Options) -> list[Path]:
    given = (options.inputs, options.calibration)
    return [Path(path).expanduser() for path in given if isinstance(path, str | os.PathLike)]


def _naming_the_folders(lists: list[list[str]], options: Options) -> list[str] | None:
    """Of a checkpoint's several lists of class names, the one that the user's folders go by."""
    folders = {name for path in data_paths(options) for name in Folders(path, None).names}
    fit = [names for names in lists if folders and folders <= set(names)]
    if len(fit) > 1:
        raise InputError("The checkpoint lists the classes in more than one order. Give the right one with --labels.")
    return fit[0] if fit else None


def _name_by_folders(loaded: LoadedModel, options: Options) -> None:
    folders = [names for path in data_paths(options) if (names := labels.in_folders(path))]
    if folders and all(names == folders[0] for names in folders):
        shapes = _shapes(loaded)
        if len(shapes[0] if shapes else ()) == 2 and shapes[0][1] == len(folders[0]):
            loaded.labels = folders[0]
            loaded.notices.append(IN_SORTED_ORDER.format(count=len(folders[0])))


def _shapes(loaded: LoadedModel) -> labels.Shapes:
    return [y.shape for y in trees.tensors(outputs.answer(loaded.module, loaded.example)) if y.is_floating_point()]

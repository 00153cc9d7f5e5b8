"""The user's own inputs, as a stream of batches."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from normopt.errors import InputError
from normopt.graph.shapes import batch_size, is_batched, with_batch
from normopt.models.arrays import SUFFIXES, Array, open_arrays
from normopt.models.images import ImageReader, Preprocessing, files_in

Item = tuple[str, list[Tensor]]


class UserInputs:
    """A folder of images, one image, or files of arrays, shaped like the batched arguments of `example`."""

    def __init__(self, path: str | os.PathLike[str], example: tuple[Any, ...], preprocessing: Preprocessing | None):
        self.path = Path(path).expanduser()
        self._example = example
        self._batched = [x for x in example if is_batched(x, batch_size(example))]
        self._preprocessing = preprocessing
        self._skipped = 0
        self._first_skipped: list[str] = []
        self._images = 0
        self._fed: list[str] = []
        if not self.path.exists():
            raise InputError(f"--inputs: there is no file or folder {self.path}.")
        if not self._batched:
            raise InputError("--inputs needs a model whose first tensor argument is a batch.")
        next(self._items())  # so that unusable inputs are refused before the slow work

    def batches(self, size: int, fill: bool) -> Iterator[tuple[list[str], tuple[Any, ...]]]:
        """The names of each batch's items, and the model's arguments. `fill` repeats items to complete the last."""
        items = self._items()
        while chunk := list(itertools.islice(items, size)):
            columns = iter([torch.stack(column) for column in zip(*(tensors for _, tensors in chunk), strict=True)])
            batch = batch_size(self._example)
            inputs = tuple(next(columns).to(x.device) if is_batched(x, batch) else x for x in self._example)
            yield [name for name, _ in chunk], with_batch(inputs, size) if fill else inputs

    def notices(self) -> list[str]:
        """What the last pass over the inputs has to say."""
        notices = []
        if self._skipped:
            names = ", ".join(self._first_skipped) + (", ..." if self._skipped > len(self._first_skipped) else "")
            notices.append(f"Skipped {self._skipped} file(s) that are not readable images: {names}")
        if self._fed:
            notices.append(f"The arrays were passed to the model in this order: {', '.join(self._fed)}.")
        if self._images and self._preprocessing is None:
            notices.append("The model has no preprocessing config, so the images got ImageNet's.")
        return notices

    def _files(self) -> Iterator[Path]:
        return files_in(self.path) if self.path.is_dir() else iter([self.path])

    def _items(self) -> Iterator[Item]:
        self._skipped, self._first_skipped, self._images = 0, [], 0
        if not any(file.suffix.lower() in (".jpg", ".jpeg", ".png") for file in self._files()):
            arrays = [file for file in self._files() if file.suffix.lower() in SUFFIXES]
            if arrays:
                yield from itertools.chain.from_iterable(map(self._array_items, arrays))
                return
        yield from self._image_items()

    def _image_items(self) -> Iterator[Item]:
        if len(self._batched) > 1:
            raise InputError(
                "The model has several inputs, which images cannot fill. Pass an .npz with one array each."
            )
        shape = tuple(self._batched[0].shape[1:])
        reader = ImageReader(self._preprocessing or Preprocessing(shape), shape)
        for file in self._files():
            name = str(file.relative_to(self.path)) if self.path.is_dir() else file.name
            if file.is_file() and (image := reader.read(file)) is not None:
                self._images += 1
                yield name, [image]
            else:
                self._skipped += 1
                self._first_skipped = [*self._first_skipped, name][:3]
        if not self._images:
            raise InputError(f"--inputs: found no readable image, and no {', '.join(SUFFIXES)} file, at {self.path}.")

    def _array_items(self, path: Path) -> Iterator[Item]:
        with open_arrays(path) as arrays:
            chosen = self._match(arrays, path)
            single = len(chosen[0].shape) < self._batched[0].dim()
            counts = {1 if single else array.shape[0] for array in chosen}
            if len(counts) > 1 or 0 in counts:
                raise InputError(f"{path}: the arrays must hold the same number of items, and at least one.")
            for index in range(counts.pop()):
                tensors = [a.rows(0, a.shape[0]) if single else a.rows(index, index + 1)[0] for a in chosen]
                name = f"{path.name}[{index}]"
                yield name, [_checked(x, like, name) for x, like in zip(tensors, self._batched, strict=True)]

    def _match(self, arrays: dict[str, Array], path: Path) -> list[Array]:
        """One array for each input, by shape and then in the file's order. Labels and the like are passed over."""
        shapes = [tuple(x.shape[1:]) for x in self._batched]
        fitting = {n: a for n, a in arrays.items() if a.shape and (a.shape[1:] in shapes or a.shape in shapes)}
        if len(fitting) > len(shapes):
            raise InputError(f"{path} has more arrays that fit than the model has inputs: {', '.join(fitting)}.")
        chosen = {}
        for shape in shapes:
            name = next((name for name, array in fitting.items() if shape in (array.shape[1:], array.shape)), None)
            if name is None:
                held = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items()) or "nothing"
                raise InputError(
                    f"{path} holds {held}, but the model takes items of shape {list(shape)}. "
                    "Put channels before height and width, or convert at the data's size with --input-shape."
                )
            chosen[name] = fitting.pop(name)
        self._fed = list(chosen) if len(chosen) > 1 else []
        return list(chosen.values())


def _checked(x: Tensor, like: Tensor, name: str) -> Tensor:
    if like.is_floating_point() and not x.is_floating_point():
        raise InputError(f"{name} holds integers. Save the preprocessed floats, or pass a folder of images.")
    if not x.isfinite().all():
        raise InputError(f"{name} holds NaN or infinity, on which nothing can be compared. Remove that item.")
    return x.to(like.dtype)


def stored_shape(path: str | os.PathLike[str]) -> tuple[int, ...] | None:
    """The item shape of a file with one batch of channels-first images, which can stand in for --input-shape."""
    file = Path(path).expanduser()
    if not file.is_file() or file.suffix.lower() not in SUFFIXES:
        return None
    with open_arrays(file) as arrays:
        shapes = [array.shape[1:] for array in arrays.values() if len(array.shape) == 4]
    return shapes[0] if len(shapes) == 1 and 0 < shapes[0][0] <= min(shapes[0]) else None

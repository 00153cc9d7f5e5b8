"""The user's own inputs, as a stream of batches."""

import hashlib
import heapq
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normopt.errors import InputError
from normopt.graph.calls import Inputs, map_arguments, split
from normopt.graph.shapes import batch_size, is_batched, with_batch
from normopt.host.privacy import Confidential
from normopt.models.arrays import SUFFIXES, Array, held, open_arrays
from normopt.models.folders import IMAGE_SUFFIXES, files_in, printable
from normopt.models.images import ImageReader, Preprocessing, image_size, padded

Item = tuple[str, dict[int, Tensor]]  # its name, and what it gives for some of the batched arguments
Source = str | os.PathLike[str] | Iterable[Any]

_MASK = "pixel_mask"  # transformers' name for the argument that is 1 on the photo and 0 on its padding
_SKIPPED = "Skipped {count} file(s) that are not readable images{names}"
_STRETCHED = (
    "{count} image(s) are on no known scale, and were stretched from black to white{names}. "
    "To check on the values themselves, pass them as .npy."
)
_FLAT = "{count} image(s) are all one colour, and so check little{names}"


class UserInputs:
    """A folder of images, one image, or files of arrays, shaped like the batched arguments of `example`.

    In place of a path it takes an iterable of tensors or of arguments. `flag` names the option in errors.
    """

    def __init__(self, source: Source, example: Inputs, preprocessing: Preprocessing | None, flag: str = "--inputs"):
        is_path = isinstance(source, str | os.PathLike)
        if not (is_path or isinstance(source, Iterable) or hasattr(source, "__getitem__")):
            raise InputError(f"{flag} must be a path, or an iterable of tensors, not {type(source).__name__}.")
        self.path = Path(source if isinstance(source, str | os.PathLike) else "").expanduser()
        self._given: Any = (
            None if is_path else [source] if isinstance(source, Tensor | np.ndarray | Mapping) else source
        )
        self.flag, self.is_stored, self._example = flag, is_path, example
        self.passed_over = 0  # the images that the last pass did not read
        args, keywords, _ = split(example)
        named = [*((f"argument {n}", x) for n, x in enumerate(args, 1)), *keywords.items()]
        self._names = [name for name, x in named if is_batched(x, batch_size(example))]
        self._batched = [x for _, x in named if is_batched(x, batch_size(example))]
        self._preprocessing = preprocessing
        self._reader: ImageReader | None = None
        self._remarks: dict[str, tuple[int, list[str]]] = {}  # how many files each is about, and the first few
        self._images, self._normalised = 0, False
        self._fed: list[str] = []
        self._unfed: list[str] = []
        if not self.path.exists():
            raise InputError(f"{flag}: there is no file or folder {self.path}.")
        if not self._batched:
            raise InputError(f"{flag} needs a model whose first tensor argument is a batch.")
        if is_path:
            next(self.items())  # so that unusable inputs are refused before the slow work

    def batches(self, size: int, fill: bool, items: Iterator[Item] | None = None) -> Iterator[tuple[list[str], Inputs]]:
        """The names of each batch's items, and the model's arguments. `fill` repeats items to complete the last."""

        def kind(item: Item) -> Any:
            """Photos of their own sizes share a batch only if the model can be told where the padding is."""
            return self._mask_in(item[1]) is not None or [x.shape for x in item[1].values()]

        for _, alike in itertools.groupby(items or self.items(), kind):
            while chunk := list(itertools.islice(alike, size)):
                inputs = self._stacked(self._padded([given for _, given in chunk]))
                yield [name for name, _ in chunk], with_batch(inputs, size) if fill else inputs

    def _mask_in(self, given: dict[int, Tensor]) -> int | None:
        return next((n for n, x in given.items() if self._names[n] == _MASK and x.dim() == 2), None)

    def _padded(self, items: list[dict[int, Tensor]]) -> list[dict[int, Tensor]]:
        """To the largest height and width among them, as the library pads a batch."""
        if (mask := self._mask_in(items[0])) is None:
            return items
        size = [max(sides) for sides in zip(*(given[mask].shape[-2:] for given in items), strict=True)]

        def pad(x: Tensor, own: torch.Size) -> Tensor:
            if x.shape[-2:] == own:
                return padded(x, size)
            return padded(x.movedim(2, 0), size).movedim(0, 2) if x.dim() == 3 and x.shape[:2] == own else x

        return [{n: pad(x, given[mask].shape[-2:]) for n, x in given.items()} for given in items]

    def _stacked(self, items: list[dict[int, Tensor]]) -> Inputs:
        columns = (
            torch.stack([given[n] if n in given else self._stand_in(n) for given in items])
            for n in range(len(self._batched))
        )
        batch = batch_size(self._example)
        return map_arguments(lambda x: next(columns).to(x.device) if is_batched(x, batch) else x, self._example)

    def _stand_in(self, position: int) -> Tensor:
        """An item of an argument that the files do not give. An array fills its frame, so no pixel is masked."""
        name, item = self._names[position], self._batched[position][0].cpu()
        if name == _MASK:
            return torch.ones_like(item)
        self._unfed += [name] * (name not in self._unfed)
        return item

    def notices(self) -> list[str]:
        """What the last pass over the inputs has to say."""
        notices: list[str] = [
            Confidential.of(
                remark.format(count=count, names=f": {', '.join(names + ['...'] * (count > len(names)))}"),
                remark.format(count=count, names=""),
            )
            for remark, (count, names) in self._remarks.items()
        ]
        if self._fed:
            order = "The arrays were passed to the model in {}."
            named = f"this order: {', '.join(self._fed)}"
            notices.append(Confidential.of(order.format(named), order.format("the order of their keywords and shapes")))
        if self._unfed:
            notices.append(
                f"Your inputs do not give {', '.join(self._unfed)}, which kept the example's values. "
                "An .npz with one array for each input gives them all."
            )
        if self._images and self._preprocessing is None and self._normalised:
            notices.append("The model has no preprocessing config, so the images got ImageNet's. See --mean and --std.")
        return notices

    def _remark(self, remark: str, name: str) -> None:
        count, names = self._remarks.get(remark, (0, []))
        self._remarks[remark] = count + 1, [*names, name][:3]

    def _files(self) -> Iterator[Path]:
        return files_in(self.path) if self.path.is_dir() else iter([self.path])

    def _name(self, file: Path) -> str:
        return printable(file.relative_to(self.path) if self.path.is_dir() else file.name)

    def items(self, most: int | None = None) -> Iterator[Item]:
        """Of a folder with more than `most` images, only that many are read, from all over it."""
        self._remarks, self._images = {}, 0
        if self._given is not None:
            yield from self._given_items()
            return
        if not any(file.suffix.lower() in IMAGE_SUFFIXES for file in self._files()):
            arrays = [file for file in self._files() if file.suffix.lower() in SUFFIXES]
            if arrays:
                yield from itertools.chain.from_iterable(map(self._array_items, arrays))
                return
        yield from self._image_items(most)

    def _given_items(self) -> Iterator[Item]:
        """Each element is a batch or one item. Labels beside the inputs, as from a DataLoader, are passed over."""
        number = -1
        for number, element in enumerate(self._given):
            parts = element if isinstance(element, tuple | list) else [element]
            named = dict(element if isinstance(element, Mapping) else {f"tensor {n}": x for n, x in enumerate(parts)})
            arrays = {name: held(x) for name, x in named.items() if isinstance(x, Tensor | np.ndarray)}
            name = f"{self.flag.lstrip('-')}[{number}]"
            yield from self._rows(arrays, name, name)
        self._fed = []
        if number < 0:
            raise InputError(f"{self.flag} is empty. An iterator can be read only once: pass a new one, or a list.")

    def _some_files(self, most: int | None) -> Iterable[Path]:
        def images() -> Iterator[Path]:
            return (file for file in self._files() if file.suffix.lower() in IMAGE_SUFFIXES)

        self.passed_over = max(0, sum(1 for _ in images()) - most) if most else 0
        if not (most and self.passed_over):
            return self._files()
        return heapq.nsmallest(most, images(), key=lambda file: hashlib.sha256(self._name(file).encode()).digest())

    def _image_items(self, most: int | None) -> Iterator[Item]:
        slots = [n for n, x in enumerate(self._batched) if image_size(x) and "mask" not in self._names[n]] or [0]
        if len(slots) > (self._preprocessing.frames if self._preprocessing else 1):
            raise InputError(
                "The model has several inputs, which images cannot fill. Pass an .npz with one array each."
            )
        like = self._batched[slots[0]]
        self._normalised = like.is_floating_point()
        record = self._preprocessing or Preprocessing(tuple(like.shape[1:]))
        reader = self._reader = self._reader or ImageReader(record, like, self._files)
        masks = [n for n, x in enumerate(self._batched) if self._names[n] == _MASK and x.shape[1:] == _area(like)]
        earlier: Tensor | None = None
        for file in self._some_files(most):
            name = self._name(file)
            if not os.path.isfile(file) or (picture := reader.read(file)) is None:
                self._remark(_SKIPPED, name)
                continue
            if picture.flat or picture.stretched:
                self._remark(_FLAT if picture.flat else _STRETCHED, name)
            self._images += 1
            frames = dict.fromkeys(slots, picture.pixels if earlier is None else earlier)  # optical flow takes two
            earlier = picture.pixels
            yield name, frames | {slots[-1]: earlier} | {n: picture.mask.to(self._batched[n].dtype) for n in masks}
        if not self._images:
            raise InputError(
                f"{self.flag}: found no readable image, and no {', '.join(SUFFIXES)} file, at {self.path}."
            )

    def _array_items(self, path: Path) -> Iterator[Item]:
        with open_arrays(path) as arrays:
            yield from self._rows(arrays, str(path), self._name(path))

    def _rows(self, arrays: dict[str, Array], path: str, short: str) -> Iterator[Item]:
        chosen = self._match(arrays, path)
        single = any(len(array.shape) < self._batched[n].dim() for n, array in chosen.items())
        counts = {1 if single else array.shape[0] for array in chosen.values()}
        if len(counts) > 1 or 0 in counts:
            raise InputError(f"{path}: the arrays must hold the same number of items, and at least one.")
        for index in range(counts.pop()):
            rows = {n: a.rows(0, a.shape[0]) if single else a.rows(index, index + 1)[0] for n, a in chosen.items()}
            name = f"{short}[{index}]"
            yield name, {n: _checked(x, self._batched[n], name) for n, x in rows.items()}

    def _match(self, arrays: dict[str, Array], path: str) -> dict[int, Array]:
        """An array for each input: by keyword, and then by shape in the file's order. Labels are passed over."""
        shapes = [tuple(x.shape[1:]) for x in self._batched]
        fitting = {n: a for n, a in arrays.items() if a.shape and (a.shape[1:] in shapes or a.shape in shapes)}
        if len(fitting) > len(shapes) and not set(self._names) <= fitting.keys():
            raise InputError(f"{path} has more arrays that fit than the model has inputs: {', '.join(fitting)}.")
        chosen: dict[int, str] = {}
        for position, (keyword, shape) in enumerate(zip(self._names, shapes, strict=True)):
            free = [keyword] if keyword in arrays else [n for n in fitting if n not in (*self._names, *chosen.values())]
            name = next((n for n in free if n in fitting and shape in (arrays[n].shape[1:], arrays[n].shape)), None)
            if name is not None:
                chosen[position] = name
            elif keyword != _MASK or keyword in arrays:
                held = ", ".join(f"{name} {list(array.shape)}" for name, array in arrays.items()) or "nothing"
                raise InputError(
                    f"{path} holds {held}, but the model takes items of shape {list(shape)}. "
                    "Put channels before height and width, or convert at the data's size with --input-shape."
                )
        self._fed = list(chosen.values()) if len(chosen) > 1 else []
        return {position: arrays[name] for position, name in chosen.items()}


def _area(images: Tensor) -> tuple[int, ...]:
    return (image_size(images) or ())[1:]


def _checked(x: Tensor, like: Tensor, name: str) -> Tensor:
    if like.is_floating_point() and not x.is_floating_point():
        raise InputError(f"{name} holds integers. Save the preprocessed floats, or pass a folder of images.")
    if not x.isfinite().all():
        raise InputError(f"{name} holds NaN or infinity, on which nothing can be compared. Remove that item.")
    if not like.is_floating_point() and not torch.equal(x.to(like.dtype).double(), x.double()):
        raise InputError(
            f"{name} holds values that an input of {like.dtype} cannot. Save them as the model takes them."
        )
    return x.to(like.dtype)


def stored_shape(path: str | os.PathLike[str]) -> tuple[int, ...] | None:
    """The item shape of a file with one batch of channels-first images, which can stand in for --input-shape."""
    file = Path(path).expanduser()
    if not file.is_file() or file.suffix.lower() not in SUFFIXES:
        return None
    with open_arrays(file) as arrays:
        shapes = [array.shape[1:] for array in arrays.values() if len(array.shape) == 4]
    return shapes[0] if len(shapes) == 1 and 0 < shapes[0][0] <= min(shapes[0]) else None

"""How a photo becomes a model's input: one record for each library, which calls that library's own transform.

A record is plain data, and goes into the manifest and each file's metadata. It also writes the same steps as Python.
"""

import dataclasses
import functools
import importlib
import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import timm.data
import torch
import torchvision.transforms.functional as F
from PIL import Image
from torch import Tensor

from normopt.errors import BackendMissing, InputError, summary
from normopt.models import hugging_face

Prepared = tuple[Tensor, Tensor | None]  # channels first; and, if it is padded, ones where the photo is


@dataclass(frozen=True)
class Preprocessing:
    """timm's evaluation settings, with ImageNet's as the defaults. `mean` and `std` are for pixels from 0 to 1.

    Beside timm's crop modes there are "pad", which keeps the whole photo at the top left of the input, "letterbox",
    and "custom", for what only the library's own settings can say.
    """

    input_size: tuple[int, ...]
    mean: tuple[float, ...] = timm.data.IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = timm.data.IMAGENET_DEFAULT_STD
    interpolation: str = "bicubic"
    crop_pct: float = 0.875
    crop_mode: str = "center"

    # These are fields only in the records that can differ in them, so that this one is `create_transform`'s arguments.
    channel_order = "RGB"  # of the model's input, and of `mean` and `std`
    fixed_size = True  # whether every photo comes out at `input_size`
    frames = 1  # the number of the model's inputs that are photos

    def prepare(self, photo: Image.Image, resize: bool = True) -> Prepared:
        """What the library makes of a photo. Only the "pad" mode is ever asked not to `resize` it."""
        return timm.data.create_transform(**vars(self))(photo), None

    def code(self, raw: bool) -> list[str]:
        """Python that makes the array `image`, 1 x C x H x W, of `photo`: from 0 to 255 in RGB if it is to be `raw`."""
        settings = vars(self) | ({"normalize": False} if raw else {})
        settings = {key: x for key, x in settings.items() if not (raw and key == "std")}
        transform = f"transform = timm.data.create_transform({_keywords(settings)})"
        return ["import timm.data", transform, "image = transform(photo)[None].numpy()"]

    def code_without_torch(self, raw: bool) -> list[str] | None:
        """The same in Pillow and numpy, for timm's centre crop to a square."""
        _, side, width = self.input_size
        is_usual = self.crop_mode == "center" and self.crop_pct <= 1 and self.interpolation in ("bilinear", "bicubic")
        if type(self) is not Preprocessing or side != width or not is_usual:
            return None
        sizes = f"[int({int(side / self.crop_pct)} * n / min(photo.size)) for n in photo.size]"
        return [
            f"photo = photo.resize({sizes}, Image.{self.interpolation.upper()})",
            f"left, top = (round((n - {side}) / 2) for n in photo.size)",
            f"image = np.atleast_3d(photo.crop((left, top, left + {side}, top + {side}))).transpose(2, 0, 1)[None]",
            *self._normalizing(raw),
        ]

    def at(self, size: tuple[int, ...]) -> Self:
        """For an input of this size, with a mean and a std for each of its channels."""
        mean, std = (for_channels(values, size[0]) for values in (self.mean, self.std))
        return dataclasses.replace(self, input_size=size, mean=mean, std=std)

    def normalized(self, mean: Sequence[float], std: Sequence[float]) -> "Preprocessing":
        return dataclasses.replace(self, mean=tuple(mean), std=tuple(std))

    def at_any_size(self) -> Self:
        """For files that take any height and width. Only some libraries then let the photo's shape decide."""
        return self

    def levels(self, x: Tensor) -> Tensor:
        """A prepared image as RGB from 0 to 255 again."""
        mean, std = (x.new_tensor(values)[:, None, None] for values in (self.mean, self.std))
        x = ((x * std + mean) * 255).round().clamp(0, 255)
        return x.flip(0) if self.channel_order == "BGR" else x

    def _normalizing(self, raw: bool) -> list[str]:
        """Python that takes `image` from pixels to the model's input."""
        if raw:
            return []
        mean, std = (f"np.reshape({values}, (-1, 1, 1))" for values in (self.mean, self.std))
        plain = not any(self.mean) and set(self.std) == {1}
        return ["image = image / 255" if plain else f"image = (image / 255 - {mean}) / {std}"]


@dataclass(frozen=True)
class Preset(Preprocessing):
    """torchvision's presets that do not crop: for segmentation, which resizes, and for detection and optical flow."""

    library: str = "torchvision"
    shortest_edge: int | None = None
    frames: int = 1
    fixed_size: bool = True

    def prepare(self, photo: Image.Image, resize: bool = True) -> Prepared:
        if resize and self.shortest_edge:
            photo = F.resize(photo, [self.shortest_edge], F.InterpolationMode(self.interpolation))
        return F.normalize(F.to_tensor(photo), self.mean, self.std), None

    def code(self, raw: bool) -> list[str]:
        resize = f"F.resize(photo, [{self.shortest_edge}], F.InterpolationMode.{self.interpolation.upper()})"
        lines = ["import torchvision.transforms.functional as F"]
        if self.shortest_edge:
            lines += [f"resized = {resize}"]
        source = "resized" if self.shortest_edge else "photo"
        if self.fixed_size:
            lines += [
                f"if {_too_large(f'{source}.height', f'{source}.width', self)}:",
                f"    {source} = {_shrunk(self)}",
            ]
        return [*lines, f"image = F.pil_to_tensor({source})[None].numpy()", *self._normalizing(raw)]

    def at_any_size(self) -> Self:
        return dataclasses.replace(self, fixed_size=not self.shortest_edge)


@dataclass(frozen=True)
class Letterbox(Preprocessing):
    """Ultralytics' own: the photo is scaled to fit, and centred on grey. At any size, only up to the next `stride`."""

    library: str = "ultralytics"
    pad_value: int = 114
    stride: int = 32
    fixed_size: bool = True

    def _settings(self) -> dict[str, Any]:
        settings = {"new_shape": tuple(self.input_size[1:]), "auto": not self.fixed_size, "stride": self.stride}
        return settings | ({"scale_fill": True} if self.crop_mode == "squash" else {})

    def prepare(self, photo: Image.Image, resize: bool = True) -> Prepared:
        try:
            augment = importlib.import_module("ultralytics.data.augment")  # no dependency: it came with the model
        except ImportError as error:
            raise BackendMissing(
                f"This model's photos go through ultralytics' letterbox, which cannot be imported ({summary(error)}). "
                "Install ultralytics, or pass arrays."
            ) from error
        pixels = augment.LetterBox(**self._settings())(image=np.array(photo))
        return F.normalize(F.to_tensor(pixels), self.mean, self.std), None

    def code(self, raw: bool) -> list[str]:
        boxed = f"LetterBox({_keywords(self._settings())})(image=np.array(photo))"
        lines = ["from ultralytics.data.augment import LetterBox", f"image = {boxed}.transpose(2, 0, 1)[None]"]
        return lines + self._normalizing(raw)

    def at_any_size(self) -> Self:
        return dataclasses.replace(self, fixed_size=self.crop_mode == "squash")


@dataclass(frozen=True)
class Processor(Preprocessing):
    """An image processor of transformers, as `preprocessor_config.json` holds it. The rest is measured from that."""

    library: str = "transformers"
    channel_order: str = "RGB"
    mask: str | None = None  # the model's argument that is 1 on the photo and 0 on the padding
    fixed_size: bool = True
    processor: dict[str, Any] = field(default_factory=dict)

    def prepare(self, photo: Image.Image, resize: bool = True) -> Prepared:
        return processed(self.processor, photo, **({} if resize else {"do_resize": False}))

    def code(self, raw: bool) -> list[str]:
        name = self.processor[_CLASS]
        usual = settings_of(built({_CLASS: name}))
        changed = {key: x for key, x in self.processor.items() if x != usual.get(key) and key.isidentifier()}
        lines = ["import transformers", f"processor = transformers.{name}({_keywords(changed)})"]
        lines += ['batch = processor(photo, return_tensors="np")']
        if self.crop_mode == "pad" and self.fixed_size:
            sides = (f'batch["pixel_values"].shape[{axis}]' for axis in (2, 3))
            lines += [f"if {_too_large(next(sides), next(sides), self)}:"]
            lines += [f'    batch = processor({_shrunk(self)}, do_resize=False, return_tensors="np")']
        lines += [
            'image, mask = batch["pixel_values"], batch["pixel_mask"]' if self.mask else 'image = batch["pixel_values"]'
        ]
        if raw:
            mean, std = (f"np.reshape({values}, (-1, 1, 1))" for values in (self.mean, self.std))
            flip = "[:, ::-1]" * (self.channel_order == "BGR")
            lines += [f"image = ((image * {std} + {mean}) * 255).round(){flip}  # the file normalises for itself"]
        return lines

    def at_any_size(self) -> Self:
        resizes = self.processor.get("do_resize") and self.processor.get("size")
        return dataclasses.replace(self, fixed_size=not (self.crop_mode == "pad" and resizes))

    def normalized(self, mean: Sequence[float], std: Sequence[float]) -> Preprocessing:
        settings = self.processor | {"do_rescale": True, "rescale_factor": 1 / 255, "do_normalize": True}
        settings |= {"image_mean": list(mean), "image_std": list(std)}
        changed = dataclasses.replace(self, mean=tuple(mean), std=tuple(std), processor=settings)
        grey = changed.prepare(
            Image.new(MODES[len(mean)], (self.input_size[2], self.input_size[1]), (200,) * len(mean))
        )[0]
        if not (changed.levels(grey) == 200).all(0).any():
            raise InputError(
                f"{settings[_CLASS]} does not normalise by a mean and a std alone, so --mean and --std cannot replace "
                "its own. Change its preprocessor_config.json instead."
            )
        return changed


MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_CLASS = "image_processor_type"
_RECORDS = {"torchvision": Preset, "ultralytics": Letterbox, "transformers": Processor}


def from_table(table: Mapping[str, Any]) -> Preprocessing:
    """The record that `dataclasses.asdict` made this of."""
    kind = _RECORDS[table["library"]] if "library" in table else Preprocessing
    return kind(**{key: tuple(x) if isinstance(x, list) else x for key, x in table.items()})  # type: ignore[arg-type]


def for_channels(values: Sequence[float], channels: int) -> tuple[float, ...]:
    return tuple(values) if len(values) == channels else (statistics.fmean(values),) * channels


def settings_of(processor: Any) -> dict[str, Any]:
    """A processor as plain data."""
    return _without_files(json.loads(processor.to_json_string())) | {_CLASS: type(processor).__name__}


def _without_files(settings: dict[str, Any]) -> dict[str, Any]:
    """A manifest may come from anywhere, so it cannot name code or a file to read; nor a path of the user's."""
    barred = ("auto_map", "processor_class", "path", "_file", "repo")
    return {key: x for key, x in settings.items() if x is not None and not any(word in key for word in barred)}


def built(settings: dict[str, Any]) -> Any:
    return _built(json.dumps(settings))


@functools.lru_cache(maxsize=4)
def _built(text: str) -> Any:
    settings, library = _without_files(json.loads(text)), hugging_face.library()
    kind = getattr(library, str(name := settings.pop(_CLASS, None)), None)
    if not (isinstance(kind, type) and issubclass(kind, library.BaseImageProcessor)):
        raise InputError(
            f"transformers {library.__version__} has no image processor '{name}'. Upgrade it, or pass arrays."
        )
    return kind.from_dict(settings)  # type: ignore[attr-defined]


def processed(settings: dict[str, Any], photo: Image.Image, **options: Any) -> Prepared:
    batch = built(settings)(photo, return_tensors="pt", **options)
    mask = batch.get("pixel_mask")
    return batch["pixel_values"][0].to(torch.float32), None if mask is None else mask[0]


def _keywords(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{key}={x!r}".replace("'", '"') for key, x in settings.items())


def _too_large(height: str, width: str, record: Preprocessing) -> str:
    return f"{height} > {record.input_size[1]} or {width} > {record.input_size[2]}"


def _shrunk(record: Preprocessing) -> str:
    return f"ImageOps.contain(photo, {tuple(record.input_size[:0:-1])}, Image.BILINEAR)"

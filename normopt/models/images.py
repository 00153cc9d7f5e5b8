"""Photographs, preprocessed as a model's config says."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm.data
import torch
from PIL import Image, ImageOps
from torch import Tensor

from normopt.errors import InputError
from normopt.host.machine import memory

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_MOST_LENGTHS = 8  # of the crop, along the longer side of an image that is resized
_BYTES_PER_PIXEL = 16  # as it is decoded, turned and converted; twice that with more than 8 bits


@dataclass(frozen=True)
class Preprocessing:
    """timm's evaluation settings, with ImageNet's as the defaults."""

    input_size: tuple[int, ...]
    mean: tuple[float, ...] = timm.data.IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = timm.data.IMAGENET_DEFAULT_STD
    interpolation: str = "bicubic"
    crop_pct: float = 0.875
    crop_mode: str = "center"


def image_size(x: Tensor) -> tuple[int, ...] | None:
    """Channels, height and width, if `x` can be a batch of images with its channels first or last."""
    if x.dim() != 4 or x.dtype == torch.bool:
        return None
    _, first, second, third = x.shape
    return (third, first, second) if first not in _MODES and third in _MODES else (first, second, third)


@dataclass(frozen=True)
class Picture:
    pixels: Tensor
    stretched: bool  # its values were on no known scale
    flat: bool  # it is all one colour


class ImageReader:
    def __init__(self, preprocessing: Preprocessing, like: Tensor) -> None:
        """`like` is the model's input. One that is not floating-point gets pixels from 0 to 255."""
        size = image_size(like)
        if size is None or size[0] not in _MODES or like.dtype == torch.int8:
            raise InputError(
                f"Images cannot fill an input of shape {list(like.shape[1:])} per item, in {like.dtype}. "
                "Pass a .npy, .npz or .safetensors file."
            )
        self._mode, self._dtype, self._channels_last = _MODES[size[0]], like.dtype, size != like.shape[1:]
        mean, std = (
            tuple(values) if len(values) == size[0] else (statistics.fmean(values),) * size[0]
            for values in ((preprocessing.mean, preprocessing.std) if like.is_floating_point() else ([0], [1 / 255]))
        )
        settings: dict[str, Any] = vars(preprocessing) | {"input_size": size, "mean": mean, "std": std}
        self._size, self._crop_mode = size[1:], preprocessing.crop_mode
        self._transform = timm.data.create_transform(**settings)

    def read(self, path: Path) -> Picture | None:
        """None for a file that is not a readable image. The content decides, not the extension."""
        # Pillow hands EPS to Ghostscript, which runs it as a program.
        formats = [name for name in {*Image.registered_extensions().values()} & Image.OPEN.keys() if name != "EPS"]
        try:
            with Image.open(path, formats=formats) as stored:
                deep = stored.mode.startswith(("I", "F"))
                if stored.width * stored.height * _BYTES_PER_PIXEL * (1 + deep) > memory():
                    raise MemoryError
                image, stretched = ImageOps.exif_transpose(stored), False
                if deep:  # `convert` would clip these to 8 bits, not scale them
                    image, stretched = _eight_bits(np.asarray(image))
                image = image.convert("RGBA" if image.mode == "P" else image.mode).convert(self._mode)
        except (MemoryError, Image.DecompressionBombError):
            raise InputError(f"{path} has too many pixels to read on this machine. Scale it down.") from None
        except (OSError, ValueError, SyntaxError):
            return None
        x = self._transform(self._trimmed(image))
        x = x if self._dtype.is_floating_point else x.round().to(self._dtype)
        return Picture(x.permute(1, 2, 0) if self._channels_last else x, stretched, image.getcolors(1) is not None)

    def _trimmed(self, image: Image.Image) -> Image.Image:
        """A strip, without the ends that the crop drops: resizing would first enlarge them with the rest."""
        (width, height), (rows, columns) = image.size, self._size
        if self._crop_mode == "border":  # this shrinks it whole, and must be left a pixel across
            least = math.ceil(max(width / columns, height / rows))
            return ImageOps.pad(image, (max(width, least), max(height, least))) if min(image.size) < least else image
        if self._crop_mode == "squash":
            return image
        left = max(0, width - _MOST_LENGTHS * math.ceil(height * columns / rows)) // 2
        top = max(0, height - _MOST_LENGTHS * math.ceil(width * rows / columns)) // 2
        return image.crop((left, top, width - left, height - top)) if left or top else image


def _eight_bits(pixels: np.ndarray) -> tuple[Image.Image, bool]:
    """White is 1, 255 or 65535 where the values fit one of those well. Any others are stretched over the range."""
    finite = np.isfinite(pixels)
    values = np.unique(pixels[finite]).astype(np.float64) if finite.any() else np.zeros(1)
    white = next((white for white in (1, 255, 65535) if white / 16 < values[-1] <= white), None)
    stretched = white is None or values[0] < 0 or not finite.all()
    # Among distinct values, a marker for missing data such as -9999 counts once, however much it covers.
    low, high = np.percentile(values, (1, 99), method="nearest") if stretched else (0, white or 1)
    scaled = np.subtract(pixels, low, dtype=np.float64, out=np.zeros(pixels.shape), where=finite)
    scaled *= 255 / ((high - low) or 1)
    return Image.fromarray(scaled.clip(0, 255, out=scaled).round(out=scaled).astype(np.uint8)), bool(stretched)

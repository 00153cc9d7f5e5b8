"""Photographs, preprocessed as a model's config says."""

import os
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import timm.data
from PIL import Image, ImageOps
from torch import Tensor

from normopt.errors import InputError


@dataclass(frozen=True)
class Preprocessing:
    """timm's evaluation settings, with ImageNet's as the defaults."""

    input_size: tuple[int, ...]
    mean: tuple[float, ...] = timm.data.IMAGENET_DEFAULT_MEAN
    std: tuple[float, ...] = timm.data.IMAGENET_DEFAULT_STD
    interpolation: str = "bicubic"
    crop_pct: float = 0.875
    crop_mode: str = "center"


def files_in(folder: Path) -> Iterator[Path]:
    """The files under a folder, in order, without hidden ones."""
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        yield from (Path(parent, name) for name in sorted(names) if not name.startswith("."))


class ImageReader:
    def __init__(self, preprocessing: Preprocessing, shape: tuple[int, ...]) -> None:
        """`shape` is that of one item of the model's input."""
        modes = {1: "L", 3: "RGB", 4: "RGBA"}
        if len(shape) != 3 or shape[0] not in modes:
            raise InputError(
                f"Images cannot fill an input of shape {list(shape)} per item. Pass a .npy, .npz or .safetensors file."
            )
        self._mode = modes[shape[0]]
        mean, std = (
            tuple(values) if len(values) == shape[0] else (statistics.fmean(values),) * shape[0]
            for values in (preprocessing.mean, preprocessing.std)
        )
        settings: dict[str, Any] = vars(preprocessing) | {"input_size": shape, "mean": mean, "std": std}
        self._transform = timm.data.create_transform(**settings)

    def read(self, path: Path) -> Tensor | None:
        """None for a file that is not a readable image. The content decides, not the extension."""
        # Pillow hands EPS to Ghostscript, which runs it as a program.
        formats = [name for name in {*Image.registered_extensions().values()} & Image.OPEN.keys() if name != "EPS"]
        try:
            with Image.open(path, formats=formats) as stored:
                image = ImageOps.exif_transpose(stored)
                if image.mode.startswith("I"):  # `convert` would clip 16 bits to 8, not scale them
                    image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
                image = image.convert("RGBA" if image.mode == "P" else image.mode).convert(self._mode)
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
            return None
        return self._transform(image)

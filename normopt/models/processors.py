"""Find out what an image processor of transformers does, by running it: its settings have too many dialects."""

import dataclasses
import itertools
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from normopt.models.transforms import MODES, Preprocessing, Processor, processed, settings_of

_DARKEST, _LIGHTEST = 32, 224  # of a ramp, so that padding stands out
_SHAPES = (640, 320), (320, 640)


def measured(processor: Any, size: tuple[int, ...]) -> Preprocessing:
    """Raises if the processor does not make one image of a photo, by a scale and a shift of each channel.

    `size` is the model's, which a processor that does not resize then keeps.
    """
    settings = settings_of(processor)
    if config := settings.get("data_config"):  # it wraps timm's transform
        return Preprocessing(**config)
    return _measured(settings, size)


def _measured(settings: dict[str, Any], size: tuple[int, ...]) -> Processor:
    colours = ("black", "white", "grey", "red")
    plain = [processed(settings, Image.new(MODES[size[0]], (size[2], size[1]), colour)) for colour in colours]
    channels, height, width = plain[0][0].shape
    pixels = torch.stack([x[:, :: 1 + height // 64, :: 1 + width // 64] for x, _ in plain]).double().flatten(2)
    on_photo = torch.nonzero((gain := (pixels[1] - pixels[0]).abs().sum(0)) > 0.99 * gain.max())[:, 0]
    black, white, grey, red = pixels[:, :, on_photo].median(2).values
    if not torch.allclose((grey - black) / (white - black), grey.new_tensor(128 / 255), atol=0.01):
        raise ValueError("it does not scale each pixel by the same numbers")
    mean, std = statistics(black, white)
    record = Processor(
        (channels, height, width), mean, std, Image.Resampling(settings.get("resample", 2)).name.lower(), 1.0, "custom",
        channel_order="BGR" if channels == 3 and torch.isclose(red[2], white[2]) else "RGB",
        mask=None if plain[0][1] is None else "pixel_mask", processor=settings,
    )  # fmt: skip
    return _with_crop(record)


def statistics(black: Tensor, white: Tensor) -> tuple[tuple[float, ...], ...]:
    """The mean and the std that make these of a black and a white pixel, without the noise of float32."""
    black, white = black.double(), white.double()
    pair = black / (black - white), 1 / (white - black)
    return tuple(tuple(float(f"{x:.6g}") if abs(x) > 1e-7 else 0.0 for x in values.tolist()) for values in pair)


def _ramps(channels: int) -> list[Image.Image]:
    """A wide and a tall picture that brighten downwards, and then two that do to the right."""
    pictures = []
    for axis, (width, height) in itertools.product((0, 1), _SHAPES):
        position = (np.mgrid[:height, :width][axis] + 0.5) / (height, width)[axis]
        levels = (_DARKEST + (_LIGHTEST - _DARKEST) * position).round().astype(np.uint8)
        pictures.append(Image.fromarray(levels).convert(MODES[channels]))
    return pictures


def _with_crop(record: Processor) -> Processor:
    """In timm's terms, where timm's transform then shows the same part of each picture to within a pixel."""
    ramps = _ramps(record.input_size[0])
    shown = [record.levels(record.prepare(ramp)[0])[0] for ramp in ramps]
    if any(x.shape != record.input_size[1:] for x in shown):
        return dataclasses.replace(record, crop_mode="pad")
    tolerance = 2 + (_LIGHTEST - _DARKEST) / min(record.input_size[1:])
    shares = sorted({_share(x if n < 2 else x.T) for n, x in enumerate(shown)}, reverse=True)
    for mode, share in itertools.product(("center", "squash"), shares):
        like = Preprocessing(record.input_size, record.mean, record.std, "bilinear", share, mode)
        made = (like.levels(like.prepare(ramp)[0])[0] for ramp in ramps)
        if all((a - b).abs().max() <= tolerance for a, b in zip(made, shown, strict=True)):
            return dataclasses.replace(record, crop_pct=share, crop_mode=mode)
    return record


def _share(ramp: Tensor) -> float:
    """How much of a picture that brightens downwards is in this image of it."""
    column = ramp[:, ramp.shape[1] // 2].double().numpy()
    rows = np.arange(len(column))
    inner = slice(1, -1) if len(rows) > 4 else slice(None)  # resizing bends the ramp at the picture's ends
    slope = np.polyfit(rows[inner], column[inner], 1)[0] if len(rows) > 1 else 0.0
    return crop_fraction(len(rows), round((_LIGHTEST - _DARKEST) / slope)) if slope > 1e-3 else 1.0


def crop_fraction(crop: int, resize: int) -> float:
    """timm takes floor(crop / crop_pct) as the size to resize to: stay on the right side of that rounding."""
    exact = crop / resize
    return min(1.0, exact if int(crop / exact) == resize else crop / (resize + 1e-6))


def resized(record: Processor, size: tuple[int, ...]) -> Preprocessing:
    """For an input of another size than the processor's own. One that pads fills any; the others' sizes are scaled."""
    if record.crop_mode == "pad":
        return record.at(size)
    rows, columns = (new / old for new, old in zip(size[1:], record.input_size[1:], strict=True))
    factors = {"height": rows, "max_height": rows, "width": columns, "max_width": columns}
    factors |= {"shortest_edge": max(rows, columns), "longest_edge": min(rows, columns)}
    scaled = {
        key: {name: x and round(x * factors.get(name, 1)) for name, x in sizes.items()}
        for key in ("size", "crop_size", "pad_size")
        if isinstance(sizes := record.processor.get(key), dict)
    }
    try:
        found = _measured(record.processor | scaled, size)
    except Exception:
        found = record
    if found.input_size == size:
        return found
    if record.crop_mode == "custom" or record.channel_order != "RGB":
        return dataclasses.replace(record.at(size), crop_pct=1.0, crop_mode="pad")
    return Preprocessing(size, record.mean, record.std, record.interpolation, record.crop_pct, record.crop_mode).at(
        size
    )

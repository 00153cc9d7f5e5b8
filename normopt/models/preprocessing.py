"""What a model's own config says about its images and its classes."""

import dataclasses
from typing import Any

import timm.data
import torch
from PIL import Image
from torch import nn

from normopt import trees
from normopt.errors import summary
from normopt.graph.calls import Inputs
from normopt.models import hugging_face, torchvision_models
from normopt.models.images import Preprocessing, image_size
from normopt.models.sources import Source
from normopt.sample_models import INPUT_SIZE


def preprocessing_of(model: nn.Module, source: Source | None) -> Preprocessing | None:
    """For timm's, torchvision's and the sample models. `read_processor` gives that of a transformers model."""
    stem = next((module for module in model.modules() if isinstance(module, nn.Conv2d)), None)
    arguments = source.arguments if source else {}
    if config := getattr(model, "pretrained_cfg", None):
        data = timm.data.resolve_data_config(pretrained_cfg=config)
        channels, *size = data.pop("input_size")
        channels = arguments.get("in_chans", getattr(model, "in_chans", channels))
        return Preprocessing((channels, *_pair(arguments.get("img_size", size))), **data)
    if source is None or source.kind not in ("sample", "timm", "torchvision"):
        return None
    channels = arguments.get("in_chans", stem.in_channels if stem else 3)
    if source.kind != "torchvision":
        return Preprocessing((channels, *INPUT_SIZE[1:]))
    transform = torchvision_models.weights_of(source.name).transforms()
    if not hasattr(transform, "mean"):  # a detector resizes and normalises for itself
        return Preprocessing((channels, 224, 224), (0.0,), (1.0,), "bilinear", 1.0, "squash")
    resize = transform.resize_size[0]
    crop = getattr(transform, "crop_size", [resize])[0]
    size = _pair(getattr(model, "image_size", crop))
    mean, std = tuple(transform.mean), tuple(transform.std)
    return Preprocessing((channels, *size), mean, std, transform.interpolation.value, _fraction(crop, resize))


def _pair(size: Any) -> list[int]:
    return [size, size] if isinstance(size, int) else list(size)


def _fraction(crop: int, resize: int) -> float:
    """timm takes floor(crop / crop_pct) as the size to resize to: stay on the right side of that rounding."""
    return min(1.0, crop / (resize + 1e-6))


def configured_size(model: Any) -> tuple[int, ...]:
    """The image size in a transformers model's config."""
    config = getattr(model.config, "vision_config", None) or model.config
    return getattr(config, "num_channels", 3), *_pair(getattr(config, "image_size", None) or 224)


def read_processor(model: nn.Module, place: str, download: bool) -> tuple[Preprocessing | None, list[str]]:
    """The image processor that is saved beside a transformers model, and notices."""
    channels, height, width = configured_size(model)
    try:
        processor = hugging_face.library().AutoImageProcessor.from_pretrained(
            place, trust_remote_code=False, local_files_only=not download
        )
        # Processors have many ways to say how they scale pixels. Three plain images show what they do.
        images = [Image.new("L" if channels == 1 else "RGB", (width, height), c) for c in ("black", "white", "red")]
        pixels = processor(images, return_tensors="pt")["pixel_values"].double()
        _, channels, height, width = pixels.shape
    except Exception as error:
        cause = "" if isinstance(error, OSError) else f" ({summary(error)})"
        return None, [f"No image processor could be read from {place}{cause}, so the preprocessing is not known."]
    black, white, red = pixels[:, :, height // 2, width // 2]
    mean, std = (tuple(x.round(decimals=6).add(0).tolist()) for x in (black / (black - white), 1 / (white - black)))
    settings = processor.to_dict()
    size = settings.get("size") or {}
    if timm_config := settings.get("data_config"):
        return Preprocessing(**timm_config), []
    if settings.get("crop_pct") and size.get("shortest_edge", 0) < 384:  # from there on, ConvNeXt's does not crop
        crop = settings["crop_pct"], "center"
    elif settings.get("do_center_crop") and (resize := size.get("shortest_edge") or size.get("height")):
        crop = _fraction(height, resize), "center" if "shortest_edge" in size else "squash"
    else:
        crop = 1.0, "squash"
    interpolation = Image.Resampling(settings.get("resample", Image.Resampling.BILINEAR)).name.lower()
    flipped = channels == 3 and torch.isclose(red[2], white[2])
    notice = "This model takes its channels as BGR. The recorded preprocessing does not flip them: do that first."
    return Preprocessing((channels, height, width), mean, std, interpolation, *crop), [notice] if flipped else []


def at_example_size(preprocessing: Preprocessing | None, model: nn.Module, example: Inputs) -> Preprocessing | None:
    """For the images that the model is converted with. At timm's size for testing, that has its own crop."""
    size = next(filter(None, map(image_size, trees.tensors(example))), None)
    if preprocessing is None or size is None or size == preprocessing.input_size:
        return preprocessing
    config = getattr(model, "pretrained_cfg", None) or {}
    crop_pct = config.get("test_crop_pct") if size[1:] == tuple(config.get("test_input_size") or ())[1:] else None
    return dataclasses.replace(preprocessing, input_size=size, crop_pct=crop_pct or preprocessing.crop_pct)


def other_test_settings(model: nn.Module, preprocessing: Preprocessing | None) -> list[str]:
    """A notice, if timm evaluates these weights at another size or crop than it trained them at."""
    config = getattr(model, "pretrained_cfg", None)
    if not config or preprocessing is None or tuple(config.get("input_size", ()))[1:] != preprocessing.input_size[1:]:
        return []
    channels, *own = preprocessing.input_size
    _, *size = config.get("test_input_size") or preprocessing.input_size
    crop = config.get("test_crop_pct") or preprocessing.crop_pct
    if (size, crop) == (own, preprocessing.crop_pct):
        return []
    way = f" For those, pass --input-shape 2,{channels},{size[0]},{size[1]}." if size != own else ""
    return [
        f"The size and crop are those of training, {own[0]}x{own[1]} and {preprocessing.crop_pct:g}. timm tests this "
        f"model at {size[0]}x{size[1]} and {crop:g} (test_input_size, test_crop_pct).{way}"
    ]


def labels_of(model: Any, source: Source | None, retrained: bool) -> list[str] | None:
    """The names of the classes. A checkpoint may be for any classes, so it gets only names that a config lists."""
    if hugging_face.is_model(model):
        names = getattr(model.config, "id2label", None) or {}
        labels = [str(names.get(index, f"LABEL_{index}")) for index in range(len(names))]
        has_head = model.base_model is not model
        return labels if has_head and labels != [f"LABEL_{index}" for index in range(len(names))] else None
    if config := getattr(model, "pretrained_cfg", None):
        if not (count := getattr(model, "num_classes", None)) or count != config.get("num_classes"):
            return None
        if names := config.get("label_names"):
            by_index = {int(i): name for i, name in (names.items() if isinstance(names, dict) else enumerate(names))}
            return [str(by_index.get(index, index)) for index in range(count)]
        subset = None if retrained else timm.data.infer_imagenet_subset(model)
        return list(timm.data.ImageNetInfo(subset).label_descriptions()) if subset else None
    if source is not None and source.kind == "torchvision" and not retrained:
        categories = torchvision_models.weights_of(source.name).meta.get("categories", ())
        return list(categories) or None if source.arguments.get("num_classes") in (None, len(categories)) else None
    return None

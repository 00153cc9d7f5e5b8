"""Scaling and normalising inside the file, which then takes uint8 images as N x H x W x C."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from normopt import trees
from normopt.errors import InputError
from normopt.graph.calls import Inputs, invoke
from normopt.models.images import Preprocessing


@dataclass(frozen=True)
class Pixels:
    mean: tuple[float, ...]  # in the order of the model's channels
    std: tuple[float, ...]
    bgr: bool = False  # whether the model takes that. The file takes RGB.
    images: tuple[int, ...] = (0,)  # their positions among the tensors of the model's inputs

    @classmethod
    def of(cls, preprocessing: Preprocessing | None, example: Inputs) -> "Pixels":
        if preprocessing is None:
            raise InputError(
                "--embed-preprocessing needs the mean and std of the model's config, and this model has none. "
                "Add --mean and --std, or leave the option out."
            )
        batches = {n: x for n, x in enumerate(trees.tensors(example)) if x.dim() == 4 and x.is_floating_point()}
        images = [n for n, x in batches.items() if x.shape[1] == preprocessing.input_size[0]]
        if not images:
            raise InputError("--embed-preprocessing needs a model that takes a float batch of images, N x C x H x W.")
        record = preprocessing.at(tuple(batches[images[0]].shape[1:]))
        return cls(record.mean, record.std, record.channel_order == "BGR", tuple(images[: record.frames]))

    @classmethod
    def from_table(cls, table: dict[str, Any]) -> "Pixels":
        mean, std = (tuple(map(float, table[key])) for key in ("mean", "std"))
        return cls(mean, std, bool(table.get("bgr")), tuple(map(int, table.get("images", [0]))))

    def _statistics(self, like: Tensor) -> Tensor:
        return torch.tensor([self.mean, self.std], dtype=torch.float64, device=like.device)[..., None, None]

    def _levels(self, x: Tensor) -> Tensor:
        mean, std = self._statistics(x)
        return ((x.double() * std + mean) * 255).round().clamp(0, 255)

    def _with_images(self, inputs: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs:
        positions = itertools.count()
        return trees.map_tensors(lambda x: change(x) if next(positions) in self.images else x, inputs)

    def snapped(self, inputs: Inputs) -> Inputs:
        """The nearest inputs of the model that a uint8 image gives, on which the file can be compared with it."""

        def snap(x: Tensor) -> Tensor:
            mean, std = self._statistics(x)
            return ((self._levels(x) / 255 - mean) / std).to(x.dtype)

        return self._with_images(inputs, snap)

    def as_arguments(self, inputs: Inputs) -> tuple[Tensor, ...]:
        """What the file takes in place of these inputs of the model."""

        def as_pixels(x: Tensor) -> Tensor:
            pixels = self._levels(x).to(torch.uint8).permute(0, 2, 3, 1)
            return (pixels.flip(3) if self.bgr else pixels).contiguous()

        return tuple(trees.tensors(self._with_images(inputs, as_pixels)))


class OnPixels(nn.Module):
    """Takes the tensors of `example` in order, the images as pixels."""

    mean: Tensor
    scale: Tensor

    def __init__(self, model: nn.Module, pixels: Pixels, example: Inputs) -> None:
        super().__init__()
        image = trees.tensors(example)[pixels.images[0]]
        self.model, self.bgr, self.images, self.training = model, pixels.bgr, pixels.images, False
        self.template = trees.map_tensors(lambda _: ..., example)
        wide = torch.promote_types(image.dtype, torch.float32)
        self.narrow = None if image.dtype == wide else image.dtype
        mean, std = pixels._statistics(image) * 255
        self.register_buffer("mean", mean.to(wide))
        self.register_buffer("scale", (1 / std).to(wide))

    def _normalized(self, pixels: Tensor) -> Tensor:
        x = pixels.to(self.mean.dtype).permute(0, 3, 1, 2)  # TensorRT takes uint8 only if it is cast at once
        x = ((x.flip(1) if self.bgr else x).contiguous() - self.mean) * self.scale
        return x.to(self.narrow) if self.narrow and x.dtype == torch.float32 else x

    def forward(self, *tensors: Tensor) -> Any:
        supply = iter([self._normalized(x) if n in self.images else x for n, x in enumerate(tensors)])
        return invoke(self.model, *trees.map_leaves(lambda x: next(supply) if x is ... else x, self.template))

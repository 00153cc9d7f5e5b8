"""Scaling and normalising inside the file, which then takes uint8 images as N x H x W x C."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from normopt import trees
from normopt.errors import InputError
from normopt.graph.calls import Inputs, invoke
from normopt.models.images import Preprocessing


def _with_image(inputs: Inputs, change: Callable[[Tensor], Tensor]) -> Inputs:
    """The image is the first tensor."""
    changes = iter([change])
    return trees.map_tensors(lambda x: next(changes, lambda same: same)(x), inputs)


@dataclass(frozen=True)
class Pixels:
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @classmethod
    def of(cls, preprocessing: Preprocessing | None, example: Inputs) -> "Pixels":
        image = trees.tensors(example)[0]
        if preprocessing is None:
            raise InputError(
                "--embed-preprocessing needs the mean and std of the model's config, and this model has none. Give it "
                "`pretrained_cfg = {'input_size': (3, H, W), 'mean': (...), 'std': (...)}`, or leave the option out."
            )
        if image.dim() != 4 or not image.is_floating_point():
            raise InputError("--embed-preprocessing needs a model whose first input is a float batch, N x C x H x W.")
        channels = image.shape[1]
        mean, std = (
            tuple(values) if len(values) == channels else (statistics.fmean(values),) * channels
            for values in (preprocessing.mean, preprocessing.std)
        )
        return cls(mean, std)

    def _statistics(self, like: Tensor) -> Tensor:
        return torch.tensor([self.mean, self.std], dtype=torch.float64, device=like.device)[..., None, None]

    def _levels(self, x: Tensor) -> Tensor:
        mean, std = self._statistics(x)
        return ((x.double() * std + mean) * 255).round().clamp(0, 255)

    def snapped(self, inputs: Inputs) -> Inputs:
        """The nearest inputs of the model that a uint8 image gives, on which the file can be compared with it."""

        def snap(x: Tensor) -> Tensor:
            mean, std = self._statistics(x)
            return ((self._levels(x) / 255 - mean) / std).to(x.dtype)

        return _with_image(inputs, snap)

    def as_arguments(self, inputs: Inputs) -> tuple[Tensor, ...]:
        """What the file takes in place of these inputs of the model."""
        image, *others = trees.tensors(inputs)
        return self._levels(image).to(torch.uint8).permute(0, 2, 3, 1).contiguous(), *others


class OnPixels(nn.Module):
    """Takes the tensors of `example` in order, the first as pixels."""

    mean: Tensor
    scale: Tensor

    def __init__(self, model: nn.Module, pixels: Pixels, example: Inputs) -> None:
        super().__init__()
        image = trees.tensors(example)[0]
        self.model, self.dtype, self.training = model, image.dtype, False
        self.template = trees.map_tensors(lambda _: ..., example)
        wide = torch.promote_types(image.dtype, torch.float32)
        mean, std = pixels._statistics(image) * 255
        self.register_buffer("mean", mean.to(wide))
        self.register_buffer("scale", (1 / std).to(wide))

    def forward(self, image: Tensor, *others: Tensor) -> Any:
        image = (image.permute(0, 3, 1, 2).contiguous().to(self.mean.dtype) - self.mean) * self.scale
        supply = iter((image.to(self.dtype), *others))
        return invoke(self.model, *trees.map_leaves(lambda x: next(supply) if x is ... else x, self.template))

"""The ways into and out of channels_last. They are hooks, which leave a module's class and checkpoint keys alone."""

from typing import Any

import torch
from torch import Tensor, nn

from normopt import trees


def enter_layout(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """A forward pre-hook for a convolution whose computed weight cannot carry the layout."""
    return trees.map_tensors(lambda x: x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x, inputs)


def restore_layout(module: nn.Module, inputs: Any, output: Any) -> Any:
    """A forward hook that returns ordinary contiguous tensors."""
    return trees.map_tensors(lambda x: x.contiguous(), output)


def leave_layout(module: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
    """A forward pre-hook for torch's GroupNorm and BatchNorm2d, whose CPU statistics lose digits in channels_last.

    There GroupNorm takes E[x^2] - E[x]^2, and both add up all the pixels one after another in float32.
    """
    if not torch.jit.is_scripting():  # noqa: SIM102 - TorchScript skips the block only if this is its whole test
        if module.training or getattr(module, "running_mean", None) is None:
            return trees.map_tensors(_ordinary_on_cpu, inputs)
    return inputs


def _ordinary_on_cpu(x: Tensor) -> Tensor:
    return x.contiguous() if x.is_cpu else x


LAYOUT_HOOKS = (enter_layout, restore_layout, leave_layout)


def has_channels_last_strides(weight: Tensor) -> bool:
    """Unlike `is_contiguous`, this tells the two layouts apart for a 1x1 kernel, as a convolution does."""
    if weight.dim() != 4:
        return False
    _, channels, height, width = weight.shape
    return weight.stride() == (channels * height * width, 1, channels * width, channels)

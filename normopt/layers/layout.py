"""The ways into and out of channels_last. They are hooks, which leave a module's class and checkpoint keys alone.

Their annotations are for TorchScript, which thus takes them on a layer from one tensor to one. Python takes any.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normopt import trees


def enter_layout(module: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
    """A forward pre-hook for a convolution whose computed weight cannot carry the layout."""
    if not torch.jit.is_scripting():
        return trees.map_tensors(_channels_last, inputs)
    return inputs


def _channels_last(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x


def restore_layout(module: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    """A forward hook that returns ordinary contiguous tensors."""
    if not torch.jit.is_scripting():
        return trees.map_tensors(_ordinary, output)
    return output.contiguous()


def _ordinary(x: Tensor) -> Tensor:
    return x.contiguous()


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


def _with_ordinary_gradient(name: str, *args: Any, **kwargs: Any) -> Tensor:
    """At a batch of one, torch misreads a channels_last gradient that reaches its batch norm through a view.

    An instance norm is such a view. The way back through a flat one puts the gradient in the ordinary layout.
    """
    y = getattr(torch if len(args) + len(kwargs) == 9 else F, name)(*args, **kwargs)  # torch's has one argument more
    return y.view(-1).view_as(y) if y.requires_grad and y.is_cpu and y.is_contiguous() else y


ORDINARY_GRADIENTS = {
    name: functools.partial(_with_ordinary_gradient, name) for name in ("batch_norm", "instance_norm")
}


def has_channels_last_strides(weight: Tensor) -> bool:
    """Unlike `is_contiguous`, this tells the two layouts apart for a 1x1 kernel, as a convolution does."""
    if weight.dim() != 4:
        return False
    _, channels, height, width = weight.shape
    return weight.stride() == (channels * height * width, 1, channels * width, channels)

"""Each operation in standard torch calls: what the kernels must match, and what tracing and export record.

Nothing here branches on a proxy, so torch.fx can trace it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normopt.ops.activations import ACTIVATIONS, finish
from normopt.ops.observers import is_transforming, observer

Dims = int | Sequence[int] | None
OutputSize = int | Sequence[int | None]


def _activation(act: str | None) -> Callable[[Tensor], Tensor]:
    if act is None:
        return lambda x: x
    if not isinstance(act, str) or act not in ACTIVATIONS:
        raise ValueError(f"unknown activation {act!r}; choose from {', '.join(ACTIVATIONS)}, or None")
    return ACTIVATIONS[act]


def activation(x: Tensor, act: str, inplace: bool) -> Tensor:
    function: Any = _activation(act)
    return function(x, inplace=True) if inplace else function(x)


def multiply(a: Tensor, b: Tensor | float, inplace: bool) -> Tensor:
    return a.mul_(b) if inplace else torch.mul(a, b)


def image_mean(x: Tensor, keepdim: bool) -> Tensor:
    return x.mean((2, 3), keepdim)


def _in_ordinary_layout(norm: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """In channels_last, torch's norms on the CPU take their statistics with errors of up to 1e-4."""
    transforms = is_transforming()
    if not isinstance(x, Tensor) or (not transforms and observer()):
        return norm(x)
    if not (x.is_cpu and x.dtype != torch.float64 and x.dim() in (4, 5)):
        return norm(x)
    if transforms or x.is_contiguous():  # a transform cannot ask for the layout, or would keep the answer for good
        return norm(x.contiguous())
    layout = torch.channels_last if x.dim() == 4 else torch.channels_last_3d
    return norm(x.contiguous()).contiguous(memory_format=layout) if x.is_contiguous(memory_format=layout) else norm(x)


def variance(x: Tensor, dim: Dims, correction: float | None, keepdim: bool, root: bool, with_mean: bool) -> Any:
    function: Any = (torch.std_mean if root else torch.var_mean) if with_mean else (torch.std if root else torch.var)
    return function(x, dim, correction=1 if correction is None else correction, keepdim=keepdim)


def standardize_weight(weight: Tensor, gain: Tensor | float | None, eps: float) -> Tensor:
    # At least float32: the variance of small half-precision weights underflows.
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
    var, mean = torch.var_mean(wide.flatten(1), 1, correction=0)
    scale = torch.rsqrt(var + eps)
    if gain is not None:
        scale = scale * (gain if isinstance(gain, (int, float)) else gain.reshape(-1).expand_as(scale))
    per_channel = (-1,) + (1,) * (weight.dim() - 1)
    return ((wide - mean.reshape(per_channel)) * scale.reshape(per_channel)).to(weight.dtype)


def batch_norm_act(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    residual: Tensor | None,
    act: str | None,
) -> Tensor:
    activate = _activation(act)  # first, so that a bad name leaves the running statistics alone

    def norm(x: Tensor) -> Tensor:
        return F.batch_norm(x, running_mean, running_var, weight, bias, training, momentum, eps)

    y = _in_ordinary_layout(norm, x) if training is True else norm(x)
    return activate(y if residual is None else y + residual)


def concat_batch_norm_act(
    pieces: Sequence[Tensor],
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    act: str | None,
) -> Tensor:
    return batch_norm_act(
        torch.cat(list(pieces), 1), running_mean, running_var, weight, bias, False, 0.1, eps, None, act
    )


def group_norm_act(
    x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, act: str | None
) -> Tensor:
    return _activation(act)(_in_ordinary_layout(lambda x: F.group_norm(x, num_groups, weight, bias, eps), x))


def adaptive_avg_pool2d(x: Tensor, output_size: Any) -> Tensor:
    return F.adaptive_avg_pool2d(x, output_size)


def renorm(x: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    return torch.renorm(x, p, dim, maxnorm)


def conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int
) -> Tensor:
    return F.conv2d(x, weight, bias, stride, padding, dilation, groups)


def conv_act(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    residual: Tensor | None,
    act: str | None,
) -> Tensor:
    return finish(F.conv2d(x, weight, bias, stride, padding, dilation, groups), residual, act)


def is_round(weight: Tensor) -> bool:
    """Whether it is a filter such as a box or Sobel's, with which torch convolves whole numbers exactly."""
    return not any((part.detach().double() * 256).frac().any() for part in (weight[:1], weight)) and bool(weight.any())

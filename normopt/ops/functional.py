"""The public operations. Each names its kernel and its reference, and leaves the choice to `backend.run`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normopt.ops import native, reference
from normopt.ops.backend import refuse, run
from normopt.ops.reference import Dims, OutputSize


def _variance(
    x: Tensor,
    dim: Dims,
    unbiased: bool | None,
    keepdim: bool,
    correction: float | None,
    out: Tensor | None = None,
    *,
    root: bool,
    with_mean: bool,
) -> Any:
    if isinstance(dim, bool) and unbiased is None:  # torch.var(x, False)
        dim, unbiased = None, dim
    if unbiased is not None:
        if correction is not None or not isinstance(unbiased, bool):
            raise TypeError("give either `unbiased`, as a bool, or `correction`")
        correction = int(unbiased)
    if out is not None:
        refuse("std" if root else "var", "`out` was given")
        function: Any = torch.std if root else torch.var
        return function(x, dim, correction=correction, keepdim=keepdim, out=out)
    return run(native.variance, reference.variance, x, dim, correction, keepdim, root, with_mean)


def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.var`, in one pass over memory."""
    return _variance(input, dim, unbiased, keepdim, correction, out, root=False, with_mean=False)


def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`torch.std`, in one pass over memory."""
    return _variance(input, dim, unbiased, keepdim, correction, out, root=True, with_mean=False)


def var_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`torch.var_mean`, in one pass over memory."""
    return _variance(input, dim, unbiased, keepdim, correction, root=False, with_mean=True)


def std_mean(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`torch.std_mean`, in one pass over memory."""
    return _variance(input, dim, unbiased, keepdim, correction, root=True, with_mean=True)


def standardize_weight(weight: Tensor, gain: Tensor | float | None = None, eps: float = 1e-6) -> Tensor:
    """Per output channel, `gain * (weight - mean) / sqrt(biased variance + eps)`.

    `gain` is one number, or one per output channel in any shape. The result has the weight's dtype and layout.
    """
    return run(native.standardize_weight, reference.standardize_weight, weight, gain, eps)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Tensor:
    """`F.conv2d`. The kernel takes float32, where the input or the weight is channels_last."""
    return run(native.conv2d, reference.conv2d, input, weight, bias, stride, padding, dilation, groups)


def batch_norm_act(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
    *,
    residual: Tensor | None = None,
    act: str | None = None,
) -> Tensor:
    """`act(F.batch_norm(x, ...) + residual)`, with `act` a key of `ACTIVATIONS`. The result has x's layout."""
    arguments = x, running_mean, running_var, weight, bias, training, momentum, eps, residual, act
    return run(native.batch_norm_act, reference.batch_norm_act, *arguments)


def concat_batch_norm_act(
    pieces: Sequence[Tensor],
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    act: str | None = None,
) -> Tensor:
    """`batch_norm_act` in inference form on `torch.cat(pieces, 1)`, without writing the concatenation first."""
    arguments = pieces, running_mean, running_var, weight, bias, eps, act
    return run(native.concat_batch_norm_act, reference.concat_batch_norm_act, *arguments)


def group_norm_act(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    act: str | None = None,
) -> Tensor:
    """`act(F.group_norm(x, ...))`, with `act` a key of `ACTIVATIONS`. The result has x's layout."""
    return run(native.group_norm_act, reference.group_norm_act, x, num_groups, weight, bias, eps, act)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """`F.adaptive_avg_pool2d`. The result has the input's layout."""
    return run(native.adaptive_avg_pool2d, reference.adaptive_avg_pool2d, input, output_size)


def renorm(input: Tensor, p: float, dim: int, maxnorm: float, *, out: Tensor | None = None) -> Tensor:
    """`torch.renorm`: scales each slice along `dim` whose p-norm exceeds `maxnorm` down to it."""
    if out is not None:
        refuse("renorm", "`out` was given")
        return torch.renorm(input, p, dim, maxnorm, out=out)
    return run(native.renorm, reference.renorm, input, p, dim, maxnorm)

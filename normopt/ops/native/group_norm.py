"""Group norm with an activation, and weight standardisation, which the same kernels compute."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, empty_like, get_num_threads, is_grad_enabled

from normopt.ops import reference
from normopt.ops.native import gradients
from normopt.ops.native.gradients import Gradients, any_requires_grad, buffer_for, conform, pointer
from normopt.ops.native.guards import (
    Unsupported,
    activation_code,
    address,
    channel_geometry,
    check_eps,
    dtype_code,
    is_number,
    memory_format,
    per_channel,
)

Geometry = tuple[int, int, int, bool, int]  # batch, channels, pixels, whether channels are innermost, groups


class _Settings(NamedTuple):
    kernels: ModuleType
    geometry: Geometry
    eps: float
    act: str | None
    reference: Callable[..., Tensor]  # of x, weight and bias


def group_norm_act(
    kernels: ModuleType,
    x: Tensor,
    num_groups: int,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    act: str | None,
) -> Tensor:
    address(x)
    batch, channels, pixels, channels_last = channel_geometry(x, memory_format(x))
    if type(num_groups) is not int or num_groups < 1 or channels % num_groups:
        raise Unsupported("`num_groups` does not divide the channels")
    if batch * channels * pixels == num_groups:
        raise Unsupported("there is only one value per group")
    geometry = batch, channels, pixels, channels_last, num_groups
    if is_grad_enabled() and any_requires_grad(x, weight, bias):

        def plain(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return reference.group_norm_act(x, num_groups, weight, bias, eps, act)

        return _GroupNormAct.apply(x, weight, bias, _Settings(kernels, geometry, eps, act, plain))
    return _forward(kernels, x, weight, bias, geometry, eps, act)


def standardize_weight(kernels: ModuleType, weight: Tensor, gain: Any, eps: float) -> Tensor:
    address(weight)
    memory_format(weight)  # in either layout, each output channel is one run of memory
    if weight.dim() < 2:
        raise Unsupported("the weight has fewer than two dimensions")
    channels = weight.shape[0]
    if is_number(gain):
        gain = weight.new_full((channels,), gain, dtype=torch.float32)
    elif gain is not None:
        address(gain)
        gain = gain.expand(channels, *gain.shape).flatten() if gain.numel() == 1 else gain.reshape(-1)
        gain = gain.contiguous()
    geometry = 1, channels, weight.numel() // channels, False, channels
    if is_grad_enabled() and any_requires_grad(weight, gain):

        def plain(weight: Tensor, gain: Tensor | None, _: None) -> Tensor:
            return reference.standardize_weight(weight, gain, eps)

        return _GroupNormAct.apply(weight, gain, None, _Settings(kernels, geometry, eps, None, plain))
    return _forward(kernels, weight, gain, None, geometry, eps, None)


def _forward(
    kernels: ModuleType,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    geometry: Geometry,
    eps: float,
    act: str | None,
    statistics: int = 0,
) -> Tensor:
    code = dtype_code(x.dtype)
    parameters = per_channel(x.dtype, geometry[1], weight, bias)
    activation = activation_code(act)
    check_eps(eps)
    y = empty_like(x)
    kernels.group_norm(
        code, x.data_ptr(), y.data_ptr(), *geometry, *parameters, eps, activation, statistics, get_num_threads()
    )
    return y


class _GroupNormAct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: _Settings) -> Tensor:
        kernels, geometry, eps, act, _ = ctx.settings = settings
        ctx.statistics = x.new_empty(2, geometry[0], geometry[4], dtype=torch.float64)
        ctx.form = x.shape, x.dtype, memory_format(x)
        y = _forward(kernels, x, weight, bias, geometry, eps, act, ctx.statistics.data_ptr())
        ctx.save_for_backward(x, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        inputs = ctx.saved_tensors
        try:
            return *_backward(ctx, grad, *inputs), None
        except Unsupported:
            return *gradients.through_reference(ctx.settings.reference, inputs, ctx.needs_input_grad, grad), None


def _backward(ctx: Any, grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Gradients:
    kernels, geometry, _, act, _ = ctx.settings
    gradients.check_backward()
    grad, x = conform(grad, *ctx.form), conform(x, *ctx.form)
    found = tuple(map(buffer_for, (x, weight, bias), ctx.needs_input_grad))
    x_out, weight_out, bias_out = map(pointer, found)
    kernels.group_norm_backward(
        dtype_code(x.dtype), grad.data_ptr(), x.data_ptr(), x_out, *geometry,
        *per_channel(x.dtype, geometry[1], weight, bias), weight_out, bias_out,
        activation_code(act), ctx.statistics.data_ptr(), get_num_threads(),
    )  # fmt: skip
    return found

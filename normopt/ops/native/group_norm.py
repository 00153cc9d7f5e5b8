"""Group norm with an activation, and weight standardisation, which the same kernels compute."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads, is_grad_enabled

from normopt.kernels import Unsupported
from normopt.ops import reference
from normopt.ops.native import gradients, memory
from normopt.ops.native.gradients import Gradients, any_requires_grad, buffers_for, conform, pointer
from normopt.ops.native.guards import activation_code, channel_geometry, check_eps, is_number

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
    _, dtype, shape, elements, layout = kernels.dense(x)
    batch, channels, pixels, channels_last = channel_geometry(shape, elements, layout)
    if type(num_groups) is not int or num_groups < 1 or channels % num_groups:
        raise Unsupported("`num_groups` does not divide the channels")
    if elements == num_groups:
        raise Unsupported("there is only one value per group")
    geometry = batch, channels, pixels, channels_last, num_groups
    if is_grad_enabled() and any_requires_grad(x, weight, bias):

        def plain(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
            return reference.group_norm_act(x, num_groups, weight, bias, eps, act)

        return _GroupNormAct.apply(x, weight, bias, _Settings(kernels, geometry, eps, act, plain))
    return _forward(kernels, dtype, x, weight, bias, geometry, eps, act)


def standardize_weight(kernels: ModuleType, weight: Tensor, gain: Any, eps: float) -> Tensor:
    _, dtype, shape, elements, _ = kernels.dense(weight)  # in either layout, an output channel is one run of memory
    if len(shape) < 2:
        raise Unsupported("the weight has fewer than two dimensions")
    channels = shape[0]
    if is_number(gain):
        gain = weight.new_full((channels,), gain, dtype=torch.float32)
    elif gain is not None:
        kernels.plain(gain)
        gain = gain.reshape(1).repeat(channels) if gain.numel() == 1 else gain.reshape(-1)
    geometry = 1, channels, elements // channels, False, channels
    if is_grad_enabled() and any_requires_grad(weight, gain):

        def plain(weight: Tensor, gain: Tensor | None, _: None) -> Tensor:
            return reference.standardize_weight(weight, gain, eps)

        return _GroupNormAct.apply(weight, gain, None, _Settings(kernels, geometry, eps, None, plain))
    return _forward(kernels, dtype, weight, gain, None, geometry, eps, None)


def _forward(
    kernels: ModuleType,
    dtype: int,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    geometry: Geometry,
    eps: float,
    act: str | None,
    statistics: int = 0,
) -> Tensor:
    parameters = kernels.per_channel(dtype, geometry[1], weight, bias)
    activation = activation_code(act)
    check_eps(eps)
    y = memory.like(kernels, x)
    kernels.group_norm(
        dtype, x.data_ptr(), y.data_ptr(), *geometry, *parameters, eps, activation, statistics, get_num_threads()
    )
    return y


class _GroupNormAct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, settings: _Settings) -> Tensor:
        kernels, geometry, eps, act, _ = ctx.settings = settings
        ctx.statistics = x.new_empty(2, geometry[0], geometry[4], dtype=torch.float64)
        ctx.form = kernels.dense(x)[1:]
        y = _forward(kernels, ctx.form[0], x, weight, bias, geometry, eps, act, ctx.statistics.data_ptr())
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
    grad, x = conform(kernels, grad, ctx.form), conform(kernels, x, ctx.form)
    dtype = ctx.form[0]
    found = buffers_for(kernels, (x, weight, bias), ctx.needs_input_grad)
    x_out, weight_out, bias_out = map(pointer, found)
    kernels.group_norm_backward(
        dtype, grad.data_ptr(), x.data_ptr(), x_out, *geometry,
        *kernels.per_channel(dtype, geometry[1], weight, bias), weight_out, bias_out,
        activation_code(act), ctx.statistics.data_ptr(), get_num_threads(),
    )  # fmt: skip
    return found

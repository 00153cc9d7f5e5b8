"""Batch norm with a residual and an activation."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled

from normopt.kernels import Unsupported
from normopt.ops import reference
from normopt.ops.native import gradients, memory
from normopt.ops.native.gradients import Gradients, any_requires_grad, buffers_for, conform, pointer
from normopt.ops.native.guards import FLOAT32, activation_code, channel_geometry, check_eps, is_number


def batch_norm_act(
    kernels: ModuleType,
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
    statistics: int = 0,
) -> Tensor:
    """`statistics` is for the autograd function, which calls back here with grad mode off."""
    x_at, dtype, shape, elements, layout = kernels.dense(x)
    batch, channels, pixels, channels_last = channel_geometry(shape, elements, layout)
    parameters = kernels.per_channel(dtype, channels, weight, bias, running_mean, running_var)
    activation = activation_code(act)
    check_eps(eps)
    if type(training) is not bool or not is_number(momentum):
        raise Unsupported("`training` is not a bool, or `momentum` is not a number")
    if training and batch * pixels == 1:
        raise Unsupported("training needs more than one value per channel")
    if (running_mean is None or running_var is None) and not (training and running_mean is running_var):
        raise Unsupported("a running statistic is missing")
    residual_at = 0
    if residual is not None:
        residual_at, *form = kernels.dense(residual)
        if form != [dtype, shape, elements, layout]:
            raise Unsupported("the residual differs from the input in shape, dtype or layout")

    if is_grad_enabled():
        if any_requires_grad(running_mean, running_var):
            raise Unsupported("a running statistic requires a gradient")
        if any_requires_grad(x, weight, bias, residual):
            settings = kernels, running_mean, running_var, training, momentum, eps, act
            return _BatchNormAct.apply(x, weight, bias, residual, settings)

    y = memory.like(kernels, x)
    kernels.batch_norm(
        dtype, x_at, residual_at, y.data_ptr(), batch, channels, pixels, channels_last, *parameters,
        training, momentum, eps, activation, statistics, get_num_threads(),
    )  # fmt: skip
    return y


def concat_batch_norm_act(
    kernels: ModuleType,
    pieces: Sequence[Tensor],
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    act: str | None,
) -> Tensor:
    if not pieces or running_mean is None or running_var is None:
        raise Unsupported("there is nothing to concatenate, or a running statistic is missing")
    addresses, dtypes, shapes, _, layouts = zip(*map(kernels.dense, pieces), strict=True)
    if len(shapes[0]) != 4 or not all(layouts) or len({(s[0], *s[2:]) for s in shapes}) > 1 or len(set(dtypes)) > 1:
        raise Unsupported("the pieces are not channels_last images of one size and dtype")
    widths = tuple(shape[1] for shape in shapes)
    (batch, _, height, width), channels = shapes[0], sum(widths)
    parameters = kernels.per_channel(dtypes[0], channels, weight, bias, running_mean, running_var)
    activation = activation_code(act)
    check_eps(eps)
    if is_grad_enabled() and any_requires_grad(*pieces, running_mean, running_var, weight, bias):
        raise Unsupported("the kernel has no backward pass")
    layout = memory.channels_last(batch, channels, height, width)
    y = (
        memory.allocate(kernels, layout)
        if dtypes[0] == FLOAT32
        else pieces[0].new_empty_strided(layout[:4], layout[4:])
    )
    kernels.concat_batch_norm(
        dtypes[0], addresses, widths, y.data_ptr(), batch * height * width, channels, *parameters,
        eps, activation, get_num_threads(),
    )  # fmt: skip
    return y


class _BatchNormAct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, settings: Any
    ) -> Tensor:
        kernels, running_mean, running_var, training, momentum, eps, act = settings
        statistics = x.new_empty(2, x.shape[1], dtype=torch.float64)
        arguments = x, running_mean, running_var, weight, bias, training, momentum, eps, residual, act
        y = batch_norm_act(kernels, *arguments, statistics.data_ptr())
        running = (None, None) if training else (running_mean, running_var)
        ctx.save_for_backward(x, weight, bias, None if act is None else residual, *running)
        ctx.settings = kernels, training, eps, act, statistics, kernels.dense(x)[1:]
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        *inputs, running_mean, running_var = ctx.saved_tensors
        _, training, eps, act, _, _ = ctx.settings

        def plain(x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None) -> Tensor:
            return reference.batch_norm_act(x, running_mean, running_var, weight, bias, training, 0, eps, residual, act)

        if act is None and not any(ctx.needs_input_grad[:3]):
            return None, None, None, grad, None
        try:
            *found, grad_residual = _backward(ctx, grad, *inputs)
        except Unsupported:
            *found, grad_residual = gradients.through_reference(plain, inputs, ctx.needs_input_grad, grad)
        if act is None and ctx.needs_input_grad[3]:
            grad_residual = grad
        return *found, grad_residual, None


def _backward(
    ctx: Any, grad: Tensor, x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
) -> Gradients:
    kernels, training, _, act, statistics, form = ctx.settings
    gradients.check_backward()
    grad, x = conform(kernels, grad, form), conform(kernels, x, form)
    residual = None if residual is None else conform(kernels, residual, form)
    dtype, geometry = form[0], channel_geometry(*form[1:])
    found = buffers_for(kernels, (x, weight, bias, residual), ctx.needs_input_grad)
    x_out, weight_out, bias_out, residual_out = map(pointer, found)
    kernels.batch_norm_backward(
        dtype, grad.data_ptr(), x.data_ptr(), pointer(residual), x_out, residual_out,
        *geometry, *kernels.per_channel(dtype, geometry[1], weight, bias), weight_out, bias_out,
        training, activation_code(act), statistics.data_ptr(), get_num_threads(),
    )  # fmt: skip
    return found

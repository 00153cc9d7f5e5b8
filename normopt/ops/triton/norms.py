"""Batch norm, group norm and weight standardisation, which are one kernel on different views."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, empty_like, is_grad_enabled

from normopt.kernels import Unsupported, cuda
from normopt.kernels.cuda import View
from normopt.ops import reference
from normopt.ops.native import gradients
from normopt.ops.native.gradients import Gradients, any_requires_grad, buffer_for
from normopt.ops.native.guards import activation_code, check_eps, is_number
from normopt.ops.trials import NOTHING_TO_FUSE
from normopt.ops.triton.guards import autocast_widens, check_per_channel, check_plain, conform, dense


class _Norm(NamedTuple):
    view: View
    layout: torch.memory_format
    eps: float
    act: str | None
    reference: Callable[..., Tensor]  # of x, weight, bias, residual, and the running mean and variance
    group: int = 1  # channels that share statistics
    measured: bool = True  # whether the statistics are the input's, and not the running ones
    momentum: float = 0.0


def _channel_view(x: Tensor, layout: torch.memory_format, per_item: bool) -> View:
    if x.dim() < 2:
        raise Unsupported("the input has no channel dimension")
    batch, channels = x.shape[:2]
    pixels = x.numel() // (batch * channels)
    outer, inner = (1, pixels) if layout is torch.contiguous_format else (pixels, 1)
    return View(batch, outer, channels, inner) if per_item else View(1, batch * outer, channels, inner)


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
    check_plain(x)
    x, layout = dense(x)
    view = _channel_view(x, layout, per_item=False)
    check_per_channel(x, view.channels, weight, bias, running_mean, running_var)
    if type(training) is not bool or not is_number(momentum):
        raise Unsupported("`training` is not a bool, or `momentum` is not a number")
    if training and view.outer * view.inner == 1:
        raise Unsupported("training needs more than one value per channel")
    if (running_mean is None or running_var is None) and not (training and running_mean is running_var):
        raise Unsupported("a running statistic is missing")
    if is_grad_enabled() and any_requires_grad(running_mean, running_var):
        raise Unsupported("a running statistic requires a gradient")
    residual = None if residual is None else conform(residual, x, layout)

    def plain(x: Tensor, weight: Any, bias: Any, residual: Any, mean: Any, var: Any) -> Tensor:
        return reference.batch_norm_act(x, mean, var, weight, bias, training, 0, eps, residual, act)

    norm = _Norm(view, layout, eps, act, plain, 1, training, momentum)
    return _apply(x, weight, bias, residual, running_mean, running_var, norm)


def group_norm_act(
    x: Tensor, num_groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, act: str | None
) -> Tensor:
    check_plain(x)
    if autocast_widens(x):
        x, weight, bias = x.float(), _widened(weight), _widened(bias)
    x, layout = dense(x)
    view = _channel_view(x, layout, per_item=True)
    check_per_channel(x, view.channels, weight, bias)
    if type(num_groups) is not int or num_groups < 1 or view.channels % num_groups:
        raise Unsupported("`num_groups` does not divide the channels")
    if x.numel() == num_groups:
        raise Unsupported("there is only one value per group")
    norm = _Norm(view, layout, eps, act, partial(_plain_group_norm, num_groups, eps, act), view.channels // num_groups)
    return _apply(x, weight, bias, None, None, None, norm)


def _widened(vector: Any) -> Any:
    return vector.float() if getattr(vector, "dtype", None) in (torch.float16, torch.bfloat16) else vector


def _plain_group_norm(groups: int, eps: float, act: str | None, x: Tensor, weight: Any, bias: Any, *_: None) -> Tensor:
    # On a GPU, torch's group norm does not take float32 parameters with a 16-bit input.
    return reference.group_norm_act(x.float(), groups, _widened(weight), _widened(bias), eps, act).to(x.dtype)


def standardize_weight(weight: Tensor, gain: Any, eps: float) -> Tensor:
    check_plain(weight)
    if weight.dim() < 2:
        raise Unsupported("the weight has fewer than two dimensions")
    weight, layout = dense(weight)  # in either layout, an output channel is one run of memory
    channels = weight.shape[0]
    if is_number(gain):
        gain = weight.new_full((channels,), gain, dtype=torch.float32)
    elif gain is not None:
        check_plain(gain, weight.device)
        gain = gain.reshape(1).repeat(channels) if gain.numel() == 1 else gain.reshape(-1).contiguous()
        check_per_channel(weight, channels, gain)

    def plain(weight: Tensor, gain: Tensor | None, *_: None) -> Tensor:
        return reference.standardize_weight(weight, gain, eps)

    norm = _Norm(View(1, 1, channels, weight.numel() // channels), layout, eps, None, plain)
    return _apply(weight, gain, None, None, None, None, norm)


def bias_act_(x: Tensor, bias: Tensor | None, residual: Tensor | None, act: str | None) -> Tensor:
    """`act(x + bias + residual)`, with a bias for each channel. It may overwrite `x`, which autograd would not see."""
    check_plain(x)
    x, layout = dense(x)
    view = _channel_view(x, layout, per_item=False)
    check_per_channel(x, view.channels, bias)
    activation_code(act)
    residual = None if residual is None else conform(residual, x, layout)
    if is_grad_enabled() and any_requires_grad(x, bias, residual):
        raise Unsupported("the kernel has no backward pass")
    cuda.normalize(x, residual, x, view, None, bias, act)
    return x


def conv_act(x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
    """torch's convolution, and one launch for all that follows it."""
    *geometry, residual, act = rest
    if bias is None and residual is None and act is None:
        raise Unsupported(NOTHING_TO_FUSE)
    return bias_act_(torch.conv2d(x, weight, None, *geometry), bias, residual, act)


def _apply(x: Tensor, weight: Any, bias: Any, residual: Any, mean: Any, var: Any, norm: _Norm) -> Tensor:
    activation_code(norm.act)
    check_eps(norm.eps)
    if is_grad_enabled() and any_requires_grad(x, weight, bias, residual):
        return _TritonNorm.apply(x, weight, bias, residual, (mean, var), norm)
    return _forward(x, weight, bias, residual, mean, var, norm, keep=False)[0]


def _forward(
    x: Tensor, weight: Any, bias: Any, residual: Any, mean: Any, var: Any, norm: _Norm, keep: bool
) -> tuple[Tensor, Tensor | None]:
    y = empty_like(x)
    arguments = x, residual, y, norm.view, weight, bias, norm.act, mean, var, float(norm.eps)
    if norm.measured:
        return y, cuda.standardize(*arguments, float(norm.momentum), norm.group, keep)
    cuda.normalize(*arguments)
    return y, None


class _TritonNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, residual: Any, running: Any, norm: _Norm) -> Tensor:
        mean, var = running
        y, ctx.statistics = _forward(x, weight, bias, residual, mean, var, norm, keep=True)
        ctx.norm = norm
        ctx.save_for_backward(
            x, weight, bias, residual if norm.act else None, *((None, None) if norm.measured else running)
        )
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        norm, needed, saved = ctx.norm, ctx.needs_input_grad[:4], ctx.saved_tensors
        if norm.act is None and not any(needed[:3]):
            return None, None, None, grad, None, None
        try:
            *found, grad_residual = _backward(norm, ctx.statistics, needed, grad, *saved)
        except Unsupported:
            *found, grad_residual = gradients.through_reference(
                lambda *inputs: norm.reference(*inputs, *saved[4:]), saved[:4], needed, grad
            )
        return *found, grad if norm.act is None and needed[3] else grad_residual, None, None


def _backward(norm: _Norm, statistics: Tensor | None, needed: tuple[bool, ...], grad: Tensor, *saved: Any) -> Gradients:
    gradients.check_backward()
    check_plain(grad)
    grad = grad.contiguous(memory_format=norm.layout)
    # Hooks can replace a saved tensor, so these are checked again.
    x, weight, bias, residual, mean, var = saved
    x, residual = conform(x, grad, norm.layout), None if residual is None else conform(residual, grad, norm.layout)
    check_per_channel(x, norm.view.channels, weight, bias, mean, var)
    grad_x, grad_residual = buffer_for(x, needed[0]), buffer_for(residual, needed[3])
    sums = cuda.normalize_backward(
        grad, x, residual, norm.view, weight, bias, norm.act, mean, var, float(norm.eps), norm.group, statistics,
        grad_x, grad_residual, needed[1] or needed[2],
    )  # fmt: skip
    if sums is None:
        return grad_x, None, None, grad_residual
    grad_bias, grad_weight = sums.to((bias if weight is None else weight).dtype)
    return grad_x, grad_weight if needed[1] else None, grad_bias if needed[2] else None, grad_residual

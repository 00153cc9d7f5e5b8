"""A 2-D convolution whose weights may change between calls, with its backward pass."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, channels_last, float32, get_num_threads, is_autocast_enabled, is_grad_enabled

from normopt.kernels import Unsupported
from normopt.ops import reference
from normopt.ops.native import gradients, memory
from normopt.ops.native.gradients import Gradients, any_requires_grad, pointer
from normopt.ops.native.guards import FLOAT32

_LONGEST = 1 << 16  # of a stride, a padding or a dilation
_NARROWEST = 16  # channels of a group, unless it is depthwise


def conv2d(
    kernels: ModuleType,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Tensor:
    if kernels.plain(x)[1] != FLOAT32 or kernels.plain(weight)[1] != FLOAT32 or is_autocast_enabled("cpu"):
        raise Unsupported("the convolution is not in float32")
    if x.dim() != 4 or weight.dim() != 4 or not (_asks_for_channels_last(x) or _asks_for_channels_last(weight)):
        raise Unsupported("neither the input nor the weight is channels_last")
    kernels.per_channel(FLOAT32, weight.shape[0], bias)
    shape = _conv_shape(x.shape, weight.shape, stride, padding, dilation, groups)
    if is_grad_enabled() and any_requires_grad(x, weight, bias):
        return _Conv2d.apply(x, weight, bias, (kernels, shape, (stride, padding, dilation, groups)))
    return _forward(kernels, shape, x, weight, bias)


def _asks_for_channels_last(x: Tensor) -> bool:
    """Whether torch's convolution would take these strides as a reason to give its result that layout."""
    (_, channels, height, width), (sample, channel, line, pixel) = x.shape, x.stride()
    return channel == 1 and pixel >= channels and line >= width * pixel and sample >= height * line > 1


def _pair(value: Any, least: int) -> Sequence[int]:
    pair = value if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2 or not all(type(n) is int and least <= n < _LONGEST for n in pair):
        raise Unsupported("the stride, the padding or the dilation is not one or two integers in range")
    return pair


def _conv_shape(
    x: Sequence[int], weight: Sequence[int], stride: Any, padding: Any, dilation: Any, groups: int
) -> tuple[int, ...]:
    """A ConvShape of kernels/cpu/shape.h."""
    (batch, channels, *size), (outputs, inputs, *kernel) = x, weight
    if type(groups) is not int or channels != inputs * groups or outputs % groups:
        raise Unsupported("the channels do not fit the weight")
    if groups > 1 and min(inputs, outputs // groups) < _NARROWEST and not channels == outputs == groups:
        raise Unsupported("torch is faster on groups of so few channels")
    stride, dilation = _pair(stride, 1), _pair(dilation, 1)
    reach = [(taps - 1) * gap for taps, gap in zip(kernel, dilation, strict=True)]
    if isinstance(padding, str) and padding == "same" and max(stride) == 1:
        padding, out_size = [extent // 2 for extent in reach], size
    else:
        padding = _pair(0 if isinstance(padding, str) and padding == "valid" else padding, 0)
        out_size = [(size[i] + 2 * padding[i] - reach[i] - 1) // stride[i] + 1 for i in (0, 1)]
    if min(out_size) < 1:
        raise Unsupported("the input is smaller than the kernel")
    return batch, *size, channels, *out_size, outputs, groups, *kernel, *stride, *dilation, *padding


def _images(kernels: ModuleType, *sizes: int) -> Tensor:
    return memory.empty(kernels, sizes, memory.channels_last(*sizes)[4:], float32)


def _forward(kernels: ModuleType, shape: tuple[int, ...], x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    x, weight = x.contiguous(memory_format=channels_last), weight.contiguous(memory_format=channels_last)
    y = _images(kernels, shape[0], shape[6], shape[4], shape[5])
    bias_at = kernels.per_channel(FLOAT32, shape[6], bias)[1]
    kernels.conv2d(shape, x.data_ptr(), weight.data_ptr(), bias_at, y.data_ptr(), get_num_threads())
    return y


class _Conv2d(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, settings: Any) -> Tensor:
        kernels, shape, _ = ctx.settings = settings
        y = _forward(kernels, shape, x, weight, bias)
        ctx.save_for_backward(x, weight)
        ctx.forms = [(FLOAT32, tensor.shape, 0, True) for tensor in (y, x, weight)]
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        inputs, needed = ctx.saved_tensors, ctx.needs_input_grad
        try:
            return *_backward(ctx, grad, *inputs), None
        except Unsupported:

            def plain(x: Tensor, weight: Tensor) -> Tensor:
                # In channels_last, torch overruns a buffer for some strided layers.
                x, weight = (tensor.clone(memory_format=torch.contiguous_format) for tensor in (x, weight))
                return reference.conv2d(x, weight, None, *ctx.settings[2])

            found = gradients.through_reference(plain, inputs, needed, grad) if any(needed[:2]) else (None, None)
            return *found, grad.sum((0, 2, 3)) if needed[2] else None, None


def _backward(ctx: Any, grad: Tensor, x: Tensor, weight: Tensor) -> Gradients:
    (kernels, shape, _), threads = ctx.settings, get_num_threads()
    gradients.check_backward()
    grad_form, x_form, weight_form = ctx.forms
    grad = gradients.conform(kernels, grad, grad_form)
    grad_x = grad_weight = grad_bias = None
    if ctx.needs_input_grad[1]:
        x, grad_weight = gradients.conform(kernels, x, x_form), _images(kernels, *weight_form[1])
        kernels.conv2d_weight_gradient(shape, grad.data_ptr(), x.data_ptr(), grad_weight.data_ptr(), threads)
    if ctx.needs_input_grad[2]:
        grad_bias = grad.new_empty(shape[6])
        kernels.reduce(grad.data_ptr(), pointer(grad_bias), 1, grad.numel() // shape[6], shape[6], False, threads)
    if ctx.needs_input_grad[0]:
        weight, grad_x = gradients.conform(kernels, weight, weight_form), _images(kernels, *x_form[1])
        kernels.conv2d_input_gradient(shape, grad.data_ptr(), weight.data_ptr(), grad_x.data_ptr(), threads)
    return grad_x, grad_weight, grad_bias

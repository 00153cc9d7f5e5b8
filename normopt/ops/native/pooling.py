"""Adaptive average pooling."""

from math import prod
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled

from normopt.kernels import Unsupported
from normopt.ops import reference
from normopt.ops.native import gradients
from normopt.ops.native.gradients import Gradients


def adaptive_avg_pool2d(kernels: ModuleType, x: Tensor, output_size: Any) -> Tensor:
    x_at, dtype, shape, _, channels_last = kernels.dense(x)
    if len(shape) not in (3, 4):
        raise Unsupported("the input has neither three nor four dimensions")
    rows, columns = size = resolve_size(output_size, shape[-2], shape[-1])
    # A single pixel fits both layouts; only its strides say which a larger output should have.
    channels_last = channels_last or (shape[2:] == (1, 1) and x.stride()[3] > 1)
    if x.requires_grad and is_grad_enabled():
        return _AdaptiveAvgPool.apply(x, kernels, size, dtype, channels_last)
    y = new_images(x, shape, rows, columns, channels_last)
    kernels.adaptive_avg_pool(dtype, x_at, y.data_ptr(), *as_images(shape, channels_last), *size, get_num_threads())
    return y


def resolve_size(output_size: Any, height: int, width: int) -> tuple[int, int]:
    if not isinstance(output_size, (tuple, list)):
        rows = columns = output_size
    elif len(output_size) == 2:
        rows = height if output_size[0] is None else output_size[0]
        columns = width if output_size[1] is None else output_size[1]
    else:
        rows = columns = None
    if type(rows) is not int or type(columns) is not int or rows < 1 or columns < 1:
        raise Unsupported("`output_size` is not one or two positive integers")
    return rows, columns


def new_images(like: Tensor, shape: tuple[int, ...], rows: int, columns: int, channels_last: bool) -> Tensor:
    if not channels_last:
        return like.new_empty(*shape[:-2], rows, columns)
    batch, channels, _, _ = shape
    row = columns * channels
    return like.new_empty_strided((batch, channels, rows, columns), (rows * row, 1, row, channels))


def as_images(shape: tuple[int, ...], channels_last: bool) -> tuple[int, int, int, int]:
    """The input as the kernels see it: images, height, width, channels."""
    if channels_last:
        return shape[0], shape[2], shape[3], shape[1]
    return prod(shape[:-2]), shape[-2], shape[-1], 1


class _AdaptiveAvgPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: ModuleType, size: tuple[int, int], dtype: int, layout: bool) -> Tensor:
        y = adaptive_avg_pool2d(kernels, x, size)
        ctx.settings = kernels, size, tuple(x.shape), (dtype, tuple(y.shape), y.numel(), layout)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        kernels, size, shape, grad_form = ctx.settings
        dtype, _, _, channels_last = grad_form
        try:
            gradients.check_backward()
            grad = gradients.conform(kernels, grad, grad_form)
        except Unsupported:
            # Pooling is linear, so any input gives the same gradient.
            inputs = [torch.zeros(shape, dtype=grad.dtype, device=grad.device, requires_grad=True)]
            found = gradients.through_reference(lambda x: reference.adaptive_avg_pool2d(x, size), inputs, [True], grad)
            return *found, None, None, None, None
        grad_x = new_images(grad, shape, shape[-2], shape[-1], channels_last)
        kernels.adaptive_avg_pool_backward(
            dtype, grad.data_ptr(), grad_x.data_ptr(), *as_images(shape, channels_last), *size, get_num_threads()
        )
        return grad_x, None, None, None, None

"""Adaptive average pooling."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor, get_num_threads, is_grad_enabled

from normopt.ops import reference
from normopt.ops.native import gradients
from normopt.ops.native.gradients import Gradients
from normopt.ops.native.guards import Unsupported, address, dtype_code, memory_format


def adaptive_avg_pool2d(kernels: ModuleType, x: Tensor, output_size: Any) -> Tensor:
    x_at = address(x)
    code = dtype_code(x.dtype)
    shape = x.shape
    if len(shape) not in (3, 4):
        raise Unsupported("the input has neither three nor four dimensions")
    size = _resolve(output_size, shape[-2], shape[-1])
    layout = _layout(x)
    if x.requires_grad and is_grad_enabled():
        return _AdaptiveAvgPool.apply(x, kernels, size)
    y = torch.empty((*shape[:-2], *size), dtype=x.dtype, device=x.device, memory_format=layout)
    kernels.adaptive_avg_pool(code, x_at, y.data_ptr(), *_images(shape, layout), *size, get_num_threads())
    return y


def _resolve(output_size: Any, height: int, width: int) -> tuple[int, int]:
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


def _layout(x: Tensor) -> torch.memory_format:
    layout = memory_format(x)
    # A single pixel is both contiguous and channels_last; only its strides say what a larger output should be.
    if x.dim() == 4 and x.shape[2:] == (1, 1) and x.stride(3) > 1 and x.is_contiguous():
        return torch.channels_last
    return layout


def _images(shape: torch.Size, layout: torch.memory_format) -> tuple[int, int, int, int]:
    """The input as the kernels see it: images, height, width, channels."""
    if layout is torch.channels_last:
        return shape[0], shape[2], shape[3], shape[1]
    return shape[:-2].numel(), shape[-2], shape[-1], 1


class _AdaptiveAvgPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: ModuleType, size: tuple[int, int]) -> Tensor:
        ctx.settings = kernels, size, x.shape, x.dtype, _layout(x)
        return adaptive_avg_pool2d(kernels, x, size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        kernels, size, shape, dtype, layout = ctx.settings
        grad_x = torch.empty(shape, dtype=dtype, device=grad.device, memory_format=layout)
        try:
            gradients.check_backward()
            grad = gradients.conform(grad, (*shape[:-2], *size), dtype, layout)
        except Unsupported:
            # Pooling is linear, so any input gives the same gradient.
            inputs = [grad_x.zero_().requires_grad_()]
            found = gradients.through_reference(lambda x: reference.adaptive_avg_pool2d(x, size), inputs, [True], grad)
            return *found, None, None
        kernels.adaptive_avg_pool_backward(
            dtype_code(dtype), grad.data_ptr(), grad_x.data_ptr(), *_images(shape, layout), *size, get_num_threads()
        )
        return grad_x, None, None

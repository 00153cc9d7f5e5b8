"""Adaptive average pooling."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from normopt.kernels import Unsupported, cuda
from normopt.ops import reference
from normopt.ops.native import gradients
from normopt.ops.native.gradients import Gradients
from normopt.ops.native.pooling import as_images, new_images, resolve_size
from normopt.ops.triton.guards import check_plain, dense

# Within one image, the kernels count pixels and place windows in 32 bits.
_LONGEST_SIDE = 46_000


def adaptive_avg_pool2d(x: Tensor, output_size: Any) -> Tensor:
    check_plain(x)
    if x.dim() not in (3, 4):
        raise Unsupported("the input has neither three nor four dimensions")
    height, width = x.shape[-2:]
    rows, columns = size = resolve_size(output_size, height, width)
    if max(height * width, rows * columns, height * rows, width * columns) > _LONGEST_SIDE**2:
        raise Unsupported("one image is too large")
    x, layout = dense(x)
    # A single pixel fits both layouts; only its strides say which a larger output should have.
    channels_last = layout is torch.channels_last or (x.shape[2:] == (1, 1) and x.stride(3) > 1)
    if x.requires_grad and is_grad_enabled():
        return _TritonPool.apply(x, size, channels_last)
    y = new_images(x, x.shape, rows, columns, channels_last)
    images, _, _, channels = as_images(x.shape, channels_last)
    cuda.pool(x, y, images, channels, (height, width), size)
    return y


class _TritonPool(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, size: tuple[int, int], channels_last: bool) -> Tensor:
        ctx.settings = x.shape, size, channels_last
        return adaptive_avg_pool2d(x, size)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        shape, size, channels_last = ctx.settings
        try:
            gradients.check_backward()
            check_plain(grad)
        except Unsupported:
            # Pooling is linear, so any input gives the same gradient.
            inputs = [torch.zeros(shape, dtype=grad.dtype, device=grad.device, requires_grad=True)]
            found = gradients.through_reference(lambda x: reference.adaptive_avg_pool2d(x, size), inputs, [True], grad)
            return *found, None, None
        grad = grad.contiguous(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
        images, height, width, channels = as_images(shape, channels_last)
        grad_x = new_images(grad, shape, height, width, channels_last)
        cuda.pool_backward(grad, grad_x, images, channels, (height, width), size)
        return grad_x, None, None

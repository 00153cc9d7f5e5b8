"""Sums, products and means of large activations: torch's own loops, with results and gradients from the pool.

Fresh pages for such a result cost several times its arithmetic, and a second heap would add to the peak of memory.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from normopt.kernels import Unsupported
from normopt.ops.native import gradients, memory
from normopt.ops.native.gradients import Gradients
from normopt.ops.native.guards import FLOAT32, is_number


def _result_for(kernels: ModuleType, a: Tensor, b: Tensor | float) -> Tensor:
    """Memory in the layout that torch would choose: that of the first operand, unless that is one value a channel."""
    if kernels.plain(a)[1] != FLOAT32 or not (is_number(b) or kernels.plain(b)[1] == FLOAT32):
        raise Unsupported("an operand is not float32")
    if isinstance(b, Tensor):
        if a.dim() == b.dim() > 2 and a.shape[2:].numel() == 1 < b.shape[2:].numel() and a.is_contiguous():
            a, b = b, a
        if b.dim() > a.dim() or any(n not in (1, m) for n, m in zip(b.shape[::-1], a.shape[::-1], strict=False)):
            raise Unsupported("the first operand does not have the result's shape")
    kernels.dense(a)
    return memory.like(kernels, a)


def add(kernels: ModuleType, a: Tensor, b: Tensor | float) -> Tensor:
    return _Add.apply(a, b, [_result_for(kernels, a, b)])


def multiply(kernels: ModuleType, a: Tensor, b: Tensor | float, inplace: bool) -> Tensor:
    """In place, `b` is a number."""
    return _Multiply.apply(a, b, kernels, [a if inplace else _result_for(kernels, a, b)])


def image_mean(kernels: ModuleType, x: Tensor, keepdim: bool) -> Tensor:
    if kernels.plain(x)[1] != FLOAT32:
        raise Unsupported("the input is not float32")
    return _ImageMean.apply(x, keepdim)


# The result is passed in a list, so that autograd does not take it for an input. Autograd also sums the gradient of an
# operand that was broadcast.


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor | float, result: list[Tensor]) -> Tensor:
        return torch.add(a, b, out=result[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        return tuple(grad if needed else None for needed in ctx.needs_input_grad)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor | float, kernels: ModuleType, result: list[Tensor]) -> Tensor:
        ctx.kernels, ctx.number = kernels, None if isinstance(b, Tensor) else b
        if ctx.number is None:
            ctx.save_for_backward(b if ctx.needs_input_grad[0] else None, a if ctx.needs_input_grad[1] else None)
        if result[0] is a:
            ctx.mark_dirty(a)
        return torch.mul(a, b, out=result[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        def times(factor: Any) -> Tensor:
            try:
                gradients.check_backward()
                return torch.mul(grad, factor, out=_result_for(ctx.kernels, grad, factor))
            except Unsupported:
                return grad * factor

        factors = ctx.saved_tensors if ctx.number is None else (ctx.number, None)
        return *(None if factor is None else times(factor) for factor in factors), None, None


class _ImageMean(torch.autograd.Function):
    """torch writes this gradient out in full, and in the ordinary layout whatever the input's."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, keepdim: bool) -> Tensor:
        ctx.shape = x.shape
        return x.mean((2, 3), keepdim)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        batch, channels, height, width = ctx.shape
        return (grad / (height * width)).reshape(batch, channels, 1, 1).expand(ctx.shape), None

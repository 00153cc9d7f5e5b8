"""renorm: rescaling the slices whose norm is too large."""

from functools import lru_cache
from math import inf, prod
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, empty_like, get_num_threads, is_grad_enabled

from normopt.kernels import Unsupported
from normopt.ops import reference
from normopt.ops.native import gradients
from normopt.ops.native.gradients import Gradients
from normopt.ops.native.guards import is_number


def renorm(kernels: ModuleType, x: Tensor, p: float, dim: int, maxnorm: float, norms: int = 0) -> Tensor:
    """`norms` is for the autograd function, which calls back here with grad mode off."""
    x_at, dtype, shape, _, channels_last = kernels.dense(x)
    if channels_last:  # torch's result would be contiguous
        raise Unsupported("the input is not contiguous")
    outer, slices, inner = slice_geometry(shape, p, dim, maxnorm)
    if x.requires_grad and is_grad_enabled():
        return RenormFunction.apply(x, kernels, p, dim % len(shape), maxnorm)
    y = empty_like(x)
    kernels.renorm(dtype, x_at, y.data_ptr(), outer, slices, inner, p, maxnorm, norms, get_num_threads())
    return y


@lru_cache(maxsize=1024, typed=True)
def slice_geometry(shape: tuple[int, ...], p: float, dim: int, maxnorm: float) -> tuple[int, int, int]:
    """Checks the arguments; cached because on a small tensor that takes longer than the kernel."""
    rank = len(shape)
    if not (type(dim) is int and rank > 1 and -rank <= dim < rank):
        raise Unsupported("`dim` is out of range, or the input has fewer than two dimensions")
    if not (is_number(p) and is_number(maxnorm) and (1e-37 < p < 1e37 or p == inf) and maxnorm >= 0):
        raise Unsupported("`p` is not a positive number, or `maxnorm` is negative")
    return prod(shape[:dim]), shape[dim], prod(shape[dim:][1:])


class RenormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kernels: ModuleType, p: float, dim: int, maxnorm: float) -> Tensor:
        norms = x.new_empty([size if d == dim else 1 for d, size in enumerate(x.shape)], dtype=torch.float64)
        ctx.save_for_backward(x)
        ctx.settings = p, dim, maxnorm, norms
        return renorm(kernels, x, p, dim, maxnorm, norms.data_ptr())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        (x,) = ctx.saved_tensors
        p, dim, maxnorm, norms = ctx.settings
        try:
            gradients.check_backward()
        except Unsupported:
            (grad_x,) = gradients.through_reference(lambda x: reference.renorm(x, p, dim, maxnorm), [x], [True], grad)
        else:
            grad_x = _gradient(grad.float(), x.float(), p, dim, maxnorm, norms).to(x.dtype)
        return grad_x, None, None, None, None


def _gradient(grad: Tensor, x: Tensor, p: float, dim: int, maxnorm: float, norms: Tensor) -> Tensor:
    """A scaled slice is `x * maxnorm / (norm + 1e-7)`; the others pass their gradient through."""
    others = [d for d in range(x.dim()) if d != dim]
    if p == inf:
        norm_slope = x.sign() * (x.abs() == norms.float())
        norm_slope /= norm_slope.abs().sum(others, keepdim=True)
    elif p == 2:
        norm_slope = x / norms.float()
    else:
        norm_slope = (x.sign() * (x.abs() / norms.float()) ** (p - 1)).masked_fill_(x == 0, 0)
    padded = norms + 1e-7
    along_x = ((grad * x).sum(others, keepdim=True) / padded).float()
    return torch.where(norms > maxnorm, (grad - along_x * norm_slope) * (maxnorm / padded).float(), grad)

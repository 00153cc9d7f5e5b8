"""renorm. The checks on its arguments and its gradient are the CPU kernel's."""

from typing import Any

import torch
from torch import Tensor, empty_like, is_grad_enabled

from normopt.kernels import cuda
from normopt.kernels.cuda import View
from normopt.ops.native.rescaling import RenormFunction, slice_geometry
from normopt.ops.triton.guards import autocast_widens, check_plain


def renorm(x: Tensor, p: float, dim: int, maxnorm: float, norms: Tensor | None = None) -> Tensor:
    """`norms` is for the autograd function, which calls back here with grad mode off."""
    check_plain(x)
    view = View(1, *slice_geometry(x.shape, p, dim, maxnorm))
    x = (x.float() if autocast_widens(x) else x).contiguous()
    if x.requires_grad and is_grad_enabled():
        return _TritonRenorm.apply(x, p, dim % x.dim(), maxnorm)
    y = empty_like(x)
    cuda.renorm(x, y, view, float(p), float(maxnorm), norms)
    return y


class _TritonRenorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
        norms = x.new_empty([size if d == dim else 1 for d, size in enumerate(x.shape)], dtype=torch.float32)
        ctx.save_for_backward(x)
        ctx.settings = p, dim, maxnorm, norms
        return renorm(x, p, dim, maxnorm, norms)

    backward = staticmethod(RenormFunction.backward)

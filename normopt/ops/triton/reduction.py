"""Variance and standard deviation, with or without the mean. The plan and the gradient are the CPU kernel's."""

from math import inf
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from normopt.kernels import Unsupported, cuda
from normopt.kernels.cuda import View
from normopt.ops.native.reduction import ReductionPlan, VarianceFunction, checked_arguments, plan_for, results
from normopt.ops.triton.guards import check_plain


def variance(x: Tensor, dim: Any, correction: Any, keepdim: bool, root: bool, with_mean: bool) -> Any:
    check_plain(x)
    dims, correction = checked_arguments(dim, correction, keepdim)
    x, plan = _arranged(x, dims, keepdim)
    if x.requires_grad and is_grad_enabled():
        if plan.elements <= correction:
            raise Unsupported("there is no gradient without degrees of freedom")
        spread, mean = _TritonVariance.apply(x, plan, correction, root, with_mean)
    else:
        spread, mean = _forward(x, plan, correction, root, with_mean)
    return results(spread, mean, plan.elements <= correction, root)


def _axes(plan: ReductionPlan) -> tuple[int, ...]:
    return plan.sizes if plan.last_is_reduced else (*plan.sizes, 1)


def _arranged(x: Tensor, dims: tuple[int, ...], keepdim: bool) -> tuple[Tensor, ReductionPlan]:
    """`x`, or a copy if it has gaps, or more alternations of kept and reduced dimensions than a View has axes."""
    try:
        plan = plan_for(x.shape, x.stride(), dims, keepdim)
    except Unsupported:
        x = x.contiguous()
        plan = plan_for(x.shape, x.stride(), dims, keepdim)
    if len(_axes(plan)) > len(View._fields):
        order = sorted(range(x.dim()), key=plan.dims.__contains__)
        x = x.permute(order).contiguous().movedim(list(range(x.dim())), order)
        plan = plan_for(x.shape, x.stride(), dims, keepdim)
    return x, plan


def _forward(
    x: Tensor, plan: ReductionPlan, correction: float, root: bool, with_mean: bool
) -> tuple[Tensor, Tensor | None]:
    spread = x.new_empty_strided(plan.shape, plan.strides)
    mean = torch.empty_like(spread) if with_mean else None
    factor = plan.elements / (plan.elements - correction) if plan.elements > correction else inf
    cuda.variance(x, View(*(1, 1, 1, 1, *_axes(plan))[-4:]), mean, spread, factor, root)
    return spread.contiguous(), None if mean is None else mean.contiguous()


class _TritonVariance(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, plan: ReductionPlan, correction: float, root: bool, with_mean: bool
    ) -> tuple[Tensor, Tensor | None]:
        spread, mean = _forward(x, plan, correction, root, with_mean)
        ctx.save_for_backward(x, spread if root else None)
        ctx.set_materialize_grads(False)
        ctx.plan, ctx.freedom = plan, plan.elements - correction
        return spread, mean

    backward = staticmethod(VarianceFunction.backward)

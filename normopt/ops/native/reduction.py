"""Variance and standard deviation, with or without the mean."""

import warnings
from functools import lru_cache
from itertools import groupby
from math import isfinite, prod
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads, is_grad_enabled

from normopt.kernels import Unsupported
from normopt.ops.native.gradients import Gradients, pointer
from normopt.ops.native.guards import is_number


class ReductionPlan(NamedTuple):
    dims: tuple[int, ...]
    elements: int  # behind each output
    sizes: tuple[int, ...]  # in memory order, kept and reduced by turns
    last_is_reduced: bool
    shape: tuple[int, ...]  # of the output
    strides: tuple[int, ...]  # that put the outputs in the input's memory order, as the kernel writes them


@lru_cache(maxsize=1024)
def plan_for(shape: tuple[int, ...], strides: tuple[int, ...], dims: tuple[int, ...], keepdim: bool) -> ReductionPlan:
    rank = max(len(shape), 1)
    reduced = {dim % rank for dim in dims} or set(range(rank))
    if any(not -rank <= dim < rank for dim in dims) or len(reduced) < len(dims):
        raise Unsupported("`dim` is out of range or repeats")

    innermost_first = sorted((dim for dim, size in enumerate(shape) if size > 1), key=lambda dim: strides[dim])
    out_strides = {}
    dense = kept = 1
    for dim in innermost_first:
        if strides[dim] != dense:
            raise Unsupported("the input has gaps or overlaps in memory")
        dense *= shape[dim]
        if dim not in reduced:
            out_strides[dim] = kept
            kept *= shape[dim]

    runs = groupby(reversed(innermost_first), key=reduced.__contains__)
    out_dims = [dim for dim in range(len(shape)) if keepdim or dim not in reduced]
    out_shape = tuple(1 if dim in reduced else shape[dim] for dim in out_dims)
    return ReductionPlan(
        dims=tuple(sorted(reduced)),
        elements=dense // kept,
        sizes=tuple(prod(shape[dim] for dim in run) for _, run in runs),
        last_is_reduced=not innermost_first or innermost_first[0] in reduced,
        shape=out_shape,
        strides=tuple(out_strides.get(dim, prod(out_shape[i + 1 :])) for i, dim in enumerate(out_dims)),
    )


def checked_arguments(dim: Any, correction: Any, keepdim: bool) -> tuple[tuple[int, ...], float]:
    dims = () if dim is None else tuple(dim) if isinstance(dim, (tuple, list)) else (dim,)
    correction = 1 if correction is None else correction
    if not (all(type(d) is int for d in dims) and type(keepdim) is bool and is_number(correction)):
        raise Unsupported("`dim`, `correction` or `keepdim` has the wrong type")
    if not isfinite(correction):
        raise Unsupported("`correction` is not finite")
    return dims, correction


def variance(
    kernels: ModuleType, x: Tensor, dim: Any, correction: Any, keepdim: bool, root: bool, with_mean: bool
) -> Any:
    _, dtype = kernels.plain(x)
    dims, correction = checked_arguments(dim, correction, keepdim)
    plan = plan_for(x.shape, x.stride(), dims, keepdim)
    if x.requires_grad and is_grad_enabled():
        if plan.elements <= correction:
            raise Unsupported("there is no gradient without degrees of freedom")
        spread, mean = VarianceFunction.apply(x, kernels, dtype, plan, correction, root, with_mean)
    else:
        spread, mean = _forward(x, kernels, dtype, plan, correction, root, with_mean)
    return results(spread, mean, plan.elements <= correction, root)


def results(spread: Tensor, mean: Tensor | None, starved: bool, root: bool) -> Any:
    if starved:
        name = ("std" if root else "var") + ("" if mean is None else "_mean")
        warnings.warn(f"{name}(): degrees of freedom is <= 0; the correction is too large for the input", stacklevel=6)
    return spread if mean is None else (spread, mean)


def _forward(
    x: Tensor, kernels: ModuleType, dtype: int, plan: ReductionPlan, correction: float, root: bool, with_mean: bool
) -> tuple[Tensor, Tensor | None]:
    spread = x.new_empty_strided(plan.shape, plan.strides)
    mean = torch.empty_like(spread) if with_mean else None
    finite = kernels.variance(
        dtype, x.data_ptr(), spread.data_ptr(), pointer(mean), plan.sizes, plan.last_is_reduced,
        correction, root, get_num_threads(),
    )  # fmt: skip
    if mean is not None and not finite:
        # Whether torch's mean is then inf or NaN depends on where the inf lies; only torch can say.
        mean.copy_(torch.var_mean(x, plan.dims, correction=0)[1].view(plan.shape))
    return spread.contiguous(), None if mean is None else mean.contiguous()


class VarianceFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        kernels: ModuleType,
        dtype: int,
        plan: ReductionPlan,
        correction: float,
        root: bool,
        with_mean: bool,
    ) -> tuple[Tensor, Tensor | None]:
        spread, mean = _forward(x, kernels, dtype, plan, correction, root, with_mean)
        ctx.save_for_backward(x, spread if root else None)
        ctx.set_materialize_grads(False)
        ctx.plan, ctx.freedom = plan, plan.elements - correction
        return spread, mean

    @staticmethod
    def backward(ctx: Any, grad_spread: Tensor | None, grad_mean: Tensor | None) -> Gradients:
        # In torch's operators, so that it can be differentiated again.
        x, std = ctx.saved_tensors
        kept = [1 if dim in ctx.plan.dims else size for dim, size in enumerate(x.shape)]
        grad = None if grad_mean is None else (grad_mean.float() / ctx.plan.elements).reshape(kept).expand(x.shape)
        if grad_spread is not None:
            slope = grad_spread.float() / ctx.freedom
            slope = 2 * slope if std is None else (slope / std.masked_fill(std == 0, 1)).masked_fill(std == 0, 0)
            wide = x.float()
            through_spread = (wide - wide.mean(ctx.plan.dims, keepdim=True)) * slope.reshape(kept)
            grad = through_spread if grad is None else through_spread + grad
        return None if grad is None else grad.to(x.dtype), None, None, None, None, None, None

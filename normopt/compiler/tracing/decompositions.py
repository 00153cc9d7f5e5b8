"""Operators as simpler ones: those that no kernel takes, and those whose own decomposition would fix an open size.

Each takes ATen's arguments, as tensors and numbers, and may return NotImplemented.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def _decomposes(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        DECOMPOSITIONS.update(dict.fromkeys(operators, function))
        return function

    return register


def _broadcast(*shapes: Sequence[Any]) -> list[Any]:
    """torch's own would ask whether each size is 1. What is expanded to this shape is checked then."""
    along = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return [next((size for size in sizes if type(size) is not int or size != 1), 1) for sizes in along][::-1]


@_decomposes(aten.broadcast_tensors.default)
def _broadcast_tensors(tensors: list[Tensor]) -> list[Tensor]:
    return [x.expand(_broadcast(*(y.shape for y in tensors))) for x in tensors]


@_decomposes(aten.linear.default)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.dim() != 2 or (bias is not None and bias.dim() != 1):
        return NotImplemented
    rows = x.reshape(-1, x.shape[-1])
    y = torch.mm(rows, weight.t()) if bias is None else torch.addmm(bias, rows, weight.t())
    return y.view(*x.shape[:-1], weight.shape[0])


@_decomposes(aten.matmul.default)
def _matmul(a: Tensor, b: Tensor) -> Any:
    if a.dim() == 1 or b.dim() == 1:
        y = _matmul(a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b)
        y = y.squeeze(-2) if a.dim() == 1 else y
        return y.squeeze(-1) if b.dim() == 1 else y
    if b.dim() == 2:
        return _linear(a, b.t())
    batch = _broadcast(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, *x.shape[-2:]).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b))
    return torch.bmm(a, b).view(*batch, a.shape[-2], b.shape[-1])


@_decomposes(aten.adaptive_avg_pool2d.default)
def _adaptive_pool(x: Tensor, size: list[Any]) -> Tensor:
    if all(isinstance(side, int) and side == 1 for side in size):
        return x.mean((-2, -1), keepdim=True)
    return aten._adaptive_avg_pool2d(x, size)  # type: ignore[no-any-return]


def _resize(operator: Any) -> Callable[..., Any]:
    def resize(x: Tensor, size: Any, *arguments: Any) -> Any:
        *corners, scales = arguments
        size = size or [torch.sym_int(side * scale) for side, scale in zip(x.shape[2:], scales, strict=True)]
        return operator.default(x, size, *corners, *(scales or ()))

    return resize


_RESIZES = aten.upsample_nearest2d, aten._upsample_nearest_exact2d, aten.upsample_bilinear2d, aten.upsample_bicubic2d
DECOMPOSITIONS |= {x.vec: _resize(x) for x in (*_RESIZES, aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa)}


@_decomposes(aten.instance_norm.default)
def _instance_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, own: bool, _: Any, eps: float, *__: Any
) -> Any:
    if not own or mean is not None or variance is not None:
        return NotImplemented
    return torch.group_norm(x, x.shape[1], weight, bias, eps)


@_decomposes(aten.repeat.default)
def _repeat(x: Tensor, repeats: list[Any]) -> Tensor:
    shape = [*[1] * (len(repeats) - x.dim()), *x.shape]
    x = x.view([size for side in shape for size in (1, side)])
    x = x.expand([size for pair in zip(repeats, shape, strict=True) for size in pair])
    return x.clone(memory_format=torch.contiguous_format).view(
        [n * side for n, side in zip(repeats, shape, strict=True)]
    )

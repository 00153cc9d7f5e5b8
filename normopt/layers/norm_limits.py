"""`renorm` and `weight_norm` from operators that XLA lowers, with torch's values and gradients."""

import math
from typing import Any

import torch
from torch import Tensor

_RENORM_EPS = 1e-7  # torch adds it to a norm that it divides by


def _norms(x: Tensor, p: float, dim: int) -> Tensor:
    """The p-norm of each slice along `dim`, in at least float32. A slice of zeros passes back a gradient of zero."""
    size = x.to(torch.promote_types(x.dtype, torch.float32)).abs()
    others = [axis for axis in range(x.dim()) if axis != dim % x.dim()]
    if not others:
        return size
    if p == math.inf:
        return size.amax(others, keepdim=True)
    powers = size.square() if p == 2 else torch.where(size == 0, 0, torch.where(size == 0, 1, size) ** p)
    total = powers.sum(others, keepdim=True)
    return torch.where(total == 0, 0, torch.where(total == 0, 1, total) ** (1 / p))


def _shrinkage(x: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    norms = _norms(x, p, dim)
    return torch.where(norms > maxnorm, maxnorm / (norms + _RENORM_EPS), 1)


def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor | None:
    if input.dim() < 2 or not -input.dim() <= dim < input.dim() or p <= 0 or maxnorm < 0 or input.is_complex():
        return None
    return (input * _shrinkage(input, p, dim, maxnorm)).to(input.dtype)


def renorm_in_place(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor | None:
    result = renorm(input.clone(), p, dim, maxnorm)  # the backward pass needs the values that are overwritten
    return None if result is None else input.copy_(result)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor | None:
    """With `max_norm`, an embedding first renormalises in place the rows that it looks up."""
    if max_norm is None or norm_type <= 0 or input.is_floating_point():  # `torch.embedding` takes the weight first
        return None
    with torch.no_grad():
        used = weight.new_zeros(len(weight), 1).index_fill(0, input.flatten().long(), 1)
        weight.mul_(torch.where(used > 0, _shrinkage(weight, norm_type, 0, max_norm), 1))
    return torch.nn.functional.embedding(input, weight, padding_idx, None, norm_type, scale_grad_by_freq, sparse)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor | None:
    if dim not in (0, v.dim() - 1):  # torch spells out the other cases itself
        return None
    return (v * (g / _norms(v, 2, dim))).to(v.dtype)


RENORM: dict[str, Any] = {"renorm": renorm, "renorm_": renorm_in_place, "embedding": embedding}
WEIGHT_NORM = {"_weight_norm": weight_norm}

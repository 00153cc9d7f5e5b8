"""`std_mean` and `var_mean` as two separate means. The caller goes on adding eps where it did, so this is exact."""

import functools
from typing import Any

import torch
from torch import Tensor


def _moments(
    root: bool,
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor] | None:
    if isinstance(dim, bool):  # torch.var_mean(x, False)
        dim, unbiased = None, dim
    if not input.is_floating_point() or not input.numel():
        return None
    correction = int(unbiased) if unbiased is not None else 1 if correction is None else correction
    wide = input.to(torch.promote_types(input.dtype, torch.float32))  # squares of small fp16 weights underflow
    mean = wide.mean(dim, keepdim=True)
    count = wide.numel() // mean.numel()
    if count <= correction:
        return None
    centred = wide - mean
    spread = (centred * centred).sum(dim, keepdim=keepdim) / (count - correction)
    if root:  # like torch's, the gradient at a spread of zero is zero
        spread = torch.where(spread == 0, 0, torch.where(spread == 0, 1, spread).sqrt())
    return spread.to(input.dtype), mean.reshape(spread.shape).to(input.dtype)


SPLIT_MOMENTS = {"std_mean": functools.partial(_moments, True), "var_mean": functools.partial(_moments, False)}

"""Work out what has been done to a tensor that a rewrite took the values of, or gave others."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from normopt.ops import seals

_HALVES = torch.float16, torch.bfloat16
_CASTS: list[Any] = [(), _HALVES[:1], _HALVES[1:], _HALVES, _HALVES[::-1]]


def is_hollow(x: object) -> bool:
    """Whether it stands in for a tensor without holding its numbers, as under a tracer."""
    return isinstance(x, FakeTensor | FunctionalTensor) or (isinstance(x, Tensor) and x.is_meta)


def is_same(x: object, old: Tensor | None) -> bool:
    """Whether it has those values, or what a cast has left of them."""
    if (
        old is None
        or not isinstance(x, Tensor)
        or x.shape != old.shape
        or not (seals.is_plain(x) or x.device.type == "xla")
    ):
        return False
    if x.is_cpu and seals.contents(x) == seals.contents(old):
        return True
    new = x.detach().cpu()
    casts = _CASTS if old.is_floating_point() else [()]
    return any(torch.equal(new, functools.reduce(Tensor.to, dtypes, old).to(new.dtype)) for dtypes in casts)


def factor(x: object, folded: Tensor, original: object) -> Tensor | None:
    """What the original's tensor has to be multiplied by, for an edit that turned the folded one into `x`.

    Zeroing some elements, and scaling some by one number, mean the same for both. Of any other edit, the values do not
    tell whether they were assigned, added or multiplied.
    """
    if not (isinstance(x, Tensor) and isinstance(original, Tensor) and x.shape == folded.shape == original.shape):
        return None
    if not (seals.is_plain(x) and x.is_floating_point() and folded.is_floating_point()):
        return None
    new, old, original = x.detach().cpu().double(), folded.to(x.dtype).double(), original.detach().cpu().to(x.dtype)
    scaled = (new != old) & (new != 0)
    ratios = new[scaled] / old[scaled]
    found = torch.where((new == 0) & (old != 0), 0.0, torch.ones_like(new))
    if len(ratios):
        ratio, slack = ratios.median(), 16 * torch.finfo(x.dtype).eps
        was_copied = torch.equal(new[scaled], original.double()[scaled])
        varies = len(old[scaled].unique()) > 1  # or else adding would have done the same
        if was_copied or not varies or not bool(((ratios - ratio).abs() <= slack * ratio.abs()).all()):
            return None
        found[scaled] = ratio
    return found

"""Compare a new plan with the code that it stands for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normopt import trees
from normopt.compiler.recording import Unplannable

_ROUNDED = 0.01  # a plan with a tolerance above this rounds to fewer bits


def altered(x: Tensor, share: float = 0.25) -> Tensor:
    """With this share of it replaced by noise."""
    if not x.is_floating_point():
        return x
    own = x[tuple(slice(None if stride else 1) for stride in x.stride())]  # it may be expanded
    noise = torch.rand(own.shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu").to(x)
    size = own.nan_to_num(0, 0, 0).abs().mean()
    changed = own * (1 - share) + noise * (share * size if size else 1.0)
    memory = torch.empty_strided(own.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(changed)
    return memory.as_strided(x.shape, x.stride())


def resized(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Cut off or repeated along each axis."""
    for axis, (old, new) in enumerate(zip(x.shape, shape, strict=True)):
        x = x if new == old else x.index_select(axis, torch.arange(new, device=x.device) % old)
    return x


def require_alike(planned: Any, expected: Any, tolerance: float) -> None:
    """To this share of an output's largest value. Where a last bit can round the other way, to that on average."""
    if trees.outline(planned) != trees.outline(expected):
        raise Unplannable("its plan returns other things than its code")
    for (name, ours), (_, theirs) in zip(trees.leaves(planned), trees.leaves(expected), strict=True):
        if not isinstance(theirs, Tensor) or not theirs.numel():
            alike = isinstance(ours, Tensor) or ours == theirs
        else:
            most = float(theirs.nan_to_num(0, 0, 0).abs().max()) if theirs.is_floating_point() else 0.0
            alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype) and (
                torch.allclose(ours, theirs, 0, tolerance * most, equal_nan=True)
                or (tolerance > _ROUNDED and bool((ours - theirs).square().mean().sqrt() <= tolerance * most / 2))
            )
        if not alike:
            raise Unplannable(f"its plan gives another {name} than its code")

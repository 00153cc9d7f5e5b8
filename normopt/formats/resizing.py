"""Resizing as one step for each axis: a choice of rows, or a product with a matrix. XLA has no operator for it.

The steps are read off torch's own operator, by resizing an identity matrix, so every mode and option has torch's edges.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_NAMES = (
    "upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "_upsample_nearest_exact1d",
    "_upsample_nearest_exact2d", "_upsample_nearest_exact3d", "upsample_linear1d", "upsample_bilinear2d",
    "upsample_trilinear3d", "upsample_bicubic2d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa",
)  # fmt: skip
RESIZERS = {getattr(torch.ops.aten, name).vec for name in _NAMES}


def nearest_agrees(old: int, new: int, centred: bool = False) -> bool:
    """Whether torch, which multiplies by old / new, takes the pixels of a runtime that divides by new / old."""
    places, a, b = np.arange(new, dtype=np.float32) + np.float32(centred / 2), np.float32(old), np.float32(new)
    own, exact = np.floor(places * (a / b)), (2 * np.arange(new) + centred) * old // (2 * new)
    return np.array_equal(own, np.floor(places / (b / a))) and np.array_equal(own, exact)


def steps(operator: Any, shape: Sequence[int], size: Any, *options: Any) -> Iterator[tuple[int, Tensor]]:
    """Each axis that changes, with the index of each new row or with an (old, new) matrix.

    The arguments are the operator's, with the input's shape in the place of the input.
    """
    *flags, factors = options
    for axis, length in enumerate(shape[2:]):
        mine = [other == axis for other in range(len(shape) - 2)]
        identity = torch.eye(length, dtype=torch.float32, device="cpu").view(
            1, length, *(length if flag else 1 for flag in mine)
        )
        resized = operator(
            identity.expand(1, length, *(length if flag else 2 for flag in mine)).contiguous(),
            size and [size[axis] if flag else 2 for flag in mine],
            *flags,
            factors and [factors[axis] if flag else 1.0 for flag in mine],
        )
        matrix = resized[0, :, *(slice(None) if flag else 0 for flag in mine)].contiguous()
        if not ((matrix == 0) | (matrix == 1)).all():
            yield axis + 2, matrix
        elif not torch.equal(rows := matrix.argmax(0), torch.arange(length, device="cpu")):
            yield axis + 2, rows


def resized(operator: Any, x: Tensor, *options: Any) -> Tensor:
    """By gathering the few rows that each new one reads. A product with the matrix would spread a NaN everywhere."""
    dtype = x.dtype
    for axis, step in steps(operator, x.shape, *options):
        if step.dim() == 1:
            x = x.index_select(axis, step.int().to(x.device))
            continue
        places = step.abs().topk(int(step.count_nonzero(0).max()), 0).indices
        weights = step.gather(0, places)
        places = torch.where(weights == 0, places[:1], places)  # a spare tap reads a row that is read anyway
        taps = x.float().index_select(axis, places.flatten().int().to(x.device)).unflatten(axis, places.shape)
        x = (taps * weights.view(*places.shape, *[1] * (x.dim() - 1 - axis)).to(x.device)).sum(axis)
    return x.to(dtype)

"""Guards and autograd around the Triton kernels. Importing this imports Triton.

Each function takes its reference's arguments and, like those in `native`, raises `Unsupported` before changing
anything. An input with gaps or overlaps in memory is copied first.
"""

from collections.abc import Callable
from typing import Any

from normopt.ops import reference
from normopt.ops.triton.norms import batch_norm_act, bias_act_, conv_act, group_norm_act, standardize_weight
from normopt.ops.triton.pooling import adaptive_avg_pool2d
from normopt.ops.triton.reduction import variance
from normopt.ops.triton.rescaling import renorm

__all__ = ["BY_REFERENCE", "adaptive_avg_pool2d", "batch_norm_act", "bias_act_", "conv_act", "group_norm_act"]

BY_REFERENCE: dict[Callable[..., Any], Callable[..., Any]] = {
    reference.adaptive_avg_pool2d: adaptive_avg_pool2d,
    reference.batch_norm_act: batch_norm_act,
    reference.group_norm_act: group_norm_act,
    reference.renorm: renorm,
    reference.standardize_weight: standardize_weight,
    reference.variance: variance,
}

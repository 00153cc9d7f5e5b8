"""Differentiable operations that run on the bundled kernels where they can, and on plain PyTorch elsewhere."""

from normopt.ops.activations import ACTIVATIONS
from normopt.ops.backend import BackendError, NativeStatus, TritonStatus, native_status, triton_status, use_backend
from normopt.ops.functional import (
    adaptive_avg_pool2d,
    batch_norm_act,
    concat_batch_norm_act,
    conv2d,
    group_norm_act,
    renorm,
    standardize_weight,
    std,
    std_mean,
    var,
    var_mean,
)
from normopt.ops.native.memory import release_memory

__all__ = [
    "ACTIVATIONS",
    "BackendError",
    "NativeStatus",
    "TritonStatus",
    "adaptive_avg_pool2d",
    "batch_norm_act",
    "concat_batch_norm_act",
    "conv2d",
    "group_norm_act",
    "native_status",
    "release_memory",
    "renorm",
    "standardize_weight",
    "std",
    "std_mean",
    "triton_status",
    "use_backend",
    "var",
    "var_mean",
]

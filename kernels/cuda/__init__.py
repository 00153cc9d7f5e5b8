"""The Triton kernels. Importing this imports Triton: go through `normopt.kernels.require_cuda`.

The launchers take dense tensors on one device and check nothing: call them through `normopt.ops`.
"""

from .launching import INTERPRETED
from .moments import variance
from .normalize import normalize, standardize
from .normalize_backward import normalize_backward
from .pool import pool, pool_backward
from .renorm import renorm
from .tiling import View

__all__ = [
    "INTERPRETED",
    "View",
    "normalize",
    "normalize_backward",
    "pool",
    "pool_backward",
    "renorm",
    "standardize",
    "variance",
]

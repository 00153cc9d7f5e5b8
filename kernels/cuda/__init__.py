"""The Triton kernels. Importing this imports Triton: go through `normopt.kernels.require_cuda`.

The launchers take dense tensors on one device and check nothing: call them through `normopt.ops`.
"""

from .convolution import FEW_CHANNELS, convolution, tiles_for
from .formulas import Epilogue, pointwise
from .launching import INTERPRETED
from .layer_norm import LONGEST_ROW, layer_norm
from .moments import variance
from .normalize import normalize, standardize
from .normalize_backward import normalize_backward
from .pool import pool, pool_backward
from .renorm import renorm
from .tiling import View
from .windows import Strip, Sweep, strips_for, windows

__all__ = [
    "FEW_CHANNELS",
    "INTERPRETED",
    "LONGEST_ROW",
    "Epilogue",
    "Strip",
    "Sweep",
    "View",
    "convolution",
    "layer_norm",
    "normalize",
    "normalize_backward",
    "pointwise",
    "pool",
    "pool_backward",
    "renorm",
    "standardize",
    "strips_for",
    "tiles_for",
    "variance",
    "windows",
]

"""Guards and autograd around the C++ kernels.

The functions exported here serve `normopt.ops`; the other files serve the compiler and the narrow layers.
Each function takes the kernels, then its reference's arguments. It raises `Unsupported`, before changing anything,
for whatever it cannot serve. That includes bad arguments, so that the error a caller sees is torch's own.
"""
# ruff: noqa: F401

from normopt.ops.native.activation import activation
from normopt.ops.native.arithmetic import add, image_mean, multiply
from normopt.ops.native.batch_norm import batch_norm_act, concat_batch_norm_act
from normopt.ops.native.conv2d import conv2d
from normopt.ops.native.group_norm import group_norm_act, standardize_weight
from normopt.ops.native.pooling import adaptive_avg_pool2d
from normopt.ops.native.reduction import variance
from normopt.ops.native.rescaling import renorm

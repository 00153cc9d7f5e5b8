"""TensorFlow's "same" padding."""

import torch
import torch.nn.functional as F
from torch import Tensor


def pad_same(x: Tensor, kernel: list[int], stride: list[int], dilation: list[int]) -> tuple[Tensor, list[int]]:
    """The input, and the padding left for the convolution to do. Even padding needs no copy of the input."""
    total: list[int] = []
    for axis in range(2):
        reach = (kernel[axis] - 1) * dilation[axis]
        missing = reach if stride[axis] == 1 else reach - (x.shape[axis - 2] - 1) % stride[axis]
        total.append(missing if reach + 1 >= stride[axis] else max(missing, 0))  # a trace would freeze `max`
    height, width = total[0], total[1]
    known = not torch.jit.is_tracing() and isinstance(height, int) and isinstance(width, int)  # and not left open
    if known and height % 2 == 0 and width % 2 == 0:
        return x, [height // 2, width // 2]
    return F.pad(x, [width // 2, width - width // 2, height // 2, height - height // 2]), [0, 0]

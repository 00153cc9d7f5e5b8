"""A convolution with TensorFlow's "same" padding."""

import torch.nn.functional as F
from torch import Tensor, nn

from normopt.ops.padding import pad_same


class SameConv2d(nn.Conv2d):
    """Right at every resolution. In an export with a fixed resolution, the padding is a constant."""

    def forward(self, x: Tensor) -> Tensor:
        x, padding = pad_same(x, list(self.kernel_size), list(self.stride), list(self.dilation))
        return F.conv2d(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)

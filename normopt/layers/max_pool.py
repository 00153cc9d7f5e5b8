import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normopt.ops.backend import run
from normopt.ops.native.max_pool import Sizes, max_pool2d


def _max_pool2d(x: Tensor, kernel: Sizes, stride: Sizes, padding: Sizes, ceil_mode: bool) -> Tensor:
    return F.max_pool2d(x, kernel, stride, padding, ceil_mode=ceil_mode)


class NativeMaxPool2d(nn.MaxPool2d):
    """Runs on a bundled kernel. It has no dilation, and returns no indices."""

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return F.max_pool2d(x, self.kernel_size, self.stride, self.padding, ceil_mode=self.ceil_mode)
        else:
            return run(max_pool2d, _max_pool2d, x, self.kernel_size, self.stride, self.padding, self.ceil_mode)

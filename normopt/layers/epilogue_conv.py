"""A convolution that owns what follows it, so that a kernel can do all of that in one pass over the result."""

import torch.nn.functional as F
from torch import Tensor, nn

from normopt.layers.inference import ForInference
from normopt.ops.activations import finish
from normopt.ops.padding import pad_same


class EpilogueConv2d(ForInference, nn.Conv2d):
    """`act(conv(x) + residual)`, in standard operators. The `cuda` target may give it a kernel."""

    def __init__(self, source: nn.Conv2d, same_pad: bool, act: str | None) -> None:
        geometry = {name: getattr(source, name) for name in ("kernel_size", "stride", "padding", "dilation", "groups")}
        nn.Conv2d.__init__(self, source.in_channels, source.out_channels, **geometry, device="meta")
        self.weight, self.bias = source.weight, source.bias
        self.same_pad = same_pad
        self.act = act

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, same_pad={self.same_pad}, act={self.act}"

    def _convolve(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if self.same_pad:
            x, padding = pad_same(x, list(self.kernel_size), list(self.stride), list(self.dilation))
            return F.conv2d(x, self.weight, bias, self.stride, padding, self.dilation, self.groups)
        # Not through a list: the TorchScript-based ONNX exporter needs to see that the padding is a constant.
        return F.conv2d(x, self.weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def forward(self, x: Tensor, residual: Tensor | None = None, act: str | None = None) -> Tensor:
        """The activation defaults to the layer's own."""
        return finish(self._convolve(x, self.bias), residual, self.act if act is None else act)

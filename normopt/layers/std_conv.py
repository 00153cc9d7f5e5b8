"""Trainable weight-standardised convolutions, with timm's checkpoint keys."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normopt.layers.same_conv import pad_same


class StandardizedConv2d(nn.Conv2d):
    """Takes over the parameters of one of timm's four StdConv classes. Subclasses spell the standardisation."""

    gain: nn.Parameter | None

    def __init__(self, source: nn.Conv2d) -> None:
        geometry = {name: getattr(source, name) for name in ("kernel_size", "stride", "padding", "dilation", "groups")}
        super().__init__(source.in_channels, source.out_channels, **geometry, device="meta")
        self.weight, self.bias = source.weight, source.bias
        self.register_parameter("gain", getattr(source, "gain", None))
        self.eps: float = vars(source)["eps"]
        self.scale: float = getattr(source, "scale", 1.0)
        self.same_pad: bool = getattr(source, "same_pad", False)

    def standardize(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        weight = self.standardize(self.weight.flatten(1)).reshape_as(self.weight)
        if self.gain is not None:
            weight = weight * (self.gain * self.scale)
        if self.same_pad:
            x, padding = pad_same(x, list(self.kernel_size), list(self.stride), list(self.dilation))
            return F.conv2d(x, weight, self.bias, self.stride, padding, self.dilation, self.groups)
        return F.conv2d(x, weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


class LayerNormConv2d(StandardizedConv2d):
    """Standardises with one fused `layer_norm`."""

    def standardize(self, rows: Tensor) -> Tensor:
        return F.layer_norm(rows, [rows.shape[1]], eps=self.eps)


class SplitStdConv2d(StandardizedConv2d):
    """Standardises with a separate mean and variance, which every backend lowers."""

    def standardize(self, rows: Tensor) -> Tensor:
        wide = rows if rows.dtype == torch.float64 else rows.float()  # squares of small fp16 weights underflow
        centred = wide - wide.mean(1, keepdim=True)
        return (centred * torch.rsqrt(centred.square().mean(1, keepdim=True) + self.eps)).to(rows.dtype)

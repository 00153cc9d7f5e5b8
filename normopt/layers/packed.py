"""Layers whose weight is packed once, instead of on every call, and that can add a residual and activate.

`weight` stays the source of truth. With gradients, autocast, tracing, another device or another dtype, they run as
the plain layers do.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normopt.layers.epilogue_conv import EpilogueConv2d
from normopt.layers.inference import ForInference
from normopt.layers.layout import has_channels_last_strides
from normopt.ops.activations import finish
from normopt.ops.backend import run
from normopt.ops.native.convolution import Convolver, Geometry
from normopt.ops.onednn import OneDnnConvolver

_POINTWISE = tuple(Geometry())


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, _: Any, residual: Tensor | None, act: str | None) -> Tensor:
    return finish(F.linear(x, weight, bias), residual, act)


class PackedConv2d(EpilogueConv2d):
    """Returns channels_last tensors."""

    def __init__(self, source: nn.Conv2d, same_pad: bool, act: str | None, convolver: Convolver | OneDnnConvolver):
        super().__init__(source, same_pad, act)
        self._convolver = convolver

    @torch.jit.unused
    def lay_out_weight(self, for_torch: bool) -> None:
        """torch's convolution is faster on a channels_last weight, but its tools, such as `prune`, fail on one."""
        weight = self._parameters.get("weight")
        self._was_channels_last = vars(self).get("_was_channels_last") or has_channels_last_strides(self.weight)
        if weight is not None and self._was_channels_last:
            layout = torch.channels_last if for_torch else torch.contiguous_format
            data = torch.empty_like(weight, memory_format=layout).copy_(weight.detach())
            if for_torch:  # in a copy, which may share its parameters
                self.weight = nn.Parameter(data, weight.requires_grad)
            else:
                weight.data = data

    def forward(self, x: Tensor, residual: Tensor | None = None, act: str | None = None) -> Tensor:
        if act is None:
            act = self.act
        if torch.jit.is_scripting():
            return finish(self._convolve(x, self.bias), residual, act)
        else:
            weight, bias = _weight_and_bias(self)
            geometry = self.stride, None if self.same_pad else self.padding, self.dilation, self.groups
            return run(self._convolver, self._conv2d, x, weight, bias, geometry, residual, act)

    def _conv2d(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, _: Any, residual: Tensor | None, act: str | None
    ) -> Tensor:
        return finish(self._convolve(x, bias), residual, act)


class PackedLinear(ForInference, nn.Linear):
    def __init__(self, source: nn.Linear, act: str | None) -> None:
        nn.Linear.__init__(self, source.in_features, source.out_features, device="meta")
        self.weight, self.bias = source.weight, source.bias
        self.act = act
        self._convolver = Convolver()

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, act={self.act}"

    def forward(self, x: Tensor, residual: Tensor | None = None, act: str | None = None) -> Tensor:
        """`act(linear(x) + residual)`. The activation defaults to the layer's own."""
        if act is None:
            act = self.act
        if torch.jit.is_scripting():
            return finish(F.linear(x, self.weight, self.bias), residual, act)
        else:
            return run(self._convolver, _linear, x, *_weight_and_bias(self), _POINTWISE, residual, act)


def _weight_and_bias(layer: nn.Conv2d | nn.Linear) -> tuple[Any, Tensor | None]:
    try:
        return layer._parameters["weight"], layer._parameters["bias"]  # several times quicker than the attributes
    except KeyError:  # as after pruning
        return layer.weight, layer.bias

"""The convolutions that torch's CPU library, oneDNN, gets wrong in channels_last at some narrow input."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from normopt.graph.dataflow import Op, Value

_WIDEST_VECTOR = 16


def _fails(weight: Sequence[int], stride: Any, padding: Any, dilation: Any, groups: int, trains: bool) -> bool:
    stride, padding, dilation = (x if isinstance(x, tuple | list) else [x] for x in (stride, padding, dilation))
    # The weight's gradient overruns a buffer where a strided 1x1 kernel reads less than a vector of channels.
    if trains and max(stride) > 1 and max(weight[2:]) == 1 and groups == 1 and weight[1] < _WIDEST_VECTOR:
        return True
    if stride[-1] == 1:
        return False
    # The process crashes where no window of a row meets the input.
    crashes = not isinstance(padding[-1], str) and padding[-1] > (weight[-1] - 1) * dilation[-1]
    # With one input channel, a result that is one pixel wide has other numbers.
    return crashes or (weight[1] * groups == 1 and weight[-1] > 1 and 1 in stride[:-1])


def is_fragile(op: Op, trains: bool) -> bool:
    if op.name not in ("conv2d", "conv3d") or not isinstance(weight := op.arg(1, "weight"), Value):
        return False
    geometry = op.arg(3, "stride", 1), op.arg(4, "padding", 0), op.arg(5, "dilation", 1), op.arg(6, "groups", 1)
    return _fails(weight.shape, *geometry, trains)


def is_fragile_layer(layer: nn.Module, trains: bool) -> bool:
    if not isinstance(layer, nn.Conv2d | nn.Conv3d):
        return False
    weight = layer.out_channels, layer.in_channels // layer.groups, *layer.kernel_size
    return _fails(weight, layer.stride, layer.padding, layer.dilation, layer.groups, trains)

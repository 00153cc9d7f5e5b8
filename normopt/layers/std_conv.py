"""Trainable weight-standardised convolutions, under the checkpoint keys of the layer that they replace."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normopt import ops
from normopt.ops.padding import pad_same


@dataclass(frozen=True)
class Standardization:
    """The weight is `gain * factor * (w - mean) / sqrt(biased variance + eps)`, for each output channel."""

    eps: float
    factor: float = 1.0
    gain_name: str | None = None
    same_pad: bool = False
    calibrated: bool = False  # whether `eps` stands in for one that the original puts elsewhere


class StandardizedConv2d(nn.Conv2d):
    """Takes over the parameters and buffers of `source`. Subclasses spell the standardisation."""

    def __init__(self, source: nn.Module, geometry: dict[str, Any], form: Standardization) -> None:
        outputs, inputs, height, width = source.get_parameter("weight").shape
        super().__init__(inputs * geometry["groups"], outputs, (height, width), **geometry, device="meta")
        self._parameters, self._buffers = dict(source._parameters), dict(source._buffers)
        self._non_persistent_buffers_set = set(source._non_persistent_buffers_set)
        for name in ("bias", "gain") if form.gain_name is None else ("bias",):
            self._parameters.setdefault(name, None)
        self.root_eps, self.factor, self.gain_name = form.eps, form.factor, form.gain_name or "gain"
        self.same_pad, self.calibrated = form.same_pad, form.calibrated

    def standardize(self, gain: Tensor | None) -> Tensor:
        """`gain` has the shape (channels, 1, 1, 1), and includes the factor."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            gain: Tensor | None = self.gain  # type: ignore[assignment]
        else:
            gain = getattr(self, self.gain_name)
        if gain is not None:
            weight = self.standardize(gain.reshape(-1, 1, 1, 1) * self.factor)
        else:
            weight = self.standardize(None) if self.factor == 1 else self.standardize(None) * self.factor
        if self.same_pad:
            x, padding = pad_same(x, list(self.kernel_size), list(self.stride), list(self.dilation))
            return self.convolve(x, weight, padding)
        if self.padding_mode == "zeros" and not isinstance(self.padding, str):
            return self.convolve(x, weight, list(self.padding))
        return self._conv_forward(x, weight, self.bias)

    def convolve(self, x: Tensor, weight: Tensor, padding: list[int]) -> Tensor:
        return F.conv2d(x, weight, self.bias, self.stride, padding, self.dilation, self.groups)


def _layer_norm(weight: Tensor, gain: Tensor | None, eps: float) -> Tensor:
    rows = weight.flatten(1)
    unit = F.layer_norm(rows, [rows.shape[1]], eps=eps).reshape_as(weight)
    return unit if gain is None else unit * gain


class LayerNormConv2d(StandardizedConv2d):
    """Standardises with one fused `layer_norm`."""

    def standardize(self, gain: Tensor | None) -> Tensor:
        return _layer_norm(self.weight, gain, self.root_eps)


class SplitStdConv2d(StandardizedConv2d):
    """Standardises with a separate mean and variance, which every backend lowers."""

    def standardize(self, gain: Tensor | None) -> Tensor:
        wide = self.weight if self.weight.dtype == torch.float64 else self.weight.float()  # fp16 squares underflow
        centred = wide - wide.mean([1, 2, 3], keepdim=True)
        scale = torch.rsqrt((centred * centred).mean([1, 2, 3], keepdim=True) + self.root_eps)
        return (centred * (scale if gain is None else scale * gain)).to(self.weight.dtype)


class KernelStdConv2d(StandardizedConv2d):
    """Standardises and convolves with `normopt.ops`."""

    def convolve(self, x: Tensor, weight: Tensor, padding: list[int]) -> Tensor:
        if torch.jit.is_scripting():
            return F.conv2d(x, weight, self.bias, self.stride, padding, self.dilation, self.groups)
        else:
            return ops.conv2d(x, weight, self.bias, self.stride, padding, self.dilation, self.groups)

    def standardize(self, gain: Tensor | None) -> Tensor:
        if torch.jit.is_scripting():
            return _layer_norm(self.weight, gain, self.root_eps)
        else:
            return ops.standardize_weight(self.weight, gain, self.root_eps)

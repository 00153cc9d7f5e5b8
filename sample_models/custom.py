"""Models as people write them by hand, with the habits that cost most on a TPU."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm


class StdMeanConv2d(nn.Conv2d):
    """Scaled weight standardisation as in early NFNet code: `std_mean`, with eps added to the standard deviation."""

    eps = 1e-5

    def forward(self, x: Tensor) -> Tensor:
        std, mean = torch.std_mean(self.weight, dim=[1, 2, 3], keepdim=True, unbiased=False)
        weight = self.weight[0].numel() ** -0.5 * (self.weight - mean) / (std + self.eps)
        return self._conv_forward(x, weight, self.bias)


def tiny_std_mean(num_classes: int = 10, in_chans: int = 3) -> nn.Module:
    """Standardised convolutions of its own, whose eps is not where `layer_norm` has it."""
    layers: list[nn.Module] = []
    for inputs, outputs in ((in_chans, 16), (16, 24), (24, 32)):
        layers += [StdMeanConv2d(inputs, outputs, 3, 2, 1, bias=False), nn.GroupNorm(4, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, num_classes))


class MaxNormLinear(nn.Linear):
    """Limits the norm of each class's weights."""

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, torch.renorm(self.weight, 2, 0, 0.5), self.bias)


class FallbackNet(nn.Module):
    def __init__(self, num_classes: int, in_chans: int) -> None:
        super().__init__()
        self.conv = weight_norm(nn.Conv2d(in_chans, 8, 3, 2, 1))
        self.pool = nn.AdaptiveMaxPool2d(7)
        self.head = MaxNormLinear(8 * 3 * 3, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        x = F.adaptive_avg_pool2d(self.pool(F.relu(self.conv(x))), 3)
        return self.head(x.flatten(1).renorm(2, 0, 4.0))


def tiny_fallbacks(num_classes: int = 10, in_chans: int = 3) -> nn.Module:
    """`weight_norm`, `renorm` and pooling with uneven windows, all of which torch-xla runs on the host."""
    return FallbackNet(num_classes, in_chans)

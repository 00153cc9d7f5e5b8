"""timm's own architectures at toy size, one for each way of normalising."""

from functools import partial
from typing import Any

from timm.layers import GroupNormAct, StdConv2d
from timm.models.densenet import DenseNet
from timm.models.nfnet import NfCfg, NormFreeNet
from timm.models.resnet import BasicBlock, ResNet
from timm.models.resnetv2 import ResNetV2
from torch import nn


def tiny_resnet(num_classes: int = 10, in_chans: int = 3) -> nn.Module:
    """BatchNorm after every convolution."""
    block: Any = BasicBlock  # timm's annotation asks for an instance
    return ResNet(block, (1, 1, 1, 1), channels=(16, 16, 24, 24), num_classes=num_classes, in_chans=in_chans)


def tiny_nfnet(num_classes: int = 10, in_chans: int = 3) -> nn.Module:
    """Scaled standardised convolutions with "same" padding, squeeze-and-excite, and constant gains."""
    config = NfCfg(
        depths=(1, 1),  # type: ignore[arg-type]
        channels=(32, 48),  # type: ignore[arg-type]
        stem_type="deep_quad",
        stem_chs=32,
        group_size=8,
        bottle_ratio=0.5,
        num_features=64,
        extra_conv=True,
        gamma_in_act=True,
        same_padding=True,
        skipinit=True,
        act_layer="gelu",
        attn_layer="se",
        attn_kwargs={"rd_ratio": 0.5},
    )
    return NormFreeNet(config, num_classes=num_classes, in_chans=in_chans)


def tiny_bit(num_classes: int = 10, in_chans: int = 3) -> nn.Module:
    """Standardised convolutions and GroupNorm."""
    return ResNetV2(
        [1, 1],
        channels=(32, 64),
        stem_chs=16,
        stem_type="fixed",
        conv_layer=partial(StdConv2d, eps=1e-8),
        norm_layer=partial(GroupNormAct, num_groups=4),
        num_classes=num_classes,
        in_chans=in_chans,
    )


def tiny_densenet(num_classes: int = 10, in_chans: int = 3) -> nn.Module:
    """BatchNorm after concatenations, where it cannot be folded."""
    return DenseNet(growth_rate=8, block_config=(2, 2), bn_size=2, num_classes=num_classes, in_chans=in_chans)

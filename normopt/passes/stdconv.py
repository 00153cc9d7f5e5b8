from dataclasses import dataclass
from typing import ClassVar

from timm.layers import ScaledStdConv2d, ScaledStdConv2dSame, StdConv2d, StdConv2dSame
from torch import nn
from torch.nn.utils import parametrize

from normopt.graph.recording import Recording
from normopt.graph.trace import Refused
from normopt.layers.std_conv import LayerNormConv2d, SplitStdConv2d, StandardizedConv2d
from normopt.passes import weighted
from normopt.passes.base import Pass, Plan

_KNOWN = (StdConv2d, StdConv2dSame, ScaledStdConv2d, ScaledStdConv2dSame, LayerNormConv2d, SplitStdConv2d)


@dataclass(frozen=True)
class _Respell(Pass):
    layer: ClassVar[type[StandardizedConv2d]]
    trainable = True

    def plan(self, recording: Recording, plan: Plan) -> None:
        ops = [op for op in recording.first_runs() if weighted.is_weighted(op) and weighted.has_computed_weight(op)]
        for module in dict.fromkeys(op.frame.module for op in ops if type(op.frame.module) is not self.layer):
            with plan.considering(module):
                recording.require_replaceable(module)
                if type(module) not in _KNOWN or parametrize.is_parametrized(module) or "weight" in vars(module):
                    raise Refused("it is not one of timm's StdConv classes; bake-weights handles any class")
                assert isinstance(module, nn.Conv2d)
                plan.edits.swap(module, self.layer(module), equivalent=True)
                plan.match(module, self.layer.__name__)


@dataclass(frozen=True)
class StdConvLayerNorm(_Respell):
    """Standardise the weights of timm's StdConv layers with layer_norm, keeping them trainable."""

    name = "stdconv-layernorm"
    layer = LayerNormConv2d


@dataclass(frozen=True)
class StdConvSplit(_Respell):
    """Standardise the weights of timm's StdConv layers with a separate mean and variance, keeping them trainable."""

    name = "stdconv-split"
    layer = SplitStdConv2d

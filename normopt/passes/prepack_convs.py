from dataclasses import dataclass

import torch
from timm.layers import Conv2dSame
from torch import nn

from normopt.graph.recording import Recording
from normopt.graph.trace import Refused
from normopt.layers.layout import has_channels_last_strides
from normopt.layers.packed_conv import PackedConv2d, onednn_works
from normopt.layers.same_conv import SameConv2d
from normopt.passes.base import Pass, Plan
from normopt.passes.fusion import take_activation


@dataclass(frozen=True)
class PrepackConvs(Pass):
    """Pack each 2-D convolution's weight for oneDNN once, and run the activation after it in its epilogue."""

    name = "prepack-convs"
    optional = True

    fuse_activation: bool = True

    def plan(self, recording: Recording, plan: Plan) -> None:
        main = set(recording.main.frames)
        for module, frames in recording.calls.items():
            if not isinstance(module, nn.Conv2d) or type(module) is PackedConv2d:
                continue
            with plan.considering(module):
                recording.require_changeable(module)
                if type(module) not in (nn.Conv2d, Conv2dSame, SameConv2d) or "weight" not in module._parameters:
                    raise Refused("it is not a plain convolution")
                if any(frame.keywords for frame in frames):
                    raise Refused("it is called with a keyword argument")
                if not onednn_works():
                    raise Refused("this build of torch has no oneDNN convolutions")
                if plan.dtype != torch.float32 or not module.weight.is_cpu:
                    raise Refused("packed convolutions are for float32 on the CPU")
                if not has_channels_last_strides(module.weight):
                    raise Refused("it is not in channels_last; run channels-last first")
                if module.padding_mode != "zeros" or isinstance(module.padding, str):
                    raise Refused("its padding is not a number of zeros")
                results = [frame.outputs[0] for frame in frames]
                act = take_activation(plan.edits, results) if self.fuse_activation else None
                # Room for each shape of one forward pass, and for one more: a last, smaller batch.
                shapes = len({frame.inputs[0].shape for frame in frames if frame in main}) + 1
                layer = PackedConv2d(module, type(module) is not nn.Conv2d, act, shapes)
                plan.edits.swap(module, layer, equivalent=True)
                plan.match(module, f"packed, with {act}" if act else "packed")

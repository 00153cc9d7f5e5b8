from dataclasses import dataclass

from torch import nn

from normopt.graph.recording import Recording
from normopt.layers.epilogue_conv import EpilogueConv2d
from normopt.passes.analysis.fusion import own_activation, require_plain_conv
from normopt.passes.base import Pass, Plan


@dataclass(frozen=True)
class ConvEpilogue(Pass):
    """Let each 2-D convolution apply its bias, a residual and an activation, which a GPU can do in one pass."""

    name = "conv-epilogue"
    optional = True
    local = True

    def plan(self, recording: Recording, plan: Plan) -> None:
        for module, frames in recording.calls.items():
            if isinstance(module, nn.Conv2d) and not isinstance(module, EpilogueConv2d):
                with plan.considering(module):
                    require_plain_conv(recording, module)
                    act = own_activation(plan, frames)
                    plan.edits.swap(module, EpilogueConv2d(module, type(module) is not nn.Conv2d, act), equivalent=True)
                    plan.match(module, f"with {act}" if act else "alone")

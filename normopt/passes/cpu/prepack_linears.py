from dataclasses import dataclass

from timm.layers import Linear
from torch import nn

from normopt.graph.recording import Recording
from normopt.layers.packed import PackedLinear
from normopt.passes.analysis.fusion import (
    own_activation,
    require_float32_kernels,
    require_plain,
)
from normopt.passes.base import Pass, Plan


@dataclass(frozen=True)
class PrepackLinears(Pass):
    """Pack each Linear layer's weight once, and run the activation after it in its epilogue."""

    name = "prepack-linears"
    optional = True
    local = True

    def plan(self, recording: Recording, plan: Plan) -> None:
        for module, frames in recording.calls.items():
            if isinstance(module, nn.Linear) and type(module) in (nn.Linear, Linear) and module is not recording.model:
                with plan.considering(module):
                    require_plain(recording, module)
                    require_float32_kernels(plan, frames)
                    act = own_activation(plan, frames)
                    plan.edits.swap(module, PackedLinear(module, act), equivalent=True)
                    plan.match(module, f"packed, with {act}" if act else "packed")

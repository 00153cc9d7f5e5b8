from dataclasses import dataclass

from timm.layers import Conv2dSame

from normopt.graph.modules import shell
from normopt.graph.recording import Recording
from normopt.layers.same_conv import SameConv2d
from normopt.passes.base import Pass, Plan


@dataclass(frozen=True)
class StaticPadding(Pass):
    """Compute "same" padding so that exports hold it as a constant, inside the convolution where it is even."""

    name = "static-padding"
    trainable = True

    def plan(self, recording: Recording, plan: Plan) -> None:
        for module in recording.calls:
            if type(module) is Conv2dSame:
                with plan.considering(module):
                    recording.require_replaceable(module)
                    layer = shell(module)
                    layer.__class__ = SameConv2d  # type: ignore[assignment]
                    plan.edits.swap(module, layer, equivalent=True)
                    plan.match(module, "SameConv2d")

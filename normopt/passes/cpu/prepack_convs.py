import dataclasses
from dataclasses import dataclass

from torch import nn

from normopt.errors import choose
from normopt.graph.dataflow import Refused
from normopt.graph.recording import Recording
from normopt.layers.layout import has_channels_last_strides
from normopt.layers.packed import PackedConv2d
from normopt.ops import engines
from normopt.passes.analysis.algebra import is_round
from normopt.passes.analysis.fusion import (
    own_activation,
    require_float32,
    require_plain_conv,
)
from normopt.passes.base import Pass, Plan


@dataclass(frozen=True)
class PrepackConvs(Pass):
    """Pack each 2-D convolution's weight once, and run the activation after it in its epilogue."""

    name = "prepack-convs"
    optional = True
    local = True

    fuse_activation: bool = True
    engine: str = "auto"  # or "bundled" or "onednn"; where that one is missing, the other
    winograd: bool = True

    def __post_init__(self) -> None:
        choose("engine", self.engine, ("auto", "bundled", "onednn"))

    def alternatives(self) -> list[Pass]:
        return [dataclasses.replace(self, engine=other) for other in engines.available()[1:] if self.engine == "auto"]

    def is_proven(self) -> bool:
        return engines.is_proven()

    def plan(self, recording: Recording, plan: Plan) -> None:
        main, available = set(recording.main.frames), engines.available()
        for module, frames in recording.calls.items():
            if not isinstance(module, nn.Conv2d) or type(module) is PackedConv2d:
                continue
            with plan.considering(module):
                require_plain_conv(recording, module)
                if not available:
                    raise Refused("the bundled kernels are not built, and this torch has no oneDNN convolutions")
                require_float32(plan, frames)
                if not has_channels_last_strides(module.weight) or not all(f.outputs[0].channels_last for f in frames):
                    raise Refused("it is not in channels_last; run channels-last first")
                act = own_activation(plan, frames) if self.fuse_activation else None
                # Room for each shape of one forward pass, and for one more: a last, smaller batch.
                shapes = len({frame.inputs[0].shape for frame in frames if frame in main}) + 1
                convolver = engines.convolver(self.engine, self.winograd and not is_round(module.weight), shapes)
                layer = PackedConv2d(module, type(module) is not nn.Conv2d, act, convolver)
                plan.edits.swap(module, layer, equivalent=True)
                plan.match(module, f"packed, with {act}" if act else "packed")

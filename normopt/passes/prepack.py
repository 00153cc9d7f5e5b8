"""Pack the weights of convolutions and linear layers once, instead of on every call."""

import dataclasses
import platform
from dataclasses import dataclass

from timm.layers import Linear
from torch import nn

from normopt import ops
from normopt.errors import choose
from normopt.graph.recording import Recording
from normopt.graph.trace import Refused
from normopt.layers.layout import has_channels_last_strides
from normopt.layers.onednn import OneDnnConvolver, onednn_works
from normopt.layers.packed import PackedConv2d, PackedLinear
from normopt.ops.native.convolution import Convolver
from normopt.passes.base import Pass, Plan
from normopt.passes.fusion import (
    own_activation,
    require_float32,
    require_float32_kernels,
    require_plain,
    require_plain_conv,
)


def _engines() -> list[str]:
    """Those that this install has, the likeliest to be fastest first."""
    status = ops.native_status()
    hobbled = not status.threaded or (status.instruction_set == "portable" and platform.machine() == "x86_64")
    order = ("onednn", "bundled") if hobbled else ("bundled", "onednn")
    return [engine for engine in order if (status.available if engine == "bundled" else onednn_works())]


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
        return [dataclasses.replace(self, engine=other) for other in _engines()[1:] if self.engine == "auto"]

    def plan(self, recording: Recording, plan: Plan) -> None:
        main, engines = set(recording.main.frames), _engines()
        for module, frames in recording.calls.items():
            if not isinstance(module, nn.Conv2d) or type(module) is PackedConv2d:
                continue
            with plan.considering(module):
                require_plain_conv(recording, module)
                if not engines:
                    raise Refused("the bundled kernels are not built, and this torch has no oneDNN convolutions")
                require_float32(plan, frames)
                if not has_channels_last_strides(module.weight):
                    raise Refused("it is not in channels_last; run channels-last first")
                act = own_activation(plan, frames) if self.fuse_activation else None
                convolver: Convolver | OneDnnConvolver = Convolver(self.winograd)
                if (self.engine if self.engine in engines else engines[0]) == "onednn":
                    # Room for each shape of one forward pass, and for one more: a last, smaller batch.
                    convolver = OneDnnConvolver(len({frame.inputs[0].shape for frame in frames if frame in main}) + 1)
                layer = PackedConv2d(module, type(module) is not nn.Conv2d, act, convolver)
                plan.edits.swap(module, layer, equivalent=True)
                plan.match(module, f"packed, with {act}" if act else "packed")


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

from dataclasses import dataclass

import torch
from torch import nn

from normopt.graph.recording import Recording
from normopt.graph.trace import Refused
from normopt.layers.max_pool import NativeMaxPool2d
from normopt.passes.base import Pass, Plan
from normopt.passes.fusion import require_float32_kernels


@dataclass(frozen=True)
class NativePools(Pass):
    """Run max pooling on a bundled kernel, which unlike torch's does not work out indices."""

    name = "native-pools"
    optional = True
    local = True

    def plan(self, recording: Recording, plan: Plan) -> None:
        for module, frames in recording.calls.items():
            if type(module) is nn.MaxPool2d and all(frame.tensors_only for frame in frames):
                with plan.considering(module):
                    recording.require_replaceable(module)
                    require_float32_kernels(plan, frames)
                    window = [torch.tensor(n).unique() for n in (module.kernel_size, module.stride, module.padding)]
                    if module.return_indices or module.dilation not in (1, (1, 1)) or max(map(len, window)) > 1:
                        raise Refused("it returns indices, or its window is dilated or not square")
                    kernel, stride, padding = map(int, window)
                    layer = NativeMaxPool2d(kernel, stride, padding, ceil_mode=module.ceil_mode)
                    plan.edits.swap(module, layer, equivalent=True)
                    plan.match(module, "max_pool2d")

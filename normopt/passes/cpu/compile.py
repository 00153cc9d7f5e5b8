import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from normopt.graph.dataflow import Cause, Refused
from normopt.graph.recording import Recording
from normopt.passes.analysis.fusion import require_kernels
from normopt.passes.base import Pass, Plan
from normopt.replay.cpu import CpuPlanner
from normopt.replay.replayer import Planner

_LAYERS = nn.modules.conv._ConvNd, nn.Linear
_FUNCTIONS = {"linear", *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3))}


@dataclass(frozen=True)
class Compile(Pass):
    """Run the model's calls as native programs on the bundled kernels, without its Python code."""

    name = "compile"
    optional = True
    local = True

    winograd: bool = True

    @property
    def planner(self) -> Callable[[], Planner]:
        return functools.partial(CpuPlanner, winograd=self.winograd)

    def plan(self, recording: Recording, plan: Plan) -> None:
        layers: set[nn.Module] = {module for module in recording.model.modules() if isinstance(module, _LAYERS)}
        layers |= {op.frame.module for op in recording.main.ops if op.name in _FUNCTIONS}
        if layers - recording.excluded:
            with plan.considering(recording.model):
                require_kernels()
                devices = {value.device.type for frame in recording.main.frames for value in frame.inputs}
                if plan.dtype != torch.float32 or devices - {"cpu"}:
                    raise Refused(
                        Cause("the kernels are for float32 on the CPU", "Convert a float32 model that is on the CPU.")
                    )
                plan.match(recording.model, "as native programs")

from collections.abc import Callable
from dataclasses import dataclass

from normopt.graph.recording import Recording
from normopt.layers.inference import ForInference
from normopt.passes.analysis.fusion import require_kernels
from normopt.passes.base import Pass, Plan
from normopt.replay.cuda import CudaPlanner
from normopt.replay.replayer import Planner


@dataclass(frozen=True)
class CudaGraphs(Pass):
    """Run a call that repeats on a GPU as one CUDA graph of fused kernels, where that is right and faster."""

    name = "cuda-graphs"
    local = True  # and not optional, as each shape has a trial of its own

    @property
    def planner(self) -> Callable[[], Planner]:
        return CudaPlanner

    def plan(self, recording: Recording, plan: Plan) -> None:
        if any(isinstance(module, ForInference) for module in recording.model.modules()):
            with plan.considering(recording.model):
                require_kernels()  # for the guards
                plan.match(recording.model, "on a GPU, from the third call of a shape on")

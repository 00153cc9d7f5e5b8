from dataclasses import dataclass

from torch import nn

from normopt.graph.modules import is_ours
from normopt.graph.recording import Recording
from normopt.graph.rerouting import rerouted, substitutes_of
from normopt.layers.training_calls import KERNELS
from normopt.passes.base import Pass, Plan


@dataclass(frozen=True)
class TrainingKernels(Pass):
    """Run 2-D convolutions, linear layers, activations and their arithmetic on the bundled kernels, to train."""

    name = "training-kernels"
    trainable = True
    optional = True

    def plan(self, recording: Recording, plan: Plan) -> None:
        calls: dict[nn.Module, set[str]] = {}
        for op in recording.first_runs():
            if op.name in KERNELS:
                calls.setdefault(op.frame.module, set()).add(op.name)
        for module, names in calls.items():
            if not is_ours(type(module)) and not names <= substitutes_of(module).keys():
                with plan.considering(module):
                    recording.require_replaceable(module)
                    plan.edits.swap(module, rerouted(recording, module, KERNELS), equivalent=True)
                    plan.match(module, ", ".join(sorted(names)))

"""What the passes share that give a torch function an exact substitute."""

import contextlib
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from normopt import trees
from normopt.graph.calls import invoke
from normopt.graph.dataflow import Refused
from normopt.graph.modules import duplicate
from normopt.graph.recording import Recording
from normopt.graph.rerouting import Substitutes, Survey, rerouted
from normopt.graph.state import unchanged
from normopt.passes.base import Pass, Plan
from normopt.verification.training import training_batch


@dataclass(frozen=True)
class Substitution(Pass):
    substitutes: ClassVar[Substitutes]
    trainable = True

    any_size: bool = False  # also for calls that need a substitute only at another size than the example's

    def plan(self, recording: Recording, plan: Plan) -> None:
        found = {recording.model.get_submodule(path): names for path, names in self._survey(plan).items()}
        unfolds = [op for trace in recording.traces for op in trace.ops if op.name == "unfold"]
        written = [op for op in unfolds if any(time > op.time for time in op.inputs[0].memory.writes)]
        for module, names in found.items():
            with plan.considering(module):
                if any(child in found for child in module.modules() if child in recording.excluded):
                    raise Refused("excluded by --exclude, or around a module that is")
                if "unfold" in self.substitutes and any(op.frame.within(module) for op in written):
                    raise Refused("it writes to a tensor that `unfold` has a view of, and the substitute makes a copy")
                plan.edits.swap(module, rerouted(recording, module, self.substitutes), equivalent=True)
                plan.match(module, ", ".join(sorted(names)))

    def later(self, *args: Any, **kwargs: Any) -> bool:
        """Whether a call that needs no substitute now would at another size."""
        return False

    def _survey(self, plan: Plan) -> dict[str, set[str]]:
        """The calls that each module makes: in eval mode, and if it is to train, in that too."""
        model, workload = plan.recording.model, plan.recording.workload
        model = duplicate(model) if plan.trainable else model
        survey = Survey(self.substitutes, model, self.later if self.any_size else None)
        with unchanged(model), torch.no_grad(), survey:
            invoke(model, *trees.fresh(workload.example))
            if self.any_size and workload.other_resolution:  # where a ViT resizes its position embedding
                invoke(model, *trees.fresh(workload.other_resolution))
            if plan.trainable:
                with contextlib.suppress(Exception):  # a detector needs targets
                    invoke(model.train(), *trees.fresh(training_batch(workload.example, workload.other_batch)))
        return survey.found

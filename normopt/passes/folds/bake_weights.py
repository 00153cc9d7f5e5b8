from dataclasses import dataclass

from normopt.graph.computed_weights import is_wrapped, unwrapped
from normopt.graph.dataflow import Op
from normopt.graph.recording import Recording
from normopt.passes.analysis import weighted
from normopt.passes.base import Pass, Plan


@dataclass(frozen=True)
class BakeWeights(Pass):
    """Store each weight that is computed from parameters alone, such as a standardised one, in a plain layer."""

    name = "bake-weights"

    def plan(self, recording: Recording, plan: Plan) -> None:
        wrapped = [module for module in recording.calls if is_wrapped(module)]
        for module in wrapped:
            with plan.considering(module):
                recording.require_replaceable(module)
                plan.edits.swap(module, unwrapped(module))
                plan.match(module, "baked")
        done: set[Op] = set()
        for op in recording.first_runs():
            module = op.frame.module
            if weighted.is_weighted(op) and weighted.has_computed_weight(op) and module not in wrapped:
                with plan.considering(module):
                    if op not in done:
                        layer = weighted.WeightedLayer(plan.edits, op)
                        layer.set_weights(layer.weight, layer.bias)
                        done.update(layer.runs)
                        plan.match(module, "baked")

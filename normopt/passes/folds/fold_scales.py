from dataclasses import dataclass

from normopt.graph.recording import Recording
from normopt.passes.analysis.folding import Folding
from normopt.passes.analysis.norms import arithmetic_runs
from normopt.passes.base import Pass, Plan


@dataclass(frozen=True)
class FoldScales(Pass):
    """Fold constant factors, such as NFNet's gains and LayerScale, into neighbouring weights."""

    name = "fold-scales"

    def plan(self, recording: Recording, plan: Plan) -> None:
        folding = Folding(plan, compensate=True)
        for run in arithmetic_runs(list(recording.first_runs())):
            if not run.is_batch_norm and any("mul" in op.name or "div" in op.name for op in run.ops):
                with plan.considering(run.ops[0].frame.module):
                    folding.remove(run.ops[0])
        folding.finish()

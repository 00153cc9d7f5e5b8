from dataclasses import dataclass

from normopt.graph.recording import Recording
from normopt.passes.analysis.folding import Folding
from normopt.passes.analysis.norms import batch_norm_starts
from normopt.passes.base import Pass, Plan


@dataclass(frozen=True)
class FoldBatchNorm(Pass):
    """Fold each BatchNorm into the convolution or Linear before it, or else into the one after it."""

    name = "fold-bn"

    def plan(self, recording: Recording, plan: Plan) -> None:
        folding = Folding(plan)
        for op in batch_norm_starts(list(recording.first_runs())):
            with plan.considering(op.frame.module):
                folding.remove(op)
        folding.finish()

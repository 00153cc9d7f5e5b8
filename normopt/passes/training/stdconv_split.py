from dataclasses import dataclass

from normopt.graph.dataflow import Op
from normopt.graph.rerouting import rerouted
from normopt.layers.split_moments import SPLIT_MOMENTS
from normopt.layers.std_conv import (
    SplitStdConv2d,
    StandardizedConv2d,
)
from normopt.passes.analysis.respelling import FUSED, Respelling
from normopt.passes.base import Plan


@dataclass(frozen=True)
class StdConvSplit(Respelling):
    """Standardise weights with a separate mean and variance, keeping them trainable. Exact wherever eps is."""

    name = "stdconv-split"
    layer = SplitStdConv2d

    def _respell(self, plan: Plan, op: Op, steps: list[Op]) -> None:
        if any(step.name in FUSED for step in steps):
            super()._respell(plan, op, steps)
        for module in dict.fromkeys(step.frame.module for step in steps if step.name in SPLIT_MOMENTS):
            if not isinstance(module, StandardizedConv2d):
                plan.edits.swap(module, rerouted(plan.recording, module, SPLIT_MOMENTS), equivalent=True)
                plan.match(module, "mean and variance split")

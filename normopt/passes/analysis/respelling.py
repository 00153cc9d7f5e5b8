"""What the passes share that standardise a weight in another way."""

from dataclasses import dataclass
from typing import Any, ClassVar

from timm.layers import ScaledStdConv2d, ScaledStdConv2dSame, StdConv2d, StdConv2dSame
from torch import nn

from normopt.graph.dataflow import Op, Refused
from normopt.graph.recording import Recording
from normopt.layers.std_conv import (
    KernelStdConv2d,
    LayerNormConv2d,
    SplitStdConv2d,
    Standardization,
    StandardizedConv2d,
)
from normopt.passes.analysis import weighted
from normopt.passes.analysis.standardization import Fit, fit, weight_ops
from normopt.passes.base import Pass, Plan

_TIMMS = (StdConv2d, StdConv2dSame, ScaledStdConv2d, ScaledStdConv2dSame)
FUSED = {"batch_norm", "layer_norm"}
_MOMENTS = {"std_mean", "var_mean", "std", "var", "mean"}


@dataclass(frozen=True)
class Respelling(Pass):
    layer: ClassVar[type[StandardizedConv2d]]
    trainable = True

    def plan(self, recording: Recording, plan: Plan) -> None:
        for op in recording.first_runs():
            module = op.frame.module
            if weighted.is_weighted(op) and type(module) is not self.layer:
                steps = weight_ops(op)
                if {step.name for step in steps} & (FUSED | _MOMENTS):
                    with plan.considering(module):
                        self._respell(plan, op, steps)

    def _respell(self, plan: Plan, op: Op, steps: list[Op]) -> None:
        module = op.frame.module
        plan.recording.require_replaceable(module)
        found = _known(module) or fit(plan.recording, op)
        remark = self._calibration(plan, found) if found.form.calibrated else ""
        plan.edits.swap(module, self.layer(module, found.geometry, found.form), equivalent=True)
        plan.match(module, self.layer.__name__ + remark, found.error if found.form.calibrated else None)

    def _calibration(self, plan: Plan, found: Fit) -> str:
        raise Refused("its eps is not under the root; stdconv-split is exact for it")


def _known(module: Any) -> Fit | None:
    """timm's classes and normopt's need no probing."""
    if type(module) in _TIMMS and "weight" in module._parameters:
        gain = "gain" if isinstance(getattr(module, "gain", None), nn.Parameter) else None
        form = Standardization(module.eps, getattr(module, "scale", 1.0), gain, getattr(module, "same_pad", False))
    elif type(module) in (LayerNormConv2d, SplitStdConv2d, KernelStdConv2d) and "weight" in module._parameters:
        form = Standardization(module.root_eps, module.factor, module.gain_name, module.same_pad)
    else:
        return None
    names = ("stride", "padding", "dilation", "groups", *(() if type(module) in _TIMMS else ("padding_mode",)))
    return Fit({name: getattr(module, name) for name in names}, form, 0.0)

from dataclasses import dataclass
from typing import Any, ClassVar

from timm.layers import ScaledStdConv2d, ScaledStdConv2dSame, StdConv2d, StdConv2dSame
from torch import nn

from normopt.graph.recording import Recording
from normopt.graph.rerouting import rerouted
from normopt.graph.trace import Op, Refused
from normopt.layers.split_moments import SPLIT_MOMENTS
from normopt.layers.std_conv import (
    KernelStdConv2d,
    LayerNormConv2d,
    SplitStdConv2d,
    Standardization,
    StandardizedConv2d,
)
from normopt.passes import weighted
from normopt.passes.base import Pass, Plan
from normopt.passes.standardization import Fit, fit, weight_ops

_TIMMS = (StdConv2d, StdConv2dSame, ScaledStdConv2d, ScaledStdConv2dSame)
_FUSED = {"batch_norm", "layer_norm"}
_MOMENTS = {"std_mean", "var_mean", "std", "var", "mean"}


@dataclass(frozen=True)
class _Respell(Pass):
    layer: ClassVar[type[StandardizedConv2d]]
    trainable = True

    def plan(self, recording: Recording, plan: Plan) -> None:
        for op in recording.first_runs():
            module = op.frame.module
            if weighted.is_weighted(op) and type(module) is not self.layer:
                steps = weight_ops(op)
                if {step.name for step in steps} & (_FUSED | _MOMENTS):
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


@dataclass(frozen=True)
class StdConvLayerNorm(_Respell):
    """Standardise weights with layer_norm, keeping them trainable. An eps outside the root is calibrated."""

    name = "stdconv-layernorm"
    layer = LayerNormConv2d

    calibrate: bool = True

    def _calibration(self, plan: Plan, found: Fit) -> str:
        if not self.calibrate:
            return super()._calibration(plan, found)
        if found.error > plan.rtol:
            raise Refused(
                f"its eps is not under the root, and the best one for layer_norm leaves an error of {found.error:.1e} "
                f"({plan.rtol:.1e} is allowed); stdconv-split is exact for it"
            )
        return f", with eps calibrated to {found.form.eps:.2e}: an error of {found.error:.1e} remains"


@dataclass(frozen=True)
class StdConvKernel(_Respell):
    """Standardise weights on the bundled kernel, keeping them trainable."""

    name = "stdconv-kernel"
    layer = KernelStdConv2d


@dataclass(frozen=True)
class StdConvSplit(_Respell):
    """Standardise weights with a separate mean and variance, keeping them trainable. Exact wherever eps is."""

    name = "stdconv-split"
    layer = SplitStdConv2d

    def _respell(self, plan: Plan, op: Op, steps: list[Op]) -> None:
        if any(step.name in _FUSED for step in steps):
            super()._respell(plan, op, steps)
        for module in dict.fromkeys(step.frame.module for step in steps if step.name in SPLIT_MOMENTS):
            if not isinstance(module, StandardizedConv2d):
                plan.edits.swap(module, rerouted(plan.recording, module, SPLIT_MOMENTS), equivalent=True)
                plan.match(module, "mean and variance split")

from dataclasses import dataclass

from normopt.graph.dataflow import Refused
from normopt.layers.std_conv import (
    LayerNormConv2d,
)
from normopt.passes.analysis.respelling import Respelling
from normopt.passes.analysis.standardization import Fit
from normopt.passes.base import Plan


@dataclass(frozen=True)
class StdConvLayerNorm(Respelling):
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

from dataclasses import dataclass

from normopt.layers.std_conv import (
    KernelStdConv2d,
)
from normopt.passes.analysis.respelling import Respelling


@dataclass(frozen=True)
class StdConvKernel(Respelling):
    """Standardise weights on the bundled kernel, keeping them trainable."""

    name = "stdconv-kernel"
    layer = KernelStdConv2d
    optional = True

from dataclasses import dataclass

from normopt.layers.adaptive_pool import POOLS
from normopt.passes.analysis.substitution import Substitution


@dataclass(frozen=True)
class AdaptivePool(Substitution):
    """Rewrite adaptive average and max pooling with uneven windows, exactly, in operators that ONNX and XLA have."""

    name = "adaptive-pool"
    substitutes = POOLS

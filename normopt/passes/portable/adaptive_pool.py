from dataclasses import dataclass
from typing import Any

from normopt.layers.adaptive_pool import POOLS, may_be_uneven
from normopt.passes.analysis.substitution import Substitution


@dataclass(frozen=True)
class AdaptivePool(Substitution):
    """Rewrite adaptive average and max pooling with uneven windows, exactly, in operators that ONNX and XLA have."""

    name = "adaptive-pool"
    substitutes = POOLS

    def later(self, *args: Any, **kwargs: Any) -> bool:
        return may_be_uneven(*args, **kwargs)

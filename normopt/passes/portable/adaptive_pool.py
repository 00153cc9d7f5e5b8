from dataclasses import dataclass
from typing import Any

from normopt.layers.adaptive_pool import POOLS, may_be_uneven
from normopt.passes.analysis.substitution import Substitution


@dataclass(frozen=True)
class AdaptivePool(Substitution):
    """Rewrite adaptive average and max pooling with uneven windows, exactly, in operators that ONNX and XLA have."""

    name = "adaptive-pool"
    substitutes = POOLS

    any_size: bool = False  # also where the windows are even at the example's size, and would not be at another

    def later(self, *args: Any, **kwargs: Any) -> bool:
        return self.any_size and may_be_uneven(*args, **kwargs)

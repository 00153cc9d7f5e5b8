from dataclasses import dataclass

from normopt.layers.bicubic import BICUBIC
from normopt.layers.norm_limits import RENORM, WEIGHT_NORM
from normopt.layers.patches import PATCHES
from normopt.passes.analysis.substitution import Substitution


@dataclass(frozen=True)
class HostFallbacks(Substitution):
    """Rewrite renorm, weight_norm, bicubic resizing, unfold and fold, exactly, in operators that XLA lowers."""

    name = "host-fallbacks"
    substitutes = {**RENORM, **WEIGHT_NORM, **BICUBIC, **PATCHES}  # noqa: RUF012

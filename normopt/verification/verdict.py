"""What a comparison found. Errors and tolerances are fractions of the scale of the original's tensor, or of a part."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Difference:
    """One tensor against the original's."""

    name: str
    error: float
    tolerance: float
    problem: str | None = None  # a NaN, another shape, or the like
    part: str | None = None  # where the error is, if that is judged on a smaller scale than the whole tensor's
    notice: str | None = None

    @property
    def passed(self) -> bool:
        return self.problem is None and self.error <= self.tolerance

    @property
    def excess(self) -> float:
        """The error in units of the tolerance."""
        if self.problem is not None or (self.error > 0 and self.tolerance == 0):
            return math.inf
        return self.error / self.tolerance if self.error else 0.0

    def describe(self) -> str:
        scale = f"its scale at {self.part}" if self.part else "its scale"
        return f"{self.name} " + (
            self.problem or f"is off by {self.error:.1e} of {scale} ({self.tolerance:.1e} is allowed)"
        )


@dataclass(frozen=True)
class SiteCheck:
    """One module's output against that of the original's module of the same name."""

    module: str
    error: float
    tolerance: float
    status: str  # "same", "rescaled" (as a fold leaves it), "moved" (it now does a neighbour's work) or "differs"


@dataclass(frozen=True)
class Verdict:
    passed: bool
    error: float  # of the output that came closest to its tolerance
    tolerance: float
    passing_rtol: float | None  # the least `rtol` that passes; None if no tolerance would
    reason: str | None = None
    culprit: str | None = None  # the first module that diverges
    culprit_pass: str | None = None
    outputs: list[Difference] = field(default_factory=list)
    sites: list[SiteCheck] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return self.passed

    @classmethod
    def of(cls, differences: Iterable[Difference]) -> "Verdict":
        """The verdict on these tensors, keeping the worst comparison of each name."""
        worst: dict[str, Difference] = {}
        largest = 0.0
        notices: dict[str | None, None] = {}
        for difference in differences:
            notices[difference.notice] = None
            largest = max(largest, difference.error)
            if difference.name not in worst or difference.excess > worst[difference.name].excess:
                worst[difference.name] = difference
        if not worst:
            return cls.failure("nothing was compared: the outputs hold no numbers")
        outputs = list(worst.values())
        closest = max(outputs, key=lambda difference: difference.excess)
        fixable = all(difference.problem is None for difference in outputs) and math.isfinite(largest)
        reason = None if closest.passed else closest.describe()
        rtol = round_up(largest) if fixable else None
        return cls(
            closest.passed,
            closest.error,
            closest.tolerance,
            rtol,
            reason,
            outputs=outputs,
            notices=list(filter(None, notices)),
        )

    @classmethod
    def failure(cls, reason: str) -> "Verdict":
        return cls(False, math.inf, 0.0, None, reason)


def round_up(error: float) -> float:
    """To two digits, so that the figure can be typed back as `--rtol`."""
    return float(f"{error * 1.06:.1e}")

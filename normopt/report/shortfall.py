"""What a reader has to be told first: that the conversion gained little, and why."""

from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

from normopt.graph.dataflow import Cause

if TYPE_CHECKING:
    from normopt.report.records import PassReport

# The passes that the gains come from. The others build on their work.
_MAIN = ("bake-weights", "fold-bn", "channels-last", "compile")


@dataclass(frozen=True)
class Hindrance:
    cause: str
    way_out: str
    modules: list[str]

    def text(self) -> str:
        count = f"{len(self.modules)} layers, such as {self.modules[0]}" if self.modules[1:] else self.modules[0]
        return f"{count}: {self.cause}. {self.way_out}".strip()


@dataclass(frozen=True)
class Shortfall:
    headline: str
    hindrances: list[Hindrance]  # the costliest first


def shortfall(passes: list["PassReport"]) -> Shortfall | None:
    """If nothing has changed, or a main pass has lost half its sites to causes that the user can remove."""
    groups: dict[Cause, dict[str, None]] = defaultdict(dict)
    losses = []
    for done in passes:
        lost = [(site.cause, site.module) for site in done.refusals if site.cause]
        for cause, module in lost:
            groups[cause][module] = None
        if done.name in _MAIN and lost and 2 * len(lost) >= (sites := len(done.matches) + len(done.refusals)):
            left = "the model as it was" if done.name == "compile" else f"{len(lost)} of {sites} layers as they were"
            losses.append(f"{done.name} left {left}")
    changed = any(done.matches for done in passes)
    if not passes or (changed and not losses):
        return None
    headline = f"Little was optimised: {', and '.join(losses)}." if changed else "Nothing was optimised."
    found = [Hindrance(cause.text, cause.way_out, list(modules)) for cause, modules in groups.items()]
    return Shortfall(headline, sorted(found, key=lambda hindrance: -len(hindrance.modules)))

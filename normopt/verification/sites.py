"""Compare two models module by module, to find a fault that the outputs hide and to name where it starts.

A fold changes inner tensors on purpose: a convolution comes to return what its BatchNorm did. So where the
structure has changed, a tensor may be the original's or a neighbour's, up to a per-channel scale and shift.
No fold crosses an activation, so an activation's output must always match.
"""

import functools
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from normopt.verification.captures import Capture, capturing, watchable
from normopt.verification.compare import DEFAULT_RTOL, LOOSEST_DEFAULT, ROUNDING_FACTOR, relative_error, scale_of
from normopt.verification.reference import Reference
from normopt.verification.running import run
from normopt.verification.verdict import SiteCheck

_NEIGHBOURS = 8  # how many module calls away a fused layer may have come from


@dataclass(frozen=True)
class Inspection:
    sites: list[SiteCheck]
    weighted: set[str]  # the candidate's modules that hold weights of their own
    restructured: set[str]
    informative: bool  # whether any tensor that was compared is not all zeros

    @property
    def first_fault(self) -> SiteCheck | None:
        return next((site for site in self.sites if site.status == "differs"), None)

    def culprit(self) -> str | None:
        """Where the first fault starts; if there is none, where the tensors last stopped matching."""
        fault = self.first_fault
        run = self.sites[: self.sites.index(fault) + 1] if fault else self.sites
        start = max((i + 1 for i, site in enumerate(run) if site.status in ("same", "moved")), default=0)
        # A wrong scale passes for a fold until an activation shows it. It came from the last layer with weights.
        holders = [site for site in run[start:] if site.module in self.weighted]
        changed = [site for site in holders if site.module in self.restructured or site is fault]
        suspects = changed[-1:] or holders[-1:] or run[start:]
        return suspects[0].module if suspects else None


def inspect_sites(reference: Reference, candidate: Any, inputs: tuple[Any, ...], least_tolerance: float) -> Inspection:
    originals, modules = watchable(reference.exact), watchable(candidate)
    if not originals.keys() & modules.keys():
        return Inspection([], set(), set(), False)
    truth, own = reference.inner_tensors(inputs)
    rounded = {(c.path, c.call): c for c in own}
    rounding = [_error(rounded.get((c.path, c.call)), c) for c in truth]
    rounding = [error if math.isfinite(error) else 0.0 for error in rounding]
    del rounded, own
    found: list[Capture] = run(candidate, inputs, reference.dtype, capturing(originals, reference.dtype))

    index = {(capture.path, capture.call): i for i, capture in enumerate(truth)}
    counts, true_counts = Counter(c.path for c in found), Counter(c.path for c in truth)
    pairs = [
        (c, index[c.path, c.call]) for c in found if counts[c.path] == true_counts[c.path] and (c.path, c.call) in index
    ]
    default = DEFAULT_RTOL.get(reference.dtype, 1e-4)

    def allowed(i: int) -> float:
        own = max(rounding[max(i - 2, 0) : i + 3])
        return max(min(max(default, ROUNDING_FACTOR * own), LOOSEST_DEFAULT), least_tolerance)

    errors = [_error(capture, truth[i]) for capture, i in pairs]
    unequal = {capture.path for (capture, i), error in zip(pairs, errors, strict=True) if error > allowed(i)}
    agreeing = {capture.path for capture, _ in pairs} - unequal
    restructured = _restructured(reference.original, candidate)
    arguments = functools.cache(
        lambda: reference.run_exact(inputs, capturing(originals, reference.dtype, arguments=True))
    )
    sites = []
    for (capture, i), error in zip(pairs, errors, strict=True):
        status = "same" if error <= allowed(i) else "differs"
        scope = next((path for path in _ancestors(capture.path) if path in agreeing), "")
        if status == "differs" and scope in restructured:
            emptied = type(modules[capture.path]) is nn.Identity
            status, error = _explain(capture, truth, i, allowed(i), emptied) or (status, error)
            if status == "differs" and capture.shape != truth[i].shape and scope:
                continue  # its work has gone elsewhere within a block that is right
            if status == "differs" and not truth[i].activated and not emptied:
                # It may have taken over arithmetic from its parent's `forward`, whose result only an argument shows.
                handed_on = (other for other in arguments() if scope in _ancestors(other.path))
                if (least := min((_error(capture, other) for other in handed_on), default=math.inf)) <= allowed(i):
                    status, error = "moved", least
        tolerance = allowed(i) * (ROUNDING_FACTOR if status == "rescaled" else 1)
        sites.append(SiteCheck(capture.path, error, tolerance, status))
    weighted = {path for path, module in modules.items() if any(_own_tensors(module))}
    return Inspection(sites, weighted, restructured, any(bool(truth[i].sample.any()) for _, i in pairs))


def _error(capture: Capture | None, truth: Capture) -> float:
    # The first axis may count proposals, of which rounding can keep one more.
    if capture is None or capture.shape[1:] != truth.shape[1:] or capture.sample.shape != truth.sample.shape:
        return math.inf
    # Two rows are enough, and further down a detector's list they swap places at the last bit of a score.
    actual, expected = (c.sample[:2] if c.sample.dim() > 1 else c.sample for c in (capture, truth))
    if math.isfinite(error := relative_error(actual, expected)):
        return error
    unused = actual.isnan() & expected.isnan()  # the outputs are where a NaN fails
    return relative_error(actual.masked_fill(unused, 0), expected.masked_fill(unused, 0))


def _ancestors(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:length]) for length in range(len(parts) - 1, -1, -1)]


def _own_tensors(module: nn.Module) -> list[str]:
    return [name for name, _ in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))]


def _restructured(original: Any, candidate: nn.Module) -> set[str]:
    """The paths of the modules that are, or contain, a module of another class or with other tensors."""
    before, after = (
        {path: (type(module), set(_own_tensors(module))) for path, module in model.named_modules()}
        for model in (original, candidate)
    )
    changed = {path for path in before.keys() | after.keys() if before.get(path) != after.get(path)}
    return changed.union(*map(_ancestors, changed))


def _explain(capture: Capture, truth: list[Capture], i: int, allowed: float, emptied: bool) -> tuple[str, float] | None:
    """The status and error of a tensor that differs from `truth[i]` in a way that a correct rewrite can cause."""
    if truth[i].activated and emptied:
        return None
    by_distance = sorted(range(len(truth)), key=lambda j: abs(j - i))
    nearby = [truth[j] for j in by_distance[: 2 * _NEIGHBOURS + 1]]
    scalable = [] if truth[i].activated else [other for other in nearby if not other.activated]
    distant = [truth[j] for j in by_distance[len(nearby) :]]  # a compacted Sequential renumbers its layers
    for status, measure, others, limit in (
        ("moved", _error, nearby, allowed),
        ("rescaled", _affine_residual, scalable, ROUNDING_FACTOR * allowed),
        # A scale of zero turns anything into a constant, so that says something only of the module itself.
        ("rescaled", lambda a, b: _affine_residual(b, a), scalable[:1], ROUNDING_FACTOR * allowed),
        ("moved", _error, distant, allowed),
    ):
        for other in others:
            if (error := measure(capture, other)) <= limit:
                return status, error
    return None


def _affine_residual(capture: Capture, truth: Capture) -> float:
    """What is left of `capture` after the best per-channel scale and shift of `truth`."""
    if capture.shape != truth.shape or not capture.sample.dim():
        return math.inf

    def residual(y: Tensor, x: Tensor) -> Tensor:
        scale = scale_of(y) or 1.0
        x, y = x - x.mean(1, keepdim=True), y - y.mean(1, keepdim=True)
        slope = ((x * y).sum(1, keepdim=True) / x.square().sum(1, keepdim=True)).nan_to_num(0, 0, 0)
        return ((y - slope * x).abs().amax(1) / scale).nan_to_num(math.inf)

    best = math.inf
    for axis in {min(1, capture.sample.dim() - 1), capture.sample.dim() - 1}:
        a, b = (c.sample.double().movedim(axis, 0).reshape(c.sample.shape[axis], -1) for c in (capture, truth))
        best = min(best, float(residual(a, b).max()))
    return best

"""The scale on which each element of an output is judged.

One scale for a whole tensor would hide its small parts: scores beside boxes in pixels, or logits beside a sentinel.
So each slice along each axis is a part with a scale of its own. But a part may also be small because large terms
cancel in it, and then it rounds as the large ones do. The original's own rounding in the part tells the two apart.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

# A correct rewrite rounds about as much as the original, at other places.
ROUNDING_FACTOR = 4
_MUCH_SMALLER = 8  # a part that is not this many times smaller than the whole is judged on the whole's scale
_OUTLYING = 64  # times the lower quartile
_SAMPLES = 64  # of each slice
_ODDS = 1e4  # against mistaking a part that is small, and well rounded, by chance
# Runtimes approximate sigmoid and erf to this absolute error, however small the value.
_NOTHING = 2e-6


def scales(
    wanted: Tensor,
    gaps: Tensor,
    own: Tensor | float,
    dtype: torch.dtype,
    allowed: float,
    runs: int = 1,
    suspicious: bool = False,
) -> Tensor:
    """A scale for each element of `wanted`, such that a right result is within the fraction `allowed` of it.

    `gaps` are the candidate's errors and `own` the original's, or only the largest of those if no more is known.
    `own` is the worst of so many `runs`. If `suspicious`, a wide step down in size is never put down to chance.
    """
    size, gaps = wanted.abs().nan_to_num(0, 0, 0), gaps.nan_to_num(0, 0, 0)
    own = own.nan_to_num(0, 0, 0) if isinstance(own, Tensor) else own
    whole = float(size.max())
    if not whole or not size.dim():
        return torch.full_like(size, whole or 1.0)
    parts = _Parts(dtype, allowed, whole, wanted.real < 0, runs, suspicious)
    found = parts.scales(size, gaps, own)
    if (outliers := _outliers(size)).any() and int(((size > 0) & ~outliers).sum()) >= 8:
        rest = own.masked_fill(outliers, 0) if isinstance(own, Tensor) else own
        # Beside a constant, the rest is as good as a whole output. Other large values may leak their rounding into it.
        is_sentinel = isinstance(own, Tensor) and int(outliers.sum()) > 1 and size[outliers].min() == whole
        bulk = parts.scales(size.masked_fill(outliers, 0), gaps.masked_fill(outliers, 0), rest, bool(is_sentinel))
        found = torch.where(outliers, found, found.minimum(bulk))
    return found.expand_as(size)


class _Parts:
    def __init__(
        self, dtype: torch.dtype, allowed: float, whole: float, negative: Tensor, runs: int, suspicious: bool
    ) -> None:
        self.eps, self.whole, self.allowed = torch.finfo(dtype).eps, whole, allowed
        self.is_half = dtype.itemsize <= 2
        self.negative, self.runs, self.suspicious = negative, runs, suspicious
        self.nothing = min(_NOTHING, allowed / 50) * min(whole, 1.0)
        # How much worse than the original a right result may round. A float32 convolution may be Winograd's.
        self.leeway = (8 if self.is_half else 32) / allowed

    def scales(self, size: Tensor, gaps: Tensor, own: Tensor | float, as_whole: bool = False) -> Tensor:
        largest = float(size.max())
        rounding = float(own.max()) if isinstance(own, Tensor) else own
        leeway = ROUNDING_FACTOR / self.allowed if as_whole else self.leeway
        found = size.new_tensor(min(max(largest, leeway * rounding, self.nothing / self.allowed), self.whole))
        found = self._or_whole(found, found.new_tensor(largest))
        # No small part rounds much worse than the large ones do.
        coarsest = max(rounding, self.eps * largest, float(gaps[size >= largest / _MUCH_SMALLER].max()))
        for axis, shape in _axes(size):
            tops = _slices(size, axis).amax(1)
            if tops.min() < largest / _MUCH_SMALLER:
                reach = tops.clamp(min=self.leeway * coarsest)
                if isinstance(own, Tensor) and rounding:
                    reach = reach.minimum(self._by_own_rounding(_slices(size, axis), _slices(own, axis), tops))
                reach = reach.maximum(self._least(size, axis, tops))
                found = found.minimum(self._or_whole(reach, tops).view(shape))
        return found

    def _or_whole(self, scale: Tensor, size: Tensor) -> Tensor:
        """In half precision, rounding often takes a small part's scale over the line, so there its size counts."""
        return torch.where((size if self.is_half else scale) < self.whole / _MUCH_SMALLER, scale, self.whole)

    def _least(self, size: Tensor, axis: int, tops: Tensor) -> Tensor:
        """The scale below which a slice may be an approximation's tail. A tail has one sign."""
        sizable, negative = _slices(size, axis) > tops[:, None] / _MUCH_SMALLER, _slices(self.negative, axis)
        swings = (sizable & negative).any(1) & (sizable & ~negative).any(1) & (sizable.sum(1) >= _SAMPLES // 2)
        return torch.where(swings, 1 / 4, 1.0).to(tops) * (self.nothing / self.allowed)

    def _by_own_rounding(self, size: Tensor, own: Tensor, tops: Tensor) -> Tensor:
        """The least scale that each slice's rounding permits. The fewer values show it, the less it is trusted."""
        sizes, relative = _sample(size), _sample(own) / _sample(size)
        relative = relative.masked_fill(~relative.isfinite() | (relative == 0), math.nan)
        usual = relative.nanmedian(1).values.fmax(relative.nanmedian()).nan_to_num(self.eps)
        noise = own.amax(1).maximum(usual * tops)
        # Values that are equal, or nearly so, round alike.
        levels = (sizes / tops[:, None]).nan_to_num(0)
        witnesses = _distinct((levels * 64).round().masked_fill(levels < 1 / 16, 0))[1].sum(1).clamp(min=1)
        doubt = _ODDS ** (1 / (self.runs * witnesses.double()))
        alone = tops.maximum(self.leeway * doubt * noise)
        # Chance leaves no wide step between the slices' sizes, so one is evidence for all the slices below it.
        ranked, order = tops.sort(descending=True)
        step = (torch.cat([ranked[:1], ranked[:-1]]) / ranked).nan_to_num(1, 1)
        step = step.masked_fill(step >= _MUCH_SMALLER, math.inf) if self.suspicious else step
        below = noise[order].flip(0).cummax(0).values.flip(0)
        together = ranked.maximum(self.leeway * (doubt[order] / step).clamp(min=1) * below).cummin(0).values
        lost = (tops <= self.nothing) | (own.amax(1) > tops / 2)  # in rounding, so they may have cancelled exactly
        return alone.minimum(together[order.argsort()]).masked_fill(lost, math.inf)


def _outliers(size: Tensor) -> Tensor:
    """The elements that are far above the usual values of every slice that they are in, as a sentinel is."""
    found = size > _OUTLYING * _lower_quartile(size.reshape(1, -1))
    for axis, shape in sorted(_axes(size), key=lambda pair: size.shape[pair[0]]):
        if found.any():
            found &= size > _OUTLYING * _lower_quartile(_slices(size, axis)).view(shape)
    return found


def _lower_quartile(slices: Tensor) -> Tensor:
    """Of the distinct values, since a sentinel may fill most of a slice. Zero for a slice that has only one."""
    values, new = _distinct(_sample(slices))
    quartiles = values.gather(1, (4 * new.cumsum(1) >= new.sum(1, keepdim=True)).byte().argmax(1, keepdim=True))
    return quartiles[:, 0] * (new.sum(1) > 1)


def _distinct(slices: Tensor) -> tuple[Tensor, Tensor]:
    """Each slice in order, and where a value above zero occurs for the first time."""
    values = slices.sort(1).values
    return values, values.diff(dim=1, prepend=torch.zeros_like(values[:, :1])) > 0


def _axes(x: Tensor) -> Iterator[tuple[int, list[int]]]:
    """Each axis that has slices, and the shape in which one number for each of them broadcasts."""
    for axis, length in enumerate(x.shape):
        if length > 1:
            yield axis, [length if other == axis else 1 for other in range(x.dim())]


def _slices(x: Tensor, axis: int) -> Tensor:
    return x.movedim(axis, 0).reshape(x.shape[axis], -1)


def _sample(slices: Tensor) -> Tensor:
    return slices[:, scattered(slices.shape[1], _SAMPLES)]


def scattered(length: int, count: int) -> Tensor:
    """Up to `count` different positions. The stride is a prime, so they do not all fall in one row or channel."""
    return torch.arange(min(length, count), device="cpu") * 2_654_435_761 % max(length, 1)

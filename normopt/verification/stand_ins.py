"""Random tensors that can take the place of an example's.

A bundle stores them, so they go by an example's shape, its type and its rough range, and never by its values.
"""

import math
from collections.abc import Collection, Iterator

import torch
from torch import Tensor, nn

_FEW = 32  # elements, whose range would tell much about each of them
_MOST_LABELS = 16
_MOST_COLUMNS = 8


def is_flat(x: Tensor) -> bool:
    return bool((x == x.flatten()[:1]).all()) if x.dim() else True


def _finite(x: Tensor) -> Tensor:
    x = x.detach().cpu().double()
    return x.flatten() if (finite := x.isfinite()).all() else x[finite] if finite.any() else x.new_zeros(1)


def _power_of_two(size: float) -> float:
    """The greatest that is no more than it."""
    return 2.0 ** (math.frexp(size)[1] - 1) if size else 1.0


def noise(x: Tensor, lean: float) -> Tensor:
    """At about the example's scale. Floats lean to one side, so that probes take both sides of a branch."""
    if not x.numel():
        return x
    if x.is_complex():
        return torch.view_as_complex(noise(torch.view_as_real(x.resolve_conj()), lean))
    if not x.is_floating_point():
        return _integers(x)
    spread, mean = map(float, torch.std_mean(_finite(x), correction=0))
    least = abs(mean) if x.numel() <= _FEW else abs(mean) / 4  # or the noise would stay near the values
    spread = _power_of_two(math.sqrt(2) * max(spread or 1.0, least))
    return ((torch.randn(x.shape).double() + lean + round(mean / spread)) * spread).to(x)


def _integers(x: Tensor) -> Tensor:
    """Pixels, a mask that hides little, or token ids and timesteps. On a GPU, a larger index could end the process."""
    low, high = map(int, x.long().aminmax())
    blank = is_flat(x) and (x.dtype == torch.uint8 or (x.is_cpu and x.dtype != torch.bool and high == 0))
    if x.dim() > 2 and (blank or (x.dtype == torch.uint8 and high > 127)):
        return _spread_over(torch.rand(x.shape), 0, min(255, torch.iinfo(x.dtype).max) + 1).floor().to(x)
    if low >= 0 and high <= 1:
        return _mask(x, usual=x.numel() <= _FEW or bool(x.float().mean() >= 0.5))
    bounds = _ranges(x, 2)[0]
    if x.numel() <= _FEW or low == high:
        size = _power_of_two(max(-low, high + 1))
        bounds = (min(low, 1), size) if low >= 0 else (-size, size * (high > 0))
    return _spread_over(torch.rand(x.shape), *bounds).floor().to(x)


def _mask(x: Tensor, usual: bool) -> Tensor:
    rows = x.dim() > 1 and x.shape[-1] > 1
    flipped = torch.rand(x.shape) < (0.25 if rows else 0.5)
    if rows:
        flipped[..., 0] = False  # attention over nothing is NaN
    return (flipped != usual).to(x)


def _spread_over(fractions: Tensor, low: float, high: float) -> Tensor:
    return low + fractions.double() * (high - low)


def _is_whole(x: Tensor) -> bool:
    return bool((_finite(x) % 1 == 0).all())


def _ranges(x: Tensor, parts: int) -> list[tuple[float, float]]:
    """The example's, rounded inwards and outwards to a `parts`-th of its order of magnitude. The end is exclusive."""
    low, high = map(float, _finite(x).aminmax())
    whole = _is_whole(x)
    step = max(_power_of_two(max(-low, high + whole)) / parts, float(whole))
    first, last = low / step, (high + whole) / step
    inner = min(math.ceil(first), math.floor(last) - 1), math.floor(last)
    return [(a * step, b * step) for a, b in (inner, (math.floor(first), math.ceil(last)))]


def structured(x: Tensor, sizes: Collection[int]) -> Iterator[Tensor]:
    """For a model that refuses noise, the most varied first. `sizes` are those of all the axes of its inputs."""
    if not x.numel():
        return
    if x.is_complex():
        yield torch.polar(torch.ones(x.shape), math.tau * torch.rand(x.shape)).to(x)
        return
    low, high = map(float, _finite(x).aminmax())
    for kind in (_in_range, _normalised, _square, _labels) if x.dtype != torch.bool else (_in_order, _labels):
        for made in kind(x):
            if x.is_cpu or x.is_floating_point() or min(low, 0) <= made.min() <= made.max() <= max(high, 1):
                yield made.to(x)
    if x.is_cpu and not x.is_floating_point():
        yield from (made.to(x) for made in _from_sizes(x, sizes))


def _in_order(x: Tensor) -> Iterator[Tensor]:
    """Fractions that rise, or fall, along an axis: the corners of a box, times, a mask whose padding comes last."""
    for axis in reversed([axis for axis, size in enumerate(x.shape) if size > 1]):
        places = torch.arange(size := x.shape[axis]).view(-1, *[1] * (x.dim() - 1 - axis))
        rising = (places + 0.25 + torch.rand(x.shape) / 2) / size
        yield from (ramp > 0.5 if x.dtype == torch.bool else ramp for ramp in (rising, rising.flip(axis)))


def _in_range(x: Tensor) -> Iterator[Tensor]:
    def within(fractions: Tensor, like: Tensor, bounds: tuple[float, float]) -> Tensor:
        values = _spread_over(fractions, *bounds)
        return values.floor() if _is_whole(like) else values

    if x.is_floating_point():
        yield torch.rand(x.shape)
    for bounds in dict.fromkeys(_ranges(x, 2) + _ranges(x, 4)):
        yield from (within(fractions, x, bounds) for fractions in (torch.rand(x.shape), *_in_order(x)))
    if x.dim() > 1 and 1 < x.shape[-1] <= _MOST_COLUMNS:  # a table, such as boxes with their image's index
        for side in range(2):
            yield torch.stack([within(torch.rand(c.shape), c, _ranges(c, 2)[side]) for c in x.unbind(-1)], -1)


def _normalised(x: Tensor) -> Iterator[Tensor]:
    """Probabilities and unit vectors."""
    for axis in reversed(range(x.dim())) if x.is_floating_point() else ():
        yield torch.randn(x.shape).softmax(axis)
        yield nn.functional.normalize(torch.randn(x.shape), dim=axis)


def _square(x: Tensor) -> Iterator[Tensor]:
    """A covariance, a rotation, an undirected graph, and a camera or a pose."""
    if x.dim() < 2 or x.shape[-1] != x.shape[-2]:
        return
    a, identity = torch.randn(x.shape), torch.eye(x.shape[-1]).expand(x.shape)
    if x.is_floating_point():
        covariance, rotation = a @ a.mT / x.shape[-1] + identity, torch.linalg.qr(a).Q
        yield from ((covariance + covariance.mT) / 2, rotation * rotation.det().sign()[..., None, None])
    yield from ((a + a.mT > 0).float(), identity + a.abs().triu(1), identity.clone())


def _labels(x: Tensor) -> Iterator[Tensor]:
    yield from (_mask(x, usual) for usual in (True, False))
    for axis in reversed(range(x.dim())):
        permutation = torch.rand(x.shape).argsort(axis)
        yield from (permutation, permutation == 0)
        if 0 < (counts := x.cpu().count_nonzero(axis)).min() == counts.max() < x.shape[axis]:  # as in masked patches
            yield permutation < counts.max()
    yield from (torch.ones(x.shape), torch.zeros(x.shape))
    # A few values that each come often are the classes of a map, which say nothing of what is where, or how much.
    if 1 < len(classes := x.cpu().unique()) <= min(_MOST_LABELS, x.numel() // _FEW):
        yield classes[torch.randint(len(classes), x.shape)]


def _from_sizes(x: Tensor, sizes: Collection[int]) -> Iterator[Tensor]:
    """Integers that describe the other inputs: where their parts begin, their lengths, or a grid of patches."""
    for size in sizes if x.dim() == 1 else ():
        yield torch.linspace(0, size, len(x)).round()
        yield torch.linspace(0, size, len(x) + 1).round().diff()
    if x.numel() <= _FEW and all(n >= 0 and any(size % max(n, 1) == 0 for size in sizes) for n in x.flatten().tolist()):
        yield x

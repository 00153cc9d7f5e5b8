"""Seeded inputs that no recording has seen. They go into bundles, so they hold nothing of the example's content."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normopt import trees
from normopt.errors import InputError
from normopt.graph.modules import seeded
from normopt.verification.compare import Expected
from normopt.verification.reference import Reference

_FEW = 32  # elements: sizes, timesteps or a camera matrix, and no picture or text
_KEPT = (
    "The model fails on made-up inputs, so the probes are near copies of your example, and a bundle stores them. "
    "Convert with an example that may be shared."
)


def is_flat(x: Tensor) -> bool:
    return bool((x == x.flatten()[:1]).all()) if x.dim() else True


def _noise(x: Tensor, lean: float) -> Tensor:
    """Noise with the example's mean and spread. It leans to one side, so that probes take both sides of a branch."""
    if not x.is_floating_point():
        # A blank image shows no range. On a GPU, an index beyond the example's could end the process.
        image = x.dim() > 2 and (x.dtype == torch.uint8 or (x.is_cpu and x.dtype != torch.bool and not x.any()))
        return _uniform(x, 0, min(255, torch.iinfo(x.dtype).max)) if image and is_flat(x) else _within_range(x)
    spread, mean = torch.std_mean(x.double(), correction=0)
    spread = spread if spread > 0 else spread + 1
    return ((torch.randn(x.shape).to(x.device) + lean) * spread + mean).to(x.dtype)


def _uniform(x: Tensor, low: int, high: int) -> Tensor:
    return torch.randint(low, max(high + 1, low + 1) if high < 2**63 - 1 else high, x.shape).to(x)


def _within_range(x: Tensor) -> Tensor:
    """Integers that are valid wherever the example's are: pixels, token ids, timesteps, or a mask that hides little."""
    low, high = map(int, x.long().aminmax())
    if low >= 0 and high <= 1:
        usual = bool(x.float().mean() >= 0.5)
        flipped = torch.rand(x.shape) < (0.25 if x.dim() > 1 else 0.5)
        if x.dim() > 1:
            flipped[..., 0] = False  # attention over nothing is NaN
        return (flipped != usual).to(x)
    return _uniform(x, high // 2 if 0 < low == high and x.dim() < 2 else low, high)


def _shuffled(x: Tensor) -> Tensor:
    """For a model that needs, say, positive inputs or certain labels. Sorted first, so that it cannot be undone."""
    if is_flat(x) and x.is_floating_point():
        return x + (torch.rand(x.shape) * (-0.5 * x.cpu() if x.any() else 0.5)).to(x)
    wide = x if x.is_floating_point() else x.long()
    return _jittered(wide.flatten().sort().values[torch.randperm(x.numel()).to(x.device)].view(x.shape).to(x.dtype))


def _jittered(x: Tensor) -> Tensor:
    return x * (1 - 0.05 * torch.rand(x.shape)).to(x) if x.is_floating_point() else x


def _remade(like: tuple[Any, ...], makers: list[Callable[[Tensor], Tensor]]) -> tuple[Any, ...]:
    supply = iter(makers)

    def remade(x: Tensor) -> Tensor:
        make = next(supply)
        return make(x) if x.numel() and not x.is_complex() else x

    return trees.map_tensors(remade, like)


def make_probe(reference: Reference, like: tuple[Any, ...], number: int, stored: bool = True) -> Expected:
    """The original's answer to new inputs with the shapes of `like`, as unlike it as the model accepts."""

    def noise(x: Tensor) -> Tensor:
        return _noise(x, lean=0.2 if number % 2 else -0.2)

    tensors = trees.tensors(like)
    main = max(tensors, key=Tensor.numel)
    # The other inputs may have a structure, such as the corners of a box, that the main one need not suffer for.
    attempts = [(noise, noise), (noise, _shuffled), (_shuffled, _shuffled), (noise, _jittered), (_shuffled, _jittered)]
    plans = dict.fromkeys(
        tuple(first if x is main else other for x in tensors)
        for first, other in itertools.chain(attempts, [(_jittered, _jittered)])
    )
    for count, plan in enumerate(plans, 1):
        with seeded(1000 + number):
            inputs = _remade(like, list(plan))
        try:
            probe = reference.expect(inputs)
        except InputError:
            if count == len(plans):
                raise
            continue
        if not any(output.isnan().any() for output in probe.outputs.values()):
            kept = (x for x, make in zip(tensors, plan, strict=True) if make is _jittered)
            if stored and any(x.numel() > _FEW and not is_flat(x) for x in kept):
                reference.note(_KEPT)
            break
    return probe

"""Seeded inputs that no recording has seen."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from normopt import trees
from normopt.errors import InputError
from normopt.graph.modules import seeded
from normopt.verification.compare import Expected
from normopt.verification.reference import Reference


def _noise(x: Tensor, lean: float) -> Tensor:
    """Noise with the example's mean and spread. It leans to one side, so that probes take both sides of a branch."""
    if not x.is_floating_point() or not x.numel():
        return x
    spread, mean = torch.std_mean(x.double(), correction=0)
    spread = spread if spread > 0 else spread + 1
    return ((torch.randn(x.shape).to(x.device) + lean) * spread + mean).to(x.dtype)


def _jitter(x: Tensor) -> Tensor:
    return x * (1 - 0.05 * torch.rand(x.shape)).to(x) if x.is_floating_point() else x


def _attempts(like: tuple[Any, ...], lean: float) -> Iterator[tuple[Any, ...]]:
    yield trees.map_tensors(lambda x: _noise(x, lean), like)
    yield trees.map_tensors(_jitter, like)  # for a model that needs, say, positive inputs


def make_probe(reference: Reference, like: tuple[Any, ...], number: int) -> Expected:
    """The original's answer to new inputs with the shapes of `like`."""
    with seeded(1000 + number):
        first, second = _attempts(like, lean=0.2 if number % 2 else -0.2)
    try:
        probe = reference.expect(first)
        if not any(output.isnan().any() for output in probe.outputs.values()):
            return probe
    except InputError:
        pass
    return reference.expect(second)

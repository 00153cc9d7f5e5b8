"""Seeded inputs that no recording has seen, and that the model accepts."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable

import torch
from torch import Tensor

from normopt import trees
from normopt.errors import InputError
from normopt.graph.calls import Inputs, invoke
from normopt.graph.modules import seeded
from normopt.verification import stand_ins
from normopt.verification.compare import Expected, named_numbers
from normopt.verification.reference import Reference


def make_probe(reference: Reference, like: Inputs, number: int, inner: bool = False) -> Expected:
    """The original's answer to new inputs with the shapes of `like`, as unlike it as the model accepts."""
    given = trees.tensors(like)

    def inputs(tensors: Iterable[Tensor]) -> Inputs:
        supply = iter(tensors)
        return trees.map_tensors(lambda _: next(supply), like)

    def accepts(tensors: list[Tensor]) -> bool:
        with contextlib.suppress(InputError):
            return _are_numbers(named_numbers(reference.run_rounded(inputs(tensors), invoke)))
        return False

    with seeded(1000 + number):
        noise = [stand_ins.noise(x, lean=0.2 if number % 2 else -0.2) for x in given]
    with contextlib.suppress(InputError):
        if _are_numbers((probe := reference.expect(inputs(noise), inner=inner)).outputs):
            return probe

    # One tensor at a time, beside the example's others. Two that depend on each other may take a second round.
    chosen, left, sizes = list(given), set(range(len(given))), sorted({size for x in given for size in x.shape})
    for attempt, position in itertools.product(range(2 if accepts(given) else 0), range(len(given))):
        with seeded(2000 + 2 * number + attempt):
            choices = itertools.chain([noise[position]], stand_ins.structured(given[position], sizes))
            trials = ([*chosen[:position], x, *chosen[position + 1 :]] for x in choices)
            if position in left and (found := next(filter(accepts, trials), None)):
                chosen, left = found, left - {position}
    with seeded(1000 + number):
        shaken = [_shaken(x) if position in left else x for position, x in enumerate(chosen)]
    probe = reference.expect(inputs(shaken if left and accepts(shaken) else chosen))
    return dataclasses.replace(probe, contrived=True, copied=tuple(sorted(left)))


def _are_numbers(outputs: dict[str, Tensor]) -> bool:
    return not any(y.isnan().any() or (y.numel() and y.isinf().all()) for y in outputs.values())


def _shaken(x: Tensor) -> Tensor:
    return x * (1 - 0.05 * torch.rand(x.shape)).to(x) if x.is_floating_point() else x

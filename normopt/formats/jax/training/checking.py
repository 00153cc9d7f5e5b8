"""Compare a training program's outputs, new buffers and gradients with the original's.

In float32 a few ReLUs land on the other side of zero, and each moves every gradient before it. So the file is held to
the original's own error in float32. Where that is too large to show a fault, the same lowering is run in float64.
"""

import contextlib
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from normopt import trees
from normopt.formats.jax.emulation import bfloat16_products
from normopt.formats.jax.format import to_array, to_tensor, worker
from normopt.formats.jax.training.capturing import state_of
from normopt.formats.jax.training.reference import CHILD, Outcome, key_of, loss_weights, take_step
from normopt.graph.calls import Inputs
from normopt.graph.modules import duplicate, float_dtype, seeded
from normopt.verification.compare import DEFAULT_RTOL, Tolerance, gaps
from normopt.verification.scales import ROUNDING_FACTOR
from normopt.verification.verdict import Difference

_ATTEMPTS = 4  # a fault shows under each, and a ReLU that happens to flip does not
_IN_FLOAT64 = 1e-5  # the model's constants may have been rounded to float32 on one side only
_NUDGE = 2e-6  # of each weight: more than another order of summing does, so that the original has the most flips


@dataclass(frozen=True)
class Opened:
    """A step that is open in jax's child."""

    name: str
    wide: bool = False

    def run(self, model: nn.Module, inputs: Inputs, seed: int, weights: Any = None) -> Outcome:
        """From the state of `model`. It has gradients if there are `weights` for the loss."""

        def array(x: Tensor) -> np.ndarray:
            return to_array(x.double() if self.wide and x.is_floating_point() else x)

        state = (*trees.map_tensors(array, state_of(model)), key_of(seed))
        arrays = list(map(array, trees.tensors(inputs)))
        rest = arrays if weights is None else (arrays, trees.map_tensors(array, weights))
        results = worker.call(f"{CHILD}:run", self.name, self.wide, weights is not None, *state, *rest)
        output, buffers, *gradients = trees.map_leaves(to_tensor, results)
        return Outcome(output, buffers, gradients[0] if gradients else {})


def _size(x: Tensor) -> float:
    """The root mean square, which one flipped ReLU moves far less than it does the largest element."""
    return float(torch.linalg.vector_norm(x)) / math.sqrt(x.numel())


def _distance(actual: Tensor | None, expected: Tensor) -> float:
    if actual is None or actual.shape != expected.shape:
        return math.inf
    distance = _size(actual - expected) if expected.is_floating_point() else math.nan
    return distance if math.isfinite(distance) else _size(gaps(actual, expected))


def _varied(model: nn.Module, seed: int, amount: float) -> nn.Module:
    """A gain of zero, as a residual branch starts with, would hide that branch's gradients. So none stays zero."""
    twin = duplicate(model)
    with torch.no_grad(), seeded(seed):
        for x in (x for x in twin.parameters() if x.is_floating_point()):
            x.mul_(torch.empty_like(x).uniform_(1 - amount, 1 + amount)) if x.any() else x.normal_(0, 0.1)
    return twin


class Comparison:
    """Of one model on one batch, under one key. Each attempt moves the weights a little."""

    def __init__(self, model: nn.Module, inputs: Inputs, key: int, precision: str | None) -> None:
        self._model, self._inputs, self._key, self._precision = model, inputs, key, precision
        self._first: tuple[nn.Module, Outcome, dict[str, float]] | None = None

    def _reference(self, seed: int) -> tuple[nn.Module, Outcome, dict[str, float]]:
        """A model, its exact step, and each tensor's distance from that in the working precision."""
        if seed == 0 and self._first:
            return self._first
        model = _varied(self._model, seed, 1e-3 * seed)
        exact = take_step(model, self._inputs, self._key, torch.float64)
        with bfloat16_products() if self._precision else contextlib.nullcontext():
            rounded = take_step(_varied(model, seed + 1, _NUDGE), self._inputs, self._key, self._dtype()).tensors()
        own = {name: _distance(rounded.get(name), x) for name, x in exact.tensors().items() if x.numel()}
        self._first = self._first or (model, exact, own)
        return model, exact, own

    def _dtype(self) -> torch.dtype:
        return float_dtype(self._model) or torch.float32

    def differences(self, step: Opened, tolerance: Tolerance) -> list[Difference]:
        errors: dict[str, float] = {}
        allowed: dict[str, float] = {}
        for seed in range(_ATTEMPTS):
            for name, error, limit in self._attempt(step, seed, tolerance):
                errors[name], allowed[name] = min(error, errors.get(name, error)), max(limit, allowed.get(name, 0))
            found = [_difference(name, errors[name], allowed[name], step.wide) for name in errors]
            if all(difference.passed for difference in found) or math.inf in errors.values():
                break
        return found

    def _attempt(self, step: Opened, seed: int, tolerance: Tolerance) -> Iterator[tuple[str, float, float]]:
        model, exact, own = self._reference(seed)
        actual, expected = (
            step.run(model, self._inputs, self._key, loss_weights(exact.output)).tensors(),
            exact.tensors(),
        )
        sizes = {name: _size(expected[name].nan_to_num(0, 0, 0) * 1.0) for name in own}
        # Some gradients are zero but for rounding, like that of a bias before a BatchNorm.
        real = {name: size for name, size in sizes.items() if size > 1e-3 * own[name]}
        usual = statistics.median([size for name, size in real.items() if name.startswith("gradient")] or [1.0])
        dtype = torch.bfloat16 if self._precision else self._dtype()
        for name in own:
            scale = real.get(name) or (max(usual, own[name]) if own[name] < math.inf else sizes[name] or usual)
            rounding = ROUNDING_FACTOR * own[name] / scale if own[name] < math.inf else 0.0
            limit = _IN_FLOAT64 if step.wide else max(DEFAULT_RTOL[dtype], DEFAULT_RTOL[torch.float32], rounding)
            limit = limit if tolerance.is_default else max(limit, tolerance.allowed(dtype, scale, 0.0))
            yield name, _distance(actual.get(name), expected[name]) / scale, limit


def _difference(name: str, error: float, allowed: float, wide: bool) -> Difference:
    problem = "is not finite, in the program or in the original, or has another shape" if error == math.inf else None
    return Difference(name + " in float64" * wide, error, allowed, problem)

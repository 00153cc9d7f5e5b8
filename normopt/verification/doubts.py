"""Say when a check that passed shows less than it seems to."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor

from normopt import trees
from normopt.graph.shapes import batch_size
from normopt.verification.compare import DEFAULT_RTOL, Expected, Tolerance, difference, dtype_name, is_wide


def widening(probes: Iterable[Expected], tolerance: Tolerance) -> list[str]:
    """A notice, if the original's own rounding has widened the default tolerance by much."""
    figures = [(error, name, probe) for probe in probes for name, error in probe.rounding.items()]
    if not figures or not tolerance.is_default:
        return []
    error, name, probe = max(figures, key=lambda figure: figure[0])
    if not is_wide(probe.dtype, error):
        return []
    return [
        f"The tolerance for {name} widened from {tolerance.allowed(probe.dtype, 1.0, 0.0):.0e} to "
        f"{tolerance.allowed(probe.dtype, 1.0, error):.1e}, because the original's own rounding in "
        f"{dtype_name(probe.dtype)} is {error:.1e} of its scale{f': it {probe.cause}' if probe.cause else ''}. "
        "A smaller error would not show. Set --rtol (rtol=) to fix the tolerance."
    ]


def weakness(probes: Sequence[Expected], inside: bool) -> list[str]:
    """A notice, if a wrong candidate could have given the same outputs. `inside`: inner tensors were compared too."""
    dtype = probes[0].dtype
    # Inner tensors make up for outputs that move less than half precision resolves.
    blur = DEFAULT_RTOL[torch.float32] if inside and dtype.itemsize <= 2 else DEFAULT_RTOL.get(dtype, 1e-4)
    rest = "Only the inner tensors were really checked" if inside else "The check could hardly have failed"
    names = [name for name in probes[0].outputs if all(name in probe.outputs for probe in probes)]
    for name in names:
        if _saturated(torch.cat([probe.outputs[name].flatten() for probe in probes]), blur):
            return [
                f"{name} is saturated at 0 and 1 for every input that was tried, which hides errors before it. "
                f"{rest}: check the model without its last softmax or sigmoid, or on real inputs."
            ]
    pairs = list(answer_pairs(probes))
    if pairs and not any(_tells_apart(name, a, b, probes[0], inside) for name, a, b in pairs):
        return [
            "The original's output does not depend on the input, within the tolerance, for the inputs that were tried. "
            f"{rest}: check with trained weights, and on real inputs."
        ]
    return []


def answer_pairs(probes: Sequence[Expected]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """What an output was for two different inputs of one size: two probes, or two items of a batch."""
    for a, b in itertools.combinations(probes, 2):
        if [x.shape for x in trees.tensors(a.inputs)] == [x.shape for x in trees.tensors(b.inputs)]:
            yield from ((name, x, b.outputs[name]) for name, x in a.outputs.items() if name in b.outputs)
    items = [
        (probe, index)
        for probe in probes
        if (batch := batch_size(probe.inputs)) and all(x.shape[:1] == (batch,) for x in probe.outputs.values())
        for index in range(min(batch, 2))
    ]
    for (a, i), (b, j) in itertools.combinations(items, 2):
        for name, x in a.outputs.items():
            if name in b.outputs and x.shape[1:] == b.outputs[name].shape[1:]:
                yield name, x[i], b.outputs[name][j]


def _tells_apart(name: str, a: Tensor, b: Tensor, probe: Expected, inside: bool) -> bool:
    """Whether a candidate would fail that gave one of these answers for the other."""
    dtype = torch.promote_types(probe.dtype, torch.float32) if inside else probe.dtype
    rounding = probe.rounding.get(name, 0.0) if dtype == probe.dtype else 0.0
    return a.shape != b.shape or (a.numel() > 0 and not difference(name, a, b, rounding, dtype, Tolerance()).passed)


def _saturated(x: Tensor, blur: float) -> bool:
    """Exact zeros and ones alone are a mask."""
    if not x.is_floating_point() or not x.numel() or x.min() < 0 or not 0.5 < x.max() <= 1 or x.min() > 0.5:
        return False
    return 0 < float(x.minimum(1 - x).max()) <= blur

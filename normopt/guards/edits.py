"""Work out what has been done to a tensor that a rewrite took the values of, or gave others."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils.weak import WeakIdKeyDictionary

from normopt.ops import seals

_HALVES = torch.float16, torch.bfloat16
_CASTS: list[Any] = [(), _HALVES[:1], _HALVES[1:], _HALVES, _HALVES[::-1]]
_fetched = WeakIdKeyDictionary()  # for a tensor on XLA, its stamp and its contents then


def is_hollow(x: object) -> bool:
    """Whether it stands in for a tensor without holding its numbers, as under a tracer."""
    return isinstance(x, FakeTensor | FunctionalTensor) or (isinstance(x, Tensor) and x.is_meta)


def contents(x: Tensor) -> Hashable:
    """One on XLA is fetched only if it has been written to since the last time, since that waits for the device."""
    if x.device.type != "xla":
        return seals.contents(x)
    stamp, found = _fetched.get(x, (None, None))
    if stamp != seals.stamp(x):
        _fetched[x] = _, found = seals.stamp(x), seals.contents(x.detach().cpu())
    return found  # type: ignore[no-any-return]


def is_same(x: object, old: Tensor | None) -> bool:
    """Whether it has those values, or what a cast has left of them."""
    if (
        old is None
        or not isinstance(x, Tensor)
        or x.shape != old.shape
        or not (seals.is_plain(x) or x.device.type == "xla")
    ):
        return False
    if x.is_cpu and seals.contents(x) == seals.contents(old):
        return True
    casts = _CASTS if old.is_floating_point() else [()]
    olds = (functools.reduce(Tensor.to, dtypes, old).to(x.dtype) for dtypes in casts)
    if x.device.type == "xla":
        return contents(x) in (seals.contents(y.clone(memory_format=torch.contiguous_format)) for y in olds)
    return any(map(functools.partial(torch.equal, x.detach().cpu()), olds))


def factor(x: object, folded: Tensor, original: object) -> Tensor | None:
    """What the original's tensor has to be multiplied by, for an edit that turned the folded one into `x`.

    Zeroing some elements, and scaling some by one number, mean the same for both. Of any other edit, the values do not
    tell whether they were assigned, added or multiplied.
    """
    if not (isinstance(x, Tensor) and isinstance(original, Tensor) and x.shape == folded.shape == original.shape):
        return None
    if not (seals.is_plain(x) and x.is_floating_point() and folded.is_floating_point()):
        return None
    new, old, original = x.detach().cpu().double(), folded.to(x.dtype).double(), original.detach().cpu().to(x.dtype)
    scaled = (new != old) & (new != 0)
    ratios = new[scaled] / old[scaled]
    found = torch.where((new == 0) & (old != 0), 0.0, torch.ones_like(new))
    if len(ratios):
        ratio, slack = ratios.median(), 16 * torch.finfo(x.dtype).eps
        was_copied = torch.equal(new[scaled], original.double()[scaled])
        varies = len(old[scaled].unique()) > 1  # or else adding would have done the same
        if was_copied or not varies or not bool(((ratios - ratio).abs() <= slack * ratio.abs()).all()):
            return None
        found[scaled] = ratio
    return found


def is_folded_again(now: Mapping[str, Any], folded: Mapping[str, Tensor], original: Mapping[str, Any]) -> bool:
    """Whether the scale and shift that a layer has taken have been applied to it once more, as a library's `fuse` does.

    The same step would have turned the original's weights into the folded ones.
    """
    if not all(isinstance(table.get("weight"), Tensor) for table in (now, folded, original)) or len(folded) > 2:
        return False
    if (
        not seals.is_plain(now["weight"])
        or not now["weight"].shape == folded["weight"].shape == original["weight"].shape
    ):
        return False
    twice, once, before = (_rows(table["weight"]) for table in (now, folded, original))
    zeros = once.new_zeros(len(once), 1)
    biases = [_rows(x) if isinstance(x := table.get("bias"), Tensor) else zeros for table in (now, folded, original)]
    if any(bias.shape != zeros.shape for bias in biases):
        return False
    scale = ((once * before).sum(1, keepdim=True) / before.square().sum(1, keepdim=True)).nan_to_num(1)
    pairs = (once, before * scale), (twice, once * scale), (biases[0], biases[1] + scale * (biases[1] - biases[2]))
    slack = 16 * max(torch.finfo(table["weight"].dtype).eps for table in (now, folded))
    return all(torch.allclose(x, expected, rtol=slack, atol=slack * float(x.abs().max())) for x, expected in pairs)


def _rows(x: Tensor) -> Tensor:
    return x.detach().cpu().double().reshape(len(x), -1)

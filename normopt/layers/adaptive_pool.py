"""Adaptive pooling over exactly torch's windows, from operators that ONNX and XLA have.

A fixed kernel and stride, the usual substitute, covers other windows and changes the result.
"""

import functools
from typing import Any

import torch
from torch import Tensor


def _windows(x: Tensor, axis: int, count: int) -> tuple[Tensor, list[range], Tensor]:
    """`x` with `axis` split into (window, place in it), the windows, and where each element came from."""
    size = x.shape[axis]
    windows = [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
    longest = max(map(len, windows))
    # A short window repeats its last element: a maximum does not mind, and a sum masks it.
    index = torch.tensor([w[min(k, len(w) - 1)] for w in windows for k in range(longest)], device=x.device)
    return x.index_select(axis, index).unflatten(axis, (count, longest)), windows, index


def _axes(x: Tensor, output_size: Any, rank: int, lowered: bool) -> list[tuple[int, int]]:
    """Each axis to pool with its new length, the last axis first; none if torch's own operator will do."""
    if torch.jit.is_tracing() or x.dim() - rank not in (1, 2):  # a trace would freeze the indices
        return []
    counts = output_size if isinstance(output_size, tuple | list) else [output_size] * rank
    if any(isinstance(size, torch.SymInt) for size in (*x.shape[-rank:], *counts)):  # and so would an export
        return []
    axes = [(axis, int(n)) for axis, n in enumerate(counts, x.dim() - rank) if n is not None and n != x.shape[axis]]
    if len(counts) != rank or not all(n and x.shape[axis] for axis, n in axes):
        return []
    return [] if lowered and not any(x.shape[axis] % n for axis, n in axes) else axes[::-1]


def average_pool(rank: int, input: Tensor, output_size: Any) -> Tensor | None:
    if not (axes := _axes(input, output_size, rank, lowered=True)):
        return None
    x = input
    for axis, count in axes:
        gathered, windows, _ = _windows(x, axis, count)
        longest, trailing = gathered.shape[axis + 1], (1,) * (x.dim() - 1 - axis)
        inside = torch.tensor([[k < len(window) for k in range(longest)] for window in windows], device=x.device)
        lengths = torch.tensor([len(window) for window in windows], device=x.device, dtype=x.dtype)
        shares = gathered / lengths.view(count, 1, *trailing)  # before the sum, which could overflow in fp16
        x = torch.where(inside.view(count, longest, *trailing), shares, 0).sum(axis + 1)
    return x


def max_pool(rank: int, indices: bool, input: Tensor, output_size: Any, return_indices: bool = False) -> Any:
    """Among equal values the first gets the whole gradient, as in torch. `amax` would share it out."""
    if not (axes := _axes(input, output_size, rank, lowered=rank < 3)):
        return None
    x, image = input, input.shape[-rank:]
    places = torch.arange(image.numel(), device=x.device).view(image).expand_as(x) if indices else None
    for axis, count in axes:
        gathered, _, index = _windows(x, axis, count)
        x, choice = gathered.max(axis + 1)
        if places is not None:
            places = places.index_select(axis, index).view_as(gathered)
            places = places.gather(axis + 1, choice.unsqueeze(axis + 1)).squeeze(axis + 1)
    return x if places is None else (x, places)


def may_be_uneven(input: Tensor, output_size: Any, *options: Any, **keywords: Any) -> bool:
    """At some size of the input. Global pooling never is."""
    counts = output_size if isinstance(output_size, tuple | list) else [output_size]
    return any(count is not None and count != 1 for count in counts)


POOLS = {
    name: substitute
    for rank in (1, 2, 3)
    for name, substitute in {
        f"adaptive_avg_pool{rank}d": functools.partial(average_pool, rank),
        f"adaptive_max_pool{rank}d_with_indices": functools.partial(max_pool, rank, True),
        f"adaptive_max_pool{rank}d": functools.partial(max_pool, rank, False),
    }.items()
}

"""Results in memory that the kernels reuse. Such a tensor is an ordinary one, except that it cannot grow in place."""

import math
import weakref
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, empty_like, float32
from torch._C import _from_dlpack

import normopt.kernels

_LARGE = 1 << 16  # elements

keepers: "weakref.WeakSet[Any]" = weakref.WeakSet()  # of memory between calls, which they `release()`

Layout = tuple[int, ...]  # the sizes, then the strides


def channels_last(batch: int, channels: int, *sides: int) -> Layout:
    first, *others, last = contiguous(batch, *sides, channels)[len(sides) + 2 :]
    return batch, channels, *sides, first, last, *others


def contiguous(*sizes: int) -> Layout:
    return *sizes, *(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))


def release_memory() -> None:
    """Give the system the memory that the CPU kernels keep for later calls: plans' arenas, and the pool of results."""
    for keeper in list(keepers):
        keeper.release()
    for name in normopt.kernels.runnable():
        normopt.kernels.load(name).release_memory()


def allocate(kernels: ModuleType, layout: Layout) -> Tensor:
    return _from_dlpack(kernels.allocate(layout))


def like(kernels: ModuleType, x: Tensor) -> Tensor:
    """`empty_like` for a dense tensor, from torch's allocator unless it is large."""
    if x.dtype is not float32 or x.numel() < _LARGE:
        return empty_like(x)
    return _from_dlpack(kernels.allocate((*x.shape, *x.stride())))


def empty(kernels: ModuleType, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """For dense strides. From torch's allocator unless it is large."""
    if dtype is float32 and math.prod(shape) >= _LARGE:
        return allocate(kernels, (*shape, *strides))
    return torch.empty_strided(shape, strides, dtype=dtype, device="cpu")

"""Results in memory that the kernels reuse. Such a tensor is an ordinary one, except that it cannot grow in place."""

import math
from types import ModuleType

from torch import Tensor
from torch._C import _from_dlpack

import normopt.kernels

Layout = tuple[int, ...]  # the sizes, then the strides


def channels_last(batch: int, channels: int, height: int, width: int) -> Layout:
    return batch, channels, height, width, height * width * channels, 1, width * channels, channels


def contiguous(*sizes: int) -> Layout:
    return *sizes, *(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))


def release_memory() -> None:
    """Give the system the memory that the CPU kernels keep for later results, which is at most 1 GiB."""
    for name in normopt.kernels.runnable():
        normopt.kernels.load(name).release_memory()


def allocate(kernels: ModuleType, layout: Layout) -> Tensor:
    return _from_dlpack(kernels.allocate(layout))

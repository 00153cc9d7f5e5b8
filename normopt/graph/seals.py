"""Tell that tensors on a GPU are as they were, without reading them, which would wait for the GPU.

A lazy clone makes a storage copy-on-write, and it stays so until anything asks for its memory in order to write: an
operator, `.data`, DLPack or a fused optimiser. The clone is dropped at once, so the memory never moves.
"""

from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

_torch: Any = torch
address = _torch._C._data_address  # of a tensor's storage; `data_ptr` would break a seal
_WHEREABOUTS = address, Tensor.storage_offset, Tensor.size, Tensor.stride, attrgetter("dtype")
_count = 0  # of the seals that have been set, so that one watcher's new seal cannot hide a write from another


def is_remote(x: Tensor) -> bool:
    return x.is_cuda


def seal(x: Tensor) -> bool:
    """False if that cannot be done, or if something else holds the memory, and may have its address already."""
    global _count
    if _torch._C._is_cow_tensor(x):
        return True
    storage = x.untyped_storage()
    if _torch.Tensor._use_count(x) > 1 or _torch._C._storage_Use_Count(storage._cdata) > 2:  # the tensor, and `storage`
        return False
    try:
        _torch._lazy_clone(x)
    except RuntimeError:  # the memory is not torch's own
        return False
    _count += 1
    return True


def whereabouts(tensors: list[Tensor]) -> list[list[Any]]:
    """Where their elements lie, and what they are."""
    return [list(map(read, tensors)) for read in _WHEREABOUTS] if tensors else []


def marks(tensors: list[Tensor]) -> tuple[Any, ...]:
    """Of sealed tensors. They equal earlier ones only if the values do."""
    return (_count, all(map(_torch._C._is_cow_tensor, tensors)), whereabouts(tensors)) if tensors else ()

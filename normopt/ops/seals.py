"""Tell exactly, and mostly without reading it, whether a tensor still holds the values that it did.

A lazy clone makes a storage copy-on-write, and it stays so until anything asks for its memory in order to write: an
operator, `.data`, NumPy, DLPack or a fused optimiser. That is a *seal*. A checksum is kept for as long as the seal is
whole, and a tensor that cannot have one is read in full each time.
"""

import collections
import ctypes
import weakref
import zlib
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from normopt.ops import backend

_torch: Any = torch
storage_address = _torch._C._data_address  # `data_ptr` would break a seal
is_sealed = getattr(_torch._C, "_is_cow_tensor", lambda x: False)

# Bytes that are quicker to read than to seal. Kernels take the address of a vector on every call.
_SMALL, _SMALL_VECTOR = 1 << 9, 1 << 16
_MOST_FALSE_ALARMS = 64  # for an operator that breaks a seal in order to read, which two threads may not do at once
_notes: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()  # by storage, while sealed
_false_alarms: "weakref.WeakKeyDictionary[Any, int]" = weakref.WeakKeyDictionary()
_lent: "weakref.WeakKeyDictionary[Any, list[weakref.ref[Tensor]]]" = weakref.WeakKeyDictionary()
events = collections.Counter[str]()  # counts the seals that are set, so that a new one cannot hide a write


def is_remote(x: Tensor) -> bool:
    """Whether reading it would make the caller wait for a device."""
    return x.is_cuda


def is_plain(x: Tensor) -> bool:
    """Whether it has memory, which holds just what it appears to."""
    dense = type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not (x.is_nested or x.is_quantized)
    return dense and (x.is_cpu or x.is_cuda) and not (x.is_neg() or x.is_conj() or _is_wrapper(x))


def _is_wrapper(x: Tensor) -> bool:
    return bool(torch._is_functional_tensor(x) or _torch._C._functorch.is_functorch_wrapped_tensor(x))


def span(x: Tensor) -> int:
    """The bytes from a tensor's first element to the end of its last."""
    if x.is_contiguous():
        return x.nbytes
    return (1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))) * x.itemsize


def address(x: Tensor) -> int:
    """Of its first element, for reading."""
    return int(storage_address(x) + x.storage_offset() * x.itemsize)


def memory(x: Tensor) -> Any:
    """The bytes of a contiguous tensor on the CPU, for reading while it is kept. NumPy's view would break a seal."""
    return (ctypes.c_char * x.nbytes).from_address(address(x)) if x.numel() else bytearray()


def seal(x: Tensor, private: bool = False) -> bool:
    """False if something else holds the memory, and may have its address already; a `private` tensor's is known."""
    if is_sealed(x):
        return True
    storage = x.untyped_storage()
    _notes.pop(storage, None)
    if private:
        sealable = storage.resizable()  # not once NumPy has seen it
    else:  # the users that are known: the tensor, `storage`, and the views that have been lent for reading
        views = (
            [view for ref in _lent.get(storage, ()) if (view := ref()) is not None and view is not x]
            if storage.resizable()
            else []
        )
        is_alone = all(_torch.Tensor._use_count(user) == 1 for user in (x, *views))
        sealable = is_alone and _torch._C._storage_Use_Count(storage._cdata) <= 2 + len(views)
    if not sealable or _false_alarms.get(storage, 0) >= _MOST_FALSE_ALARMS:
        return False
    try:
        _torch._lazy_clone(x)  # dropped at once, so that the memory need not move
    except (AttributeError, RuntimeError):  # this torch has none, or the memory is not torch's own
        return False
    events["seals"] += 1
    return bool(is_sealed(x))


def lend(view: Tensor) -> None:
    """This view, such as one in a `state_dict`, does not have the address, and so need not prevent a new seal."""
    if is_plain(view) and not isinstance(view, nn.Parameter):
        alive = [ref for ref in _lent.get(view.untyped_storage(), ()) if ref() is not None and ref() is not view]
        _lent[view.untyped_storage()] = [*alive, weakref.ref(view)]


def can_share(x: Tensor) -> bool:
    """torch crashes when it has to copy memory that it did not allocate, as is that of a loaded tensor."""
    return is_plain(x) and not is_remote(x) and x.untyped_storage().resizable()  # a GPU's memory must not move


def is_large(x: Tensor) -> bool:
    return x.nbytes > (_SMALL_VECTOR if x.dim() < 2 else _SMALL)


def seal_if_large(x: Tensor, private: bool = False) -> bool:
    """Or if it is on a GPU, where nothing is quick to read."""
    return is_plain(x) and (is_sealed(x) or ((is_large(x) or is_remote(x)) and seal(x, private)))


def checksum(x: Tensor) -> int:
    """Of the memory of a plain tensor."""
    storage, part = x.untyped_storage(), (x.storage_offset() * x.itemsize, span(x))
    known = _notes.get(storage, {}).get(part)
    if known is not None and is_sealed(x):
        return int(known)
    local = x if x.is_cpu else _flat(x).cpu()
    if kernels := backend.installed_kernels():
        table = (ctypes.c_int64 * 2)(address(local), part[1])
        found = int(kernels.digest((), ctypes.addressof(table), 1))
    else:
        found = zlib.crc32((ctypes.c_char * part[1]).from_address(address(local)))
    if found == known:
        _false_alarms[storage] = _false_alarms.get(storage, 0) + 1
    if seal_if_large(x):
        _notes.setdefault(storage, {})[part] = found
    else:
        _notes.pop(storage, None)
    return found


def _flat(x: Tensor) -> Tensor:
    return x.detach().as_strided([span(x) // x.itemsize], [1])


def contents(x: Tensor) -> Hashable:
    """Equal for two plain tensors only if their values are."""
    return checksum(x), x.shape, x.stride(), x.dtype


def whereabouts(x: Tensor) -> Hashable:
    """Where its elements lie, and what they are."""
    return (address(x), x.shape, x.stride(), x.dtype) if is_plain(x) else (x.device, x.dtype)


def stamp(x: Tensor) -> Hashable:
    """Equal to an earlier one of the same tensor only if that is as it was."""
    if is_plain(x):
        return whereabouts(x), checksum(x)
    if x.device.type == "xla" and torch._is_functional_tensor(x):
        return x.untyped_storage(), _torch._functionalize_mutation_counter(x), x._version
    return object()


def copy(x: Tensor, private: bool = False) -> Tensor:
    """With the same strides. That of a sealed tensor takes no memory until one of the two is written to."""
    with torch.inference_mode(False), torch.no_grad():
        if not is_plain(x) or not x.numel():
            return x.detach().clone()
        if can_share(x) and (seal(x, private) if private else seal_if_large(x)):
            twin = _torch._lazy_clone(x)
            _notes[twin.untyped_storage()] = dict(_notes.get(x.untyped_storage(), {}))
            return twin  # type: ignore[no-any-return]
        return _flat(x).clone().as_strided(x.shape, x.stride()).data  # no view, which could not be sealed

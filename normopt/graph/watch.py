"""Tell in microseconds that some objects and tensors are all as they were. Guards and plans both rest on this."""

import ctypes
import functools
import sys
from collections.abc import Callable, Hashable, Iterable
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from normopt.ops import backend, seals

PLAIN = (type(None), bool, int, float, str, bytes, torch.Size, torch.dtype, torch.device)
MISSING = object()
_INLINE_AXES = 5  # torch keeps the sizes of a tensor with more in another place
_WORD = ctypes.sizeof(ctypes.c_void_p)
_SIZE = object.__basicsize__  # where a dict's size is, just after its class
Span = tuple[int, int]  # an address, and a number of bytes


class Watch:
    """Each thing is compared with what it was when it was added."""

    def __init__(self, parts: Iterable["Watch"] = ()) -> None:
        self._objects: dict[Hashable, tuple[Any, list[Any]]] = {}  # the contents keep their addresses from being reused
        self._tensors: dict[tuple[int, bool], tuple[Tensor, Hashable]] = {}
        self._probes: dict[int, tuple[Callable[[], Any], Any]] = {}
        self._glance: _Glance | None = None
        for part in parts:
            self._objects |= part._objects
            self._tensors |= part._tensors
            self._probes |= part._probes

    def add(self, watched: Any) -> list[Any]:
        """A dict or list by its items, a pair by that item or attribute, and anything else by its class."""
        key = (id(watched[0]), watched[1]) if type(watched) is tuple else id(watched)
        return self._objects.setdefault(key, (watched, _contents(watched)))[1]

    def add_tensor(self, x: Tensor, values: bool = True) -> None:
        if (id(x), values) not in self._tensors:
            self._tensors[id(x), values] = x, _reading(x, values)

    def add_probe(self, probe: Callable[[], Any]) -> Any:
        return self._probes.setdefault(id(probe), (probe, probe()))[1]

    def tensors(self) -> list[Tensor]:
        return [x for x, _ in self._tensors.values()]

    def holds(self) -> bool:
        glance = self._glance
        if not (glance and glance.holds()):
            glance = self._look_closely()
        if not glance or not (glance.unseen or self._probes):
            return bool(glance)
        try:
            unseen = (_reading(x, values) == old for x, values, old in glance.unseen)
            return all(unseen) and all(probe() == old for probe, old in self._probes.values())
        except (RuntimeError, ValueError):  # a probe finds other tensors or arrays
            return False

    def restore(self, is_stray: Callable[[Any], bool] = lambda _: False) -> bool:
        """Put back each value that has been replaced by an equal one, and take out the strays.

        Returns whether all is then as it was. Any other change stays: it may be another thread's.
        """
        is_whole = True
        for watched, old in self._objects.values():
            if not _all_alike(old, now := _contents(watched), is_):
                is_equal = _all_alike(old, now, _equal)
                is_whole &= is_equal
                _put_back(watched, old, now, (lambda _: True) if is_equal else is_stray)
        return is_whole

    def _look_closely(self) -> "_Glance | None":
        """A value may have been replaced by an equal one, as `self.size = x.shape` does on each call."""
        now = []
        for watched, old in self._objects.values():
            now.append((watched, _contents(watched)))
            if not _all_alike(old, now[-1][1]):
                return None
        if not all(_reading(x, values) == old for (_, values), (x, old) in self._tensors.items()):
            return None
        tensors = [(x, values, old) for (_, values), (x, old) in self._tensors.items()]
        self._glance = glance = _Glance(now, tensors)
        return glance


def _reading(x: Tensor, values: bool) -> Hashable:
    return seals.stamp(x) if values else seals.whereabouts(x)


def _contents(watched: Any) -> list[Any]:
    """What the kernels' `digest` looks at."""
    if isinstance(watched, dict):
        if dict.__contains__(watched, "__slotnames__"):  # which a class gets when one of its objects is first copied
            watched = {key: x for key, x in watched.items() if key != "__slotnames__"}
        return [*dict.keys(watched), *dict.values(watched)]
    if isinstance(watched, list):
        return list.copy(watched)
    if type(watched) is tuple:
        holder, name = watched
        try:
            return [holder.get(name, MISSING) if isinstance(holder, dict) else getattr(holder, name, MISSING)]
        except ValueError:  # an empty cell
            return [MISSING]
    return [type(watched)]


def _put_back(watched: Any, old: list[Any], now: list[Any], is_unwanted: Callable[[Any], bool]) -> None:
    if isinstance(watched, list):
        watched[:] = old if any(map(is_unwanted, now)) else now
        return
    if isinstance(watched, dict):
        holder, (before, after) = watched, (dict(zip(x, x[len(x) // 2 :], strict=False)) for x in (old, now))
    elif type(watched) is tuple:
        holder, before, after = watched[0], {watched[1]: old[0]}, {watched[1]: now[0]}
    else:
        return
    for key, x in after.items():
        if (was := before.get(key, MISSING)) is not x and is_unwanted(x):
            if isinstance(holder, dict):
                holder.pop(key) if was is MISSING else holder.update({key: was})
            else:
                delattr(holder, key) if was is MISSING else setattr(holder, key, was)


def _alike(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    return _all_alike(a, b) if type(a) in (tuple, torch.Size) else type(a) in PLAIN and repr(a) == repr(b)


def _equal(a: Any, b: Any) -> bool:
    if type(a) is type(b) is Tensor and seals.is_plain(a) and seals.is_plain(b) and a.is_cpu and b.is_cpu:
        return a.requires_grad == b.requires_grad and seals.contents(a) == seals.contents(b)
    return _all_alike(a, b, _equal) if type(a) is type(b) is tuple else _alike(a, b)


def _all_alike(old: Any, new: Any, alike: Callable[[Any, Any], bool] = _alike) -> bool:
    return len(old) == len(new) and (all(map(is_, old, new)) or all(map(alike, old, new)))


class _Glance:
    """Digests of the memory in which Python and torch describe the objects and the tensors.

    Asking them would take a microsecond for each. If a digest differs, that only calls for a closer look.
    """

    def __init__(self, objects: list[tuple[Any, list[Any]]], tensors: list[tuple[Tensor, bool, Hashable]]) -> None:
        self._kept, walked = objects, []
        self.unseen = []  # the tensors that have to be asked all the same
        stages: tuple[list[Span], ...] = [], [], [], []  # each holds the addresses of the next
        for watched, contents in objects:
            if isinstance(watched, dict) and (not contents or _dicts_count_changes()):
                stages[0].append((id(watched) + _SIZE, 2 * _WORD))
            elif isinstance(watched, dict | list | tuple):
                walked.append(watched)
            else:
                stages[0].append((id(watched) + _SIZE - _WORD, _WORD))  # its class
        for x, values, old in tensors:
            is_read = values and seals.is_plain(x) and not seals.is_sealed(x)
            is_simple = seals.is_plain(x) and x.dim() <= _INLINE_AXES and _layout()
            if is_simple and not (is_read and (seals.is_large(x) or seals.is_remote(x))):
                for stage, found in zip(stages, _records(x, _layout()), strict=False):
                    stage.append(found)
                stages[-1].extend([(seals.address(x), seals.span(x))] if is_read else ())
            else:
                self.unseen.append((x, values, old))
        self._tables = [np.array(sorted(stage), np.int64) for stage in stages]
        calls = [
            (tuple(walked) if not n else (), table.ctypes.data, len(table)) for n, table in enumerate(self._tables)
        ]
        self._seals, kernels = seals.events["seals"], backend.installed_kernels()
        self._digest = kernels and kernels.digest
        self._digests = [(call, self._digest(*call)) for call in calls if call[0] or call[2]] if self._digest else []

    def holds(self) -> bool:
        if not (digest := self._digest) or self._seals != seals.events["seals"]:
            return False
        for call, expected in self._digests:  # noqa: SIM110, as a generator takes longer
            if digest(*call) != expected:
                return False
        return True


@functools.cache
def _dicts_count_changes() -> bool:
    """Up to Python 3.12, a version follows a dict's size. From then on, not every write to an attribute raises it."""
    table = {"key": 0}
    before = ctypes.string_at(id(table) + _SIZE, 2 * _WORD)
    table["key"] = 1
    return sys.version_info < (3, 13) and before != ctypes.string_at(id(table) + _SIZE, 2 * _WORD)


def _records(x: Any, layout: Any) -> list[Span]:
    """The parts of the Python object, of its TensorImpl and of that one's StorageImpl that say what `x` is."""
    starts = id(x), x._cdata, x.untyped_storage()._cdata
    return [(start + offset, size) for start, (offset, size) in zip(starts, layout, strict=True)]


@functools.cache
def _layout() -> tuple[Span, ...] | None:
    """Where those parts lie in this build of torch. It is found by their contents, and then put to the test."""

    def offset(start: int, value: int) -> int:
        return next(n for n in range(0, 256, 8) if ctypes.c_int64.from_address(start + n).value == value)

    def seen(x: Tensor) -> list[bytes]:
        return [ctypes.string_at(*record) for record in _records(x, layout)]

    def notices(change: Callable[[Tensor], Any]) -> bool:
        x = torch.zeros(3, 3, 3, 3, 3, device="cpu")[:2]
        before = seals.seal(x, private=True) and seen(x)
        x.data = change(x.data)
        return bool(before) and before != seen(x)

    with torch.inference_mode(False), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        x: Any = torch.empty(2, 3, 5, 7, 11, device="cpu")
        try:
            first, last = (offset(x._cdata, value) for value in (x.untyped_storage()._cdata, x.numel()))
            memory = offset(x.untyped_storage()._cdata, x.data_ptr())
            layout = (offset(id(x), x._cdata), 8), (first, last + 10 - first), (memory, 24)  # the dtype follows numel
        except StopIteration:
            return None
        views = [lambda x: x.mT, lambda x: x[..., :2], lambda x: x.as_strided(x.shape, x.stride(), 1)]
        changes = [*views, lambda x: x.view(torch.int32), Tensor.clone, Tensor.zero_]
        return layout if all(map(notices, changes)) else None

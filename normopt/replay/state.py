"""All that a plan takes for granted: the objects that the model's code could read, and the weights that it did."""

import collections
import contextvars
import functools
import gc
import random
from collections.abc import Callable, Iterator
from operator import attrgetter, is_
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from normopt.graph import seals
from normopt.layers.layout import enter_layout, restore_layout
from normopt.replay.recording import Unplannable
from normopt.replay.views import span

PLAIN = (type(None), bool, int, float, str, bytes, torch.Size, torch.dtype, torch.device)
_TABLES = ("_parameters", "_buffers", "_modules")
_BOOKKEEPING = frozenset(vars(nn.Module()))
_RESTLESS = (Iterator, random.Random, np.random.RandomState, np.random.Generator)
_DEEPEST, _MOST_ITEMS = 5, 200_000
# A weight of more bytes is only sampled, so an edit of a part of it through `.data` may be missed.
_WHOLE, _SAMPLES = 1 << 18, 8
_VERSION, _WANTS_GRADIENT = attrgetter("_version"), attrgetter("requires_grad")
_MISSING = object()


def _contents(watched: Any) -> list[Any]:
    """What the kernels' `digest` looks at."""
    if isinstance(watched, dict):
        return [*dict.keys(watched), *dict.values(watched)]
    if isinstance(watched, list):
        return list(watched)
    if isinstance(watched, tuple):
        holder, name = watched
        try:
            return [holder.get(name, _MISSING) if isinstance(holder, dict) else getattr(holder, name, _MISSING)]
        except ValueError:  # an empty cell
            return [_MISSING]
    return [type(watched)]


def _alike(a: Any, b: Any) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    return _all_alike(a, b) if type(a) is tuple else isinstance(a, PLAIN) and a == b


def _all_alike(old: Any, new: Any) -> bool:
    return len(old) == len(new) and (all(map(is_, old, new)) or all(map(_alike, old, new)))


def is_hooked(modules: list[nn.Module]) -> bool:
    """Whether someone expects to be called from inside the first module's `forward`."""
    tables = [table for module in modules[1:] for table in (module._forward_pre_hooks, module._forward_hooks)]
    tables += nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
    return any(hook not in (enter_layout, restore_layout) for table in tables for hook in table.values())


class State:
    """Filled in while a call is recorded, each thing before the call could have changed it; and then sealed."""

    def __init__(self, kernels: Any, module: nn.Module) -> None:
        self._digest = kernels.digest
        self._watched: list[Any] = []
        self._contents: list[list[Any]] = []  # also keeps their addresses from being reused
        self._seen: dict[Any, Any] = {}
        self._items = 0
        self._probes: list[tuple[Callable[[], Any], Any]] = []
        self._functions: dict[CodeType, list[FunctionType]] = collections.defaultdict(list)
        self._restless: set[str] = set()
        self._names: set[str] = set()
        self._tensors: dict[int, Tensor] = {}
        self._spans: dict[int, list[int]] = {}
        self._kept: list[Any] = []
        self.modules: list[nn.Module] = []
        self._walk(module, 0, "")

    def _watch(self, watched: Any) -> list[Any]:
        self._watched.append(watched)
        self._contents.append(contents := _contents(watched))
        self._items += len(contents)
        return contents

    def _walk(self, x: Any, depth: int, name: Any) -> None:
        if isinstance(x, (*PLAIN, Tensor, ModuleType)) or id(x) in self._seen or self._items > _MOST_ITEMS:
            return
        if depth > _DEEPEST and not isinstance(x, nn.Module):
            return
        self._seen[id(x)] = x
        inside: Any = ()
        if isinstance(x, nn.Module):
            if isinstance(x, torch.jit.ScriptModule):
                raise Unplannable("a part of it is scripted")
            self.modules.append(x)
            for watched in (x, vars(x), *map(vars(x).get, _TABLES)):
                self._watch(watched)
            own = [item for item in vars(x).items() if item[0] not in _BOOKKEEPING]
            inside, depth = [*own, *x._modules.items(), (name, type(x))], 0
        elif isinstance(x, FunctionType):
            self._functions[x.__code__].append(x)
        elif isinstance(x, type):
            if x is not nn.Module and x.__flags__ & 1 << 9:  # a class that Python code has made
                self._watch(members := gc.get_referents(vars(x))[0])
                inside = [item for item in members.items() if not item[0].startswith("__")]
                inside, depth = inside + [(name, base) for base in x.__bases__], depth - 1
        elif isinstance(x, dict):
            self._watch(x)
            inside = list(dict.items(x))
        elif isinstance(x, list | tuple):
            inside = [(name, item) for item in (self._watch(x) if isinstance(x, list) else x)]
        elif isinstance(x, set | collections.deque | bytearray):
            self._probes.append((functools.partial(tuple, x), tuple(x)))
        elif isinstance(x, np.ndarray):
            self._probes.append((x.tobytes, x.tobytes()))
        elif isinstance(x, contextvars.ContextVar):
            self._probes.append((functools.partial(x.get, None), x.get(None)))
        elif isinstance(x, _RESTLESS) or isinstance(getattr(x, "__self__", None) if callable(x) else None, _RESTLESS):
            self._restless.add(str(name))
        elif isinstance(x, MethodType):
            inside = [(name, x.__func__), (name, x.__self__)]
        elif isinstance(x, functools.partial):
            inside = [(name, x.func), (name, x.args), (name, x.keywords)]
        elif not type(x).__module__.startswith(("normopt.", "logging")):
            slots = [slot for kind in type(x).__mro__ for slot in vars(kind).get("__slots__", ()) if slot[:2] != "__"]
            inside = [(slot, self._watch((x, slot))[0]) for slot in slots]
            inside += [(name, vars(x)), (name, type(x))] if type(x).__dictoffset__ else []
        for key, item in inside:
            self._walk(item, depth + 1, key)

    def add_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """The globals that it names, also within the modules that it names; and its closure and defaults."""
        self._names.update(code.co_names, code.co_freevars)
        spaces = [namespace]
        for space in spaces:
            for name in space.keys() & code.co_names:
                if (id(space), name) not in self._seen:
                    self._seen[id(space), name] = self._watch((space, name))
                    self._walk(space[name], 1, name)
                if isinstance(space[name], ModuleType) and all(vars(space[name]) is not s for s in spaces):
                    spaces.append(vars(space[name]))
        for function in self._functions.pop(code, ()):
            for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if name != "__class__":
                    self._walk(self._watch((cell, "cell_contents"))[0], 1, name)
            self._walk((function.__defaults__, function.__kwdefaults__), 1, "")

    def add_tensor(self, x: Tensor, baked: bool) -> None:
        """`baked` says that what is computed from it is kept, so that no layer will notice an edit."""
        x = x if x._base is None else x._base
        if id(x) in self._tensors and not baked:
            return
        self._tensors[id(x)] = x
        if seals.is_remote(x) or not x.is_cpu or not x.numel():
            return
        self._kept.append(x.untyped_storage())
        size, start = span(x), x.data_ptr()
        if x.is_inference() or (size <= _WHOLE and (baked or x.dim() < 2)):
            self._spans[id(x)] = [start, size]
        else:  # steps of the golden ratio, so that no axis of the weight is always met at the same place
            places = [int(size * (n * 0.6180339887 % 1)) // x.itemsize * x.itemsize for n in range(_SAMPLES)]
            self._spans[id(x)] = [number for place in places for number in (start + place, x.itemsize)]

    def add_view(self, x: Tensor) -> None:
        """One that the model holds, and that `.data =` could part from its base."""
        self._tensors[id(x)] = x

    def seal(self) -> None:
        """Once the call is over."""
        if self._items > _MOST_ITEMS:
            raise Unplannable("its code can reach too much Python data to watch")
        if used := self._restless & self._names:
            raise Unplannable(f"its code uses `{min(used)}`, which gives something new each time")
        self.weights = list(self._tensors.values())
        # A CUDA graph reads its weights where they lie, and so follows any edit of their values.
        self._remote = list(filter(seals.is_remote, self.weights))
        self._local = [x for x in self.weights if not seals.is_remote(x)]
        self._counted = [x for x in self._local if not x.is_inference()]
        self._addresses = self._present_addresses()
        self._versions = list(map(_VERSION, self._counted))
        self._table = np.array([number for spans in self._spans.values() for number in spans], np.int64)
        self._memory = self._table.ctypes.data, len(self._table) // 2
        self._objects, self._hooks = tuple(self._watched), RemovableHandle.next_id
        self._values = self._digest((), *self._memory)
        self._functions.clear()
        if not self._catch_up() or not self._probes_hold():
            raise Unplannable("it changes an attribute, a global or a container")

    def _present_addresses(self) -> tuple[Any, ...]:
        return list(map(Tensor.data_ptr, self._local)), seals.whereabouts(self._remote)

    def _catch_up(self) -> bool:
        """Whether nothing has been replaced but by an equal value, as `self.size = x.shape` does on each call."""
        identities = self._digest(self._objects, 0, 0)
        now = list(map(_contents, self._objects))
        if not all(map(_all_alike, self._contents, now)):
            return False
        self._contents, self._identities = now, identities
        return True

    def _probes_hold(self) -> bool:
        try:
            return all(probe() == value for probe, value in self._probes)
        except (RuntimeError, ValueError):  # they hold other tensors or arrays now
            return False

    def holds(self) -> bool:
        if (hooks := RemovableHandle.next_id) != self._hooks:  # torch counts every hook that is registered
            if is_hooked(self.modules):
                return False
            self._hooks = hooks
        return (
            self._present_addresses() == self._addresses  # first, as the digest reads there
            and list(map(_VERSION, self._counted)) == self._versions
            and not (torch.is_grad_enabled() and any(map(_WANTS_GRADIENT, self.weights)))
            and self._digest((), *self._memory) == self._values
            and (self._digest(self._objects, 0, 0) == self._identities or self._catch_up())
            and self._probes_hold()
        )

"""Notice, at little cost to each call, what has been done to a converted model: attributes, children and hooks."""

import copy
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter, is_
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from normopt.graph import seals
from normopt.graph.dataflow import Home
from normopt.graph.modules import is_ours
from normopt.guards.original import HOOKS, Attachment
from normopt.guards.signature import DEEPEST, describe, members_of
from normopt.layers.reporting import Children, Reports

_SMALL = 4096  # elements of a baked tensor that are compared
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def hook_keys(module: nn.Module) -> set[int]:
    return {key for table in HOOKS for key, hook in vars(module)[table].items() if not is_ours(hook)}


def _setting(module: nn.Module, name: str) -> Any:
    return vars(module).get(name, None if name == "forward" else getattr(type(module), name, None))


def _containers(x: Any, depth: int = 0) -> Iterator[Any]:
    """The lists, dicts and sets within an attribute, such as those of a config object."""
    x = x if isinstance(x, list | dict | set | tuple) else members_of(x) or None
    if x is not None and depth < DEEPEST:
        yield from () if isinstance(x, tuple) else [x]
        for item in x.values() if isinstance(x, dict) else x:
            yield from () if isinstance(item, int | float | str) else _containers(item, depth + 1)


def described(module: nn.Module, name: str) -> Hashable:
    shapes: list[Any] = []
    x = _setting(module, name)
    return describe(None if isinstance(x, Attachment) else x, shapes), *shapes


def _some_values(module: nn.Module, name: str) -> Tensor | None:
    x = getattr(module, name, None)
    return x.detach().flatten()[:: 1 + x.numel() // _SMALL] if isinstance(x, Tensor) else None


@dataclass(frozen=True)
class Changes:
    """Since the conversion."""

    attributes: dict[Home, Hashable]  # with a description of what each is now
    tensors: list[Home]
    children: dict[nn.Module, dict[str, Any]]  # the present ones of each module whose children are others
    hooked: list[nn.Module]


class Watch:
    """Looks at the attributes and tensors that it is given, and at the children and hooks of every module."""

    _values: "_Values | None" = None

    def __init__(self, model: nn.Module, attributes: Iterable[Home], tensors: Iterable[Home]) -> None:
        self._described = {home: described(*home) for home in attributes}
        self._tensors = {home: x.clone() for home in tensors if (x := _some_values(*home)) is not None}
        self.children = {module: dict(module._modules) for module in model.modules() if _is_plain(module)}
        self._hooks = {module: hook_keys(module) for module in self.children}
        self._glance: _Glance | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_glance": None, "_values": None}

    def changes(self, traced: bool = False) -> Changes:
        """The same object for as long as nothing changes. Under a tracer, the tensors may not be the real ones."""
        glance = self._glance
        if traced or not self._tensors:
            tensors = []
        elif (values := self._values) and values.hold():
            tensors = values.changed
        else:
            self._values, tensors = None, self._changed_tensors()
            self._values = _Values.of(list(self._tensors), tensors)
        if glance is None or not glance.holds() or tensors != glance.changes.tensors:
            now = {home: described(*home) for home in self._described}
            changes = Changes(
                {home: x for home, x in now.items() if x != self._described[home]},
                tensors,
                {module: dict(module._modules) for module, old in self.children.items() if module._modules != old},
                [module for module, keys in self._hooks.items() if hook_keys(module) - keys],
            )
            glance = self._glance = _Glance(changes, list(now), self.children)
        return glance.changes

    def _changed_tensors(self) -> list[Home]:
        return [
            home
            for home, old in self._tensors.items()
            if (new := _some_values(*home)) is None or not torch.equal(new, old.to(new))
        ]


def _is_plain(module: nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule)


def _local(tensors: list[Any]) -> list[Any]:
    return list(itertools.filterfalse(seals.is_remote, tensors))


class _Values:
    """Tells, without a call of a torch operator, that some tensors are as they were when they were last compared.

    Reading a value on a device would make each call wait for it. So on a GPU it goes by seals, and on XLA by the writes
    that torch counts.
    """

    def __init__(self, homes: list[Home], tensors: list[Tensor], changed: list[Home]) -> None:
        self.changed = changed
        self._modules, self._names = zip(*homes, strict=True)
        self._tensors = tensors
        self._sealed, self._counted = list(filter(seals.is_remote, tensors)), _local(tensors)
        self._in_memory, self._lazy = [x for x in self._counted if x.is_cpu], [x for x in self._counted if not x.is_cpu]
        arrays = [x.detach().view(_INTEGERS[x.itemsize]).numpy() for x in self._in_memory]
        self._samples = [x[*(slice(None, None, 1 + n // 4) for n in x.shape)] if x.size > _SMALL else x for x in arrays]
        self._marks = self._present_marks()
        self._bytes = list(map(np.ndarray.tobytes, self._samples))

    @classmethod
    def of(cls, homes: list[Home], changed: list[Home]) -> "_Values | None":
        tensors: list[Any] = [getattr(module, name, None) for module, name in homes]
        plain = all(type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided for x in tensors)
        plain = plain and all(x.is_cpu or (x.is_xla and torch._is_functional_tensor(x)) for x in _local(tensors))
        plain = plain and all(x.itemsize in _INTEGERS and not x.is_inference() for x in _local(tensors))
        plain = plain and all(map(seals.seal, filter(seals.is_remote, tensors)))
        return cls(homes, tensors, changed) if plain else None

    def _present_marks(self) -> tuple[Any, ...]:
        writes = [(x.untyped_storage(), torch._functionalize_mutation_counter(x)) for x in self._lazy]
        versions = list(map(attrgetter("_version"), self._counted))
        return list(map(Tensor.data_ptr, self._in_memory)), versions, writes, seals.marks(self._sealed)

    def hold(self) -> bool:
        return (
            all(map(is_, map(getattr, self._modules, self._names, itertools.repeat(None)), self._tensors))
            and self._present_marks() == self._marks
            and list(map(np.ndarray.tobytes, self._samples)) == self._bytes
        )


class _Glance:
    """The present state, laid out so that a few loops in C can tell whether it still holds."""

    def __init__(self, changes: Changes, attributes: list[Home], children: Mapping[nn.Module, Any]) -> None:
        self.changes = changes
        self._counts = RemovableHandle.next_id, Reports.count  # torch counts every hook that is registered
        values = {id(x): x for x in itertools.starmap(_setting, attributes)}
        inherited = {(type(m), name) for m, name in attributes if name not in vars(m) and name != "forward"}
        self._kinds, self._shared = [kind for kind, _ in inherited], [name for _, name in inherited]
        self._defaults = list(map(getattr, self._kinds, self._shared, itertools.repeat(None)))
        attributes = [(module, name) for module, name in attributes if not hasattr(type(module), "_reports")]
        self._holders, self._names = [vars(module) for module, _ in attributes], [name for _, name in attributes]
        self._values = list(map(dict.get, self._holders, self._names))
        self._containers = [found for x in values.values() for found in _containers(x)]
        self._containers += [
            module._modules for module, old in children.items() if old and type(module._modules) is not Children
        ]
        self._containers += [vars(module)[table] for module in changes.hooked for table in HOOKS]
        self._contents = list(map(copy.copy, self._containers))

    def holds(self) -> bool:
        try:
            return (
                self._counts == (RemovableHandle.next_id, Reports.count)
                and all(map(is_, map(dict.get, self._holders, self._names), self._values))
                and all(map(is_, map(getattr, self._kinds, self._shared, itertools.repeat(None)), self._defaults))
                and self._containers == self._contents
            )
        except (RuntimeError, ValueError):  # another tensor or array is in one of them
            return False

"""Put a guard in front of a model's methods. They become attributes, so that its modules keep their classes."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import fx, nn
from torch.compiler import is_dynamo_compiling

from normopt import trees
from normopt.graph import generated
from normopt.graph.modules import shell
from normopt.guards import tracers
from normopt.guards.guard import Guard
from normopt.guards.original import Attachment
from normopt.layers import reporting

# Hugging Face's names for writing a checkpoint that the original's class is to read.
_SAVING = ("save_pretrained", "push_to_hub")


class _Running(threading.local):
    guard: Guard | None = None


_running = _Running()
_entries: "weakref.WeakValueDictionary[int, Entry]" = weakref.WeakValueDictionary()


class Entry(Attachment):
    """One guarded method of one module."""

    def __init__(self, guard: Guard, module: nn.Module, method: str) -> None:
        self.__setstate__({"guard": guard, "module": module, "method": method})

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.guard: Guard = state["guard"]
        self.module: nn.Module = state["module"]
        self.method: str = state["method"]
        self.__name__, self.token = self.method, id(self)
        _entries[self.token] = self

    @property
    def __wrapped__(self) -> Any:
        """The method without the guard. `inspect` and the like look here."""
        return getattr(type(self.module), self.method).__get__(self.module)

    @property
    def __code__(self) -> Any:
        return self.__wrapped__.__code__  # torch.export reads it

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if is_dynamo_compiling():
            if self.module is self.guard.original.model and not _is_clear(
                self.token, tuple(keywords), *args, *keywords.values()
            ):
                return torch.compiler.disable(self._serve)(args, keywords)
        elif _running.guard is not self.guard and fx.Proxy not in map(type, args):
            return self._serve(args, keywords)
        return getattr(type(self.module), self.method)(self.module, *args, **keywords)

    def _serve(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        outer, _running.guard = _running.guard, self.guard
        try:
            return self.guard.serve(self.module, self.method, self.__wrapped__, args, keywords)
        finally:
            _running.guard = outer


@torch.compiler.assume_constant_result
def _is_clear(token: int, names: tuple[str, ...], *values: Any) -> bool:
    """Dynamo runs this as it compiles, on the real arguments. It compiles again for any that take another path."""
    entry, split = _entries[token], len(values) - len(names)
    keywords = dict(zip(names, values[split:], strict=True))
    with tracers.unobserved():
        return entry.guard.route(entry.module, entry.method, values[:split], keywords, False).obstacle is None


class _OnTensors(Entry):
    """For a method that could run layers, but may as well be there to change them."""

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return (super().__call__ if trees.tensors((args, keywords)) else self.__wrapped__)(*args, **keywords)


class _Saving(Entry):
    def __call__(self, *args: Any, **keywords: Any) -> Any:
        return self.guard.save(self.module, self.method, args, keywords)


class _Scriptable(Entry):
    def __call__(self) -> nn.Module:
        """TorchScript compiles every path, and no guard: it gets the original where a path could break a rewrite."""
        if self.guard.has_other_paths(self.module) and not self.guard.original.edited():
            with self.guard.original.assembled(self.module) as twins:
                return twins[self.module]
        return _bare(shell(self.module))


class _Replicating(Entry):
    def __call__(self) -> nn.Module:
        """A replica for DataParallel shares its attributes, which would lead back to this module."""
        return _bare(self.__wrapped__())


def _bare(module: nn.Module) -> nn.Module:
    for name in [name for name, x in vars(module).items() if isinstance(x, Entry)]:
        del vars(module)[name]
    return module


def install(guard: Guard) -> None:
    for module, methods in guard.entries.items():
        kinds: dict[str, type[Entry]] = dict.fromkeys(methods, Entry)
        kinds |= dict.fromkeys(guard.others if module is guard.original.model else (), _OnTensors)
        kinds |= {name: _Saving for name in _SAVING if hasattr(module, name)}
        kinds |= {"__prepare_scriptable__": _Scriptable, "_replicate_for_data_parallel": _Replicating}
        for name, kind in kinds.items():
            vars(module).setdefault(name, kind(guard, module, name))  # what the user has patched stays


def guards_in(model: nn.Module) -> list[Guard]:
    found = (x.guard for module in model.modules() for x in vars(module).values() if isinstance(x, Entry))
    return list(dict.fromkeys(found))


@contextlib.contextmanager
def lifted(model: nn.Module, scripted: bool = False) -> Iterator[None]:
    """For an exporter, whose file holds one path, and is checked on that; unless it is `scripted`, and holds all."""
    held = [(m, {name: x for name, x in vars(m).items() if isinstance(x, Entry)}) for m in model.modules()]
    kinds = {module: type(module) for module in model.modules()}
    plain: Callable[..., type] = functools.cache(lambda kind: generated.without(kind, reporting.members))
    try:
        for module, entries in held:
            if reporting.members in generated.lineage(kinds[module])[1]:
                module.__class__ = plain(kinds[module])
            vars(_bare(module)).update({name: x for name, x in entries.items() if scripted and type(x) is _Scriptable})
        yield
    finally:
        for module, entries in held:
            vars(module).update(entries)
            object.__setattr__(module, "__class__", kinds[module])

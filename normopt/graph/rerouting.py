"""Make a module call a substitute wherever its code calls a torch function.

Unlike an fx graph, this holds on every path: in training mode, with optional arguments, and at any input size.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch._ops import OpOverloadPacket
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from normopt.graph import code
from normopt.graph.callers import Callers
from normopt.graph.dataflow import Refused
from normopt.graph.generated import derive, lineage
from normopt.graph.modules import shell
from normopt.graph.recording import Recording

# By the name of a torch function or method. A substitute takes its arguments, and returns None to leave a call to it.
Substitutes = Mapping[str, Callable[..., Any]]
_NUMPY = {"axis": "dim", "keepdims": "keepdim"}  # torch takes these spellings too


def _name_in_torch(func: Any) -> str:
    """A library's own operator may be called `relu` or `linear` too, and compute something else."""
    name = getattr(func, "__name__", "")
    return "" if isinstance(func, OpOverloadPacket) and func is not getattr(torch.ops.aten, name, None) else name


class Rerouting(TorchFunctionMode):
    lets_kernels_run = True

    def __init__(self, substitutes: Substitutes) -> None:
        super().__init__()
        self.substitutes = substitutes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = _name_in_torch(func), kwargs or {}
        if name in self.substitutes and "out" not in kwargs:
            result = self.substitutes[name](*args, **{_NUMPY.get(key, key): x for key, x in kwargs.items()})
            if result is not None:
                self.served(name)
                return result
        return func(*args, **kwargs)

    def served(self, name: str) -> None:
        pass


class Survey(Rerouting):
    """Notes, for each module's path, which of its calls the substitutes take, now or `later` at another size."""

    lets_kernels_run = False

    def __init__(self, substitutes: Substitutes, model: nn.Module, later: Callable[..., bool] | None = None) -> None:
        super().__init__(substitutes)
        self.found: dict[str, set[str]] = {}
        self._callers, self._later = Callers(model), later

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = _name_in_torch(func)
        if self._later and name in self.substitutes and self._later(*args, **(kwargs or {})):
            self.served(name)
        return super().__torch_function__(func, types, args, kwargs)

    def served(self, name: str) -> None:
        self.found.setdefault(self._callers.called(), set()).add(name)


def substitutes_of(module: nn.Module) -> Substitutes:
    return lineage(type(module))[1].get(_members, [{}])[0]


def rerouted(recording: Recording, module: nn.Module, substitutes: Substitutes) -> nn.Module:
    """The module with a subclass of its class. Its hooks, tensors and children stay, and are covered too."""
    if module in recording.excluded:
        raise Refused("excluded by --exclude")
    if parametrize.is_parametrized(module) or hasattr(module, "graph"):
        raise Refused("its class is made by torch, for a parametrization or a graph; move the call to a child module")
    twin = shell(module)
    twin.__class__ = derive(
        type(module), _members, {**substitutes_of(module), **substitutes}, code.entry_methods(module)
    )
    return twin


def _members(base: type, substitutes: Substitutes, methods: list[str]) -> dict[str, Any]:
    def wrapped(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            with Rerouting(substitutes):
                return method(*args, **kwargs)

        return wrapper

    # `__call__` and not `forward`: weight_norm works in a hook, and tools that read `forward` still can.
    return {name: wrapped(getattr(base, name)) for name in ("__call__", *methods)}


def _restore(make: Callable[..., Any], arguments: tuple, substitutes: Substitutes, methods: list[str]) -> nn.Module:
    """Released pickles call this."""
    return object.__new__(derive(type(make(*arguments)), _members, substitutes, methods))

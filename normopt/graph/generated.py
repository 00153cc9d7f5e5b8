"""Subclasses that are made at run time, and whose modules can still be copied and pickled."""

import hashlib
import importlib
import linecache
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import fx, nn

Members = Callable[..., dict[str, Any]]  # of the base class and more arguments, all of which can be pickled


def derive(kind: type[nn.Module], members: Members, *arguments: Any) -> type[nn.Module]:
    """A subclass under the same name. It takes the place of an earlier one from the same `members`."""
    base, steps = lineage(kind)
    return build(base, {**steps, members: arguments})


def lineage(kind: type[nn.Module]) -> tuple[type[nn.Module], dict[Members, tuple[Any, ...]]]:
    """The class that can be imported, and the steps that lead from it to `kind`."""
    return vars(kind).get("_lineage", (kind, {}))


def build(base: type[nn.Module], steps: dict[Members, tuple[Any, ...]]) -> type[nn.Module]:
    kind = base
    for members, arguments in sorted(steps.items(), key=lambda step: step[0] is not _forward):
        own = {"__reduce_ex__": _reduce, "_lineage": (base, steps), "__module__": base.__module__}
        kind = type(base.__name__, (kind,), own | members(kind, *arguments))
    return kind


def _reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
    return _new, lineage(type(self)), self.__getstate__()


def _new(base: type[nn.Module], steps: dict[Members, tuple[Any, ...]]) -> nn.Module:
    return object.__new__(build(base, steps))


def with_forward(kind: type[nn.Module], graph: fx.Graph) -> type[nn.Module]:
    """A subclass of `kind` that runs `graph`."""
    program = graph.python_code("self")
    names = {
        name: _Import(value.__name__) if isinstance(value, ModuleType) else value
        for name, value in program.globals.items()
        if value is not type(None)
    }
    return derive(kind, _forward, program.src, names)


def has_forward(kind: type[nn.Module]) -> bool:
    return _forward in lineage(kind)[1]


def is_only_forward_of(kind: type[nn.Module], base: type | None) -> bool:
    """Whether it differs from `base` by a generated `forward` alone."""
    return lineage(kind)[0] is base and list(lineage(kind)[1]) == [_forward]


class _Import(str):
    """The name of a Python module, which unlike the module can be pickled."""


def _forward(base: type, source: str, names: dict[str, Any]) -> dict[str, Any]:
    filename = f"<normopt {base.__name__}.forward {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename  # for tracebacks
    scope = {name: importlib.import_module(v) if isinstance(v, _Import) else v for name, v in names.items()}
    exec(compile(source, filename, "exec"), scope)
    return {"forward": scope["forward"], "__module__": __name__}


def _restore(base: type[nn.Module], source: str, names: dict[str, Any]) -> nn.Module:
    """Released pickles call this."""
    return _new(base, {_forward: (source, names)})

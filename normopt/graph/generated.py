"""Classes whose `forward` is generated from an fx graph, and which can still be copied and pickled."""

import hashlib
import importlib
import linecache
from types import ModuleType
from typing import Any

from torch import fx, nn


def with_forward(kind: type[nn.Module], graph: fx.Graph) -> type[nn.Module]:
    """A subclass of `kind`, with the same name, that runs `graph`."""
    program = graph.python_code("self")
    base = getattr(kind, "_original_class", kind)
    names = {
        name: _Import(value.__name__) if isinstance(value, ModuleType) else value
        for name, value in program.globals.items()
        if value is not type(None)
    }
    return _subclass(base, program.src, names)


class _Import(str):
    """The name of a Python module, which unlike the module can be pickled."""


def _subclass(base: type, source: str, names: dict[str, Any]) -> type[nn.Module]:
    filename = f"<normopt {base.__name__}.forward {hashlib.sha256(source.encode()).hexdigest()[:8]}>"
    linecache.cache[filename] = len(source), None, source.splitlines(keepends=True), filename  # for tracebacks
    scope = {name: importlib.import_module(v) if isinstance(v, _Import) else v for name, v in names.items()}
    exec(compile(source, filename, "exec"), scope)

    def reduce(self: nn.Module, protocol: int) -> tuple[Any, ...]:
        return _restore, (base, source, names), self.__getstate__()

    members = {"forward": scope["forward"], "__reduce_ex__": reduce, "_original_class": base, "__module__": __name__}
    return type(base.__name__, (base,), members)


def _restore(base: type, source: str, names: dict[str, Any]) -> nn.Module:
    return object.__new__(_subclass(base, source, names))

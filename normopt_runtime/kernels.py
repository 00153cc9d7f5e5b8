"""The choice among the builds of the kernels, of which there is one for each instruction set."""

import importlib
from collections.abc import Iterator
from types import ModuleType

INSTRUCTION_SETS = ("avx512", "avx2", "portable")  # fastest first


def runnable() -> list[str]:
    """The builds that this install has and this processor can run, fastest first."""
    try:
        return list(_runnable())
    except ImportError:
        return []


def load(instruction_set: str | None = None) -> ModuleType:
    """The kernels built for `instruction_set`; by default the fastest. Raises ImportError, with the reason."""
    try:
        chosen = next((name for name in _runnable() if instruction_set in (None, name)), None)
    except ModuleNotFoundError:
        raise ImportError("the CPU kernels were not built; install GCC or Clang, then reinstall normopt") from None
    if chosen is None:
        raise ImportError(f"no {instruction_set!r} kernels can run here; choose from {', '.join(runnable())}")
    return _import(chosen)


def _runnable() -> Iterator[str]:
    portable = _import("portable")  # the only one that is safe to import before asking
    for name in filter(portable.processor_supports, INSTRUCTION_SETS):
        try:
            _import(name)
        except ImportError:
            continue
        yield name


def _import(instruction_set: str) -> ModuleType:
    return importlib.import_module(f"normopt_runtime._cpu_{instruction_set}")

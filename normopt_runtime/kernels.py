"""The builds of the kernels in libnormopt.so, of which there is one for each instruction set."""

import importlib
from types import ModuleType


def binding() -> ModuleType:
    """The extension. Raises ImportError, with the reason."""
    try:
        return importlib.import_module("normopt_runtime._binding")
    except ModuleNotFoundError:
        raise ImportError(
            "the CPU kernels were not built; on Linux, install g++ and Python's headers, then reinstall normopt "
            "(with -v, pip shows what fails)"
        ) from None


def runnable() -> list[str]:
    """The builds that this install has and this processor can run, fastest first."""
    try:
        return [build.INSTRUCTION_SET for build in binding().BUILDS]
    except ImportError:
        return []


def load(instruction_set: str | None = None) -> ModuleType:
    """The kernels built for `instruction_set`; by default the fastest. Raises ImportError, with the reason."""
    for build in binding().BUILDS:
        if instruction_set in (None, build.INSTRUCTION_SET):
            return build
    raise ImportError(f"no {instruction_set!r} kernels can run here; choose from {', '.join(runnable())}")

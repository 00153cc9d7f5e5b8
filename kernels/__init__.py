"""The compiled CPU kernels and the choice among their builds; and the way to the Triton kernels in cuda/.

The CPU kernels take raw addresses and check nothing: call them through `normopt.ops`. cpu/kernels.h lists them, and
cpu/tensors.h the functions that get an address from a tensor.
"""

import importlib
from types import ModuleType

import torch
from torch.utils.dlpack import to_dlpack

from normopt.kernels import openmp

INSTRUCTION_SETS = ("avx512", "avx2", "portable")  # fastest first


class Unsupported(Exception):
    """No kernel can serve this call; the message says why."""


def runnable() -> list[str]:
    """The builds that this install has and this processor can run, fastest first."""
    try:
        portable = _import("portable")
    except ImportError:
        return []
    found = []
    for name in INSTRUCTION_SETS:
        if portable.processor_supports(name):
            try:
                _import(name)
            except ImportError:
                continue
            found.append(name)
    return found


def load(instruction_set: str | None = None) -> ModuleType:
    """The kernels built for `instruction_set`; by default the fastest. Raises ImportError, with the reason."""
    try:
        _import("portable")
    except ModuleNotFoundError:
        raise ImportError("the CPU kernels were not built; install GCC or Clang, then reinstall normopt") from None
    choices = runnable()
    if instruction_set is not None and instruction_set not in choices:
        raise ImportError(f"no {instruction_set!r} kernels can run here; choose from {', '.join(choices)}")
    return _import(instruction_set or choices[0])


def require_cuda() -> ModuleType:
    """The Triton kernels, imported on first use. Raises ImportError, with the reason."""
    try:
        return importlib.import_module(f"{__name__}.cuda")
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            raise ImportError("Triton is not installed; it comes with torch's CUDA builds for Linux") from None
        raise
    except Exception as error:  # a Triton that is too old, or does not fit the driver
        raise ImportError(f"this Triton cannot load the kernels ({type(error).__name__}: {error})") from error


def _import(instruction_set: str) -> ModuleType:
    module = importlib.import_module(f"{__name__}._cpu_{instruction_set}")
    module.recognize(torch.Tensor, torch.nn.Parameter, to_dlpack, Unsupported)
    openmp.lend(module)
    return module

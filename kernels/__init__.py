"""The compiled CPU kernels, made ready for torch's tensors; and the way to the Triton kernels in cuda/.

The CPU kernels take raw addresses and check nothing: call them through `normopt.ops`. cpu/kernels.h lists them, and
python/tensors.h the functions that get an address from a tensor. The builds themselves are in `normopt_runtime`.
"""

import functools
import importlib
from pathlib import Path
from types import ModuleType

import torch
from normopt.kernels import openmp
from torch.utils.dlpack import to_dlpack

from normopt_runtime import kernels as builds
from normopt_runtime.kernels import runnable

__all__ = ["Unsupported", "load", "require_cuda", "runnable"]


class Unsupported(Exception):
    """No kernel can serve this call; the message says why."""


def load(instruction_set: str | None = None) -> ModuleType:
    """The kernels built for `instruction_set`; by default the fastest. Raises ImportError, with the reason."""
    _require_own_library()
    module = builds.load(instruction_set)
    module.recognize(torch.Tensor, torch.nn.Parameter, to_dlpack, Unsupported)
    openmp.lend(module)
    return module


@functools.cache
def _require_own_library() -> None:
    """The wheel of normopt_runtime replaces files of normopt's own, and the kernels trust their callers."""
    theirs = builds.binding().STAMP
    if theirs != Path(__file__).with_name("stamp").read_text():
        raise ImportError(
            "normopt_runtime is of another version; pip uninstall normopt_runtime, then reinstall normopt"
        )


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

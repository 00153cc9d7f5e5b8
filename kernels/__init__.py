"""The compiled CPU kernels, made ready for torch's tensors; and the way to the Triton kernels in cuda/.

The CPU kernels take raw addresses and check nothing: call them through `normopt.ops`. cpu/kernels.h lists them, and
python/tensors.h the functions that get an address from a tensor. The builds themselves are in `normopt_runtime`.
"""

import importlib
from types import ModuleType

import torch
from normopt.kernels import openmp
from torch.utils.dlpack import to_dlpack

from normopt_runtime import kernels as builds
from normopt_runtime.kernels import INSTRUCTION_SETS, runnable

__all__ = ["INSTRUCTION_SETS", "Unsupported", "load", "require_cuda", "runnable"]


class Unsupported(Exception):
    """No kernel can serve this call; the message says why."""


def load(instruction_set: str | None = None) -> ModuleType:
    """The kernels built for `instruction_set`; by default the fastest. Raises ImportError, with the reason."""
    module = builds.load(instruction_set)
    module.recognize(torch.Tensor, torch.nn.Parameter, to_dlpack, Unsupported)
    openmp.lend(module)
    return module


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

# mypy: disable-error-code="import-untyped, import-not-found"
"""Start a kernel on the device of its tensors."""

from collections.abc import Callable
from typing import Any

import numpy
import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret

# Triton's own functions became interpreted, or not, when it was imported, and the two kinds cannot call each other.
if isinstance(tl.sum, triton.JITFunction) == INTERPRETED:
    raise ImportError("TRITON_INTERPRET was changed after Triton was imported; set it before Python starts")


# Triton works out on every call which compilation its arguments need, and on a small tensor that takes longer than
# the kernel. So a launch that has been made before goes straight to the compiled kernel.
_launched: dict[tuple[Any, ...], Callable[..., None]] = {}
_MOST_REMEMBERED = 8192
_TENSORS = frozenset((Tensor, torch.nn.Parameter))


def launch(kernel: Any, programs: int, warps: int, *arguments: Any, **options: Any) -> None:
    """`arguments` are all of the kernel's, in order, and `options` are Triton's.

    A kernel with an epilogue runs on the current device, and any other on that of its first argument.
    """
    if INTERPRETED:
        with numpy.errstate(all="ignore"):  # lanes that are masked off divide by zero, as they may
            kernel[(programs,)](*arguments)
        return
    if tuple in map(type, arguments):  # an epilogue, which is launched only to be tried or captured
        kernel[(programs,)](*arguments, num_warps=warps, **options)
        return
    device = arguments[0].get_device()
    if device >= 0 and device != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton launches on the current device, wherever the tensors are
            launch(kernel, programs, warps, *arguments, **options)
        return

    described, passed = list(arguments), list(arguments)
    for index, argument in enumerate(arguments):
        if type(argument) in _TENSORS:
            passed[index] = address = argument.data_ptr()
            described[index] = argument.dtype, address % 16  # all that Triton compiles for
    key = kernel.fn, device, programs, warps, *described
    if again := _launched.get(key):
        again(*passed)
    else:
        compiled = kernel[(programs,)](*arguments, num_warps=warps, **options)
        if len(_launched) >= _MOST_REMEMBERED:
            _launched.clear()
        _launched[key] = compiled[(programs, 1, 1)]

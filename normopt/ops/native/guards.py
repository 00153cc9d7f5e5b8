"""What must hold before a kernel may run. The checks on tensors themselves are in kernels/cpu/tensors.cpp."""

from math import inf
from typing import Any

from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad

from normopt.kernels import Unsupported

# Numbered as in kernels/cpu/kernels.h.
_ACTIVATIONS = {None: 0, "relu": 1, "relu6": 2, "silu": 3, "gelu": 4, "hardswish": 5}


def observer() -> str | None:
    """What is watching torch's operators and would miss a kernel, if anything is."""
    if _is_tracing():
        return "torch.jit.trace is recording"
    if _is_torch_function_mode_enabled() or _len_torch_dispatch_stack():
        return "a torch function or dispatch mode is active, as under torch.export"
    if _are_functorch_transforms_active():
        return "a torch.func transform is active"
    if forward_ad._current_level >= 0:
        return "forward-mode differentiation is active"
    return None


def activation_code(act: Any) -> int:
    try:
        return _ACTIVATIONS[act]
    except (KeyError, TypeError):
        raise Unsupported(f"{act!r} is not an activation") from None


def is_number(value: Any) -> bool:
    return isinstance(value, float) or type(value) is int


def check_eps(eps: Any) -> None:
    # Versions of torch differ on zero, and a tiny eps is zero as a float32.
    if not (isinstance(eps, (float, int)) and 1e-37 < eps < inf):
        raise Unsupported("eps is not a positive number")


def channel_geometry(shape: tuple[int, ...], elements: int, channels_last: bool) -> tuple[int, int, int, bool]:
    """Batch, channels, pixels, and whether channels are innermost, from what the kernels' `dense` found."""
    if len(shape) < 2:
        raise Unsupported("the input has no channel dimension")
    pixels = elements // (shape[0] * shape[1])
    return shape[0], shape[1], pixels, channels_last or pixels == 1

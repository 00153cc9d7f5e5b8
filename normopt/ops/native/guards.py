"""What must hold before a kernel may run. The checks on tensors themselves are in kernels/python/tensors.cpp."""

from math import inf
from typing import Any

from torch import Tensor, is_autocast_enabled, is_grad_enabled

from normopt.kernels import Unsupported
from normopt.ops.activations import ACTIVATIONS

# Numbered as in kernels/cpu/kernels.h.
FLOAT32 = 0
_ACTIVATIONS = {name: code for code, name in enumerate([None, *ACTIVATIONS])}


def activation_code(act: Any) -> int:
    try:
        return _ACTIVATIONS[act]
    except (KeyError, TypeError):
        raise Unsupported(f"{act!r} is not an activation") from None


def check_inference(*tensors: Tensor | None) -> None:
    """For the kernels that have no backward pass and know float32 alone."""
    for tensor in tensors if is_grad_enabled() else ():
        if getattr(tensor, "requires_grad", False) is True:  # not for an fx proxy
            raise Unsupported("the kernel has no backward pass")
    if is_autocast_enabled("cpu"):
        raise Unsupported("autocast is on")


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

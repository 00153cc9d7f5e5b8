"""What must hold before a kernel may be handed a tensor's address. These run on every call, so they are terse."""

from math import inf
from typing import Any

import torch
from torch import Tensor, strided
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad
from torch.nn import Parameter

# Numbered as in kernels/cpu/kernels.h.
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
_ACTIVATIONS = {None: 0, "relu": 1, "relu6": 2, "silu": 3, "gelu": 4, "hardswish": 5}

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Unsupported(Exception):
    """No kernel can serve this call; the message says why."""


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


def address(tensor: Any) -> int:
    """Where the elements are, for a tensor whose memory holds just what it appears to."""
    kind = type(tensor)
    if kind is not Tensor and kind is not Parameter:
        raise Unsupported(f"a {kind.__name__} is not a plain tensor")
    if not tensor.is_cpu:
        raise Unsupported("a tensor is not on the CPU")
    if tensor.layout is not strided or tensor.is_nested or tensor.is_neg():
        raise Unsupported("a tensor is sparse, nested, opaque or lazily negated")
    try:
        pointer = tensor.data_ptr()
    except RuntimeError:
        raise Unsupported("a tensor has no storage") from None
    if not pointer:  # as for every empty tensor
        raise Unsupported("a tensor is empty")
    return pointer


def dtype_code(dtype: torch.dtype) -> int:
    code = DTYPES.get(dtype)
    if code is None:
        raise Unsupported(f"there is no kernel for {dtype}")
    return code


def activation_code(act: Any) -> int:
    try:
        return _ACTIVATIONS[act]
    except (KeyError, TypeError):
        raise Unsupported(f"{act!r} is not an activation") from None


def is_number(value: Any) -> bool:
    return isinstance(value, float) or type(value) is int


def check_eps(eps: Any) -> None:
    # Versions of torch differ on zero, and a tiny eps is zero as a float32.
    if not (is_number(eps) and 1e-37 < eps < inf):
        raise Unsupported("eps is not a positive number")


def memory_format(x: Tensor) -> torch.memory_format:
    if x.is_contiguous():
        return torch.contiguous_format
    layout = _CHANNELS_LAST.get(x.dim())
    if layout is None or not x.is_contiguous(memory_format=layout):
        raise Unsupported("the input is neither contiguous nor channels_last")
    return layout


def channel_geometry(x: Tensor, layout: torch.memory_format) -> tuple[int, int, int, bool]:
    """Batch, channels, pixels, and whether channels are innermost."""
    shape = x.shape
    if len(shape) < 2:
        raise Unsupported("the input has no channel dimension")
    batch, channels = shape[0], shape[1]
    pixels = x.numel() // (batch * channels)
    return batch, channels, pixels, pixels == 1 or layout is not torch.contiguous_format


def per_channel(dtype: torch.dtype, channels: int, *vectors: Tensor | None) -> list[int]:
    """The vectors' common dtype code, then their addresses (0 for None). `dtype` is the input's."""
    common = None
    found = [0]
    shape = (channels,)
    for vector in vectors:
        if vector is None:
            found.append(0)
            continue
        found.append(address(vector))
        if vector.shape != shape or not vector.is_contiguous():
            raise Unsupported("a parameter is not a contiguous vector with one value per channel")
        if common is None:
            common = vector.dtype
        elif vector.dtype is not common:
            raise Unsupported("the parameters differ in dtype")
    if common is not None and common is not torch.float32:
        if common is not dtype:
            raise Unsupported("the parameters are neither float32 nor of the input's dtype")
        found[0] = DTYPES[dtype]
    return found

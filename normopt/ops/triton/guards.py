"""What must hold of a tensor before a Triton kernel may have it."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from normopt.kernels import Unsupported
from normopt.kernels.cuda import INTERPRETED

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@cache
def why_not_on(device: torch.device) -> str | None:
    """Why the kernels cannot run on this device, if they cannot."""
    if device.type != "cuda":
        if INTERPRETED and device.type == "cpu":
            return None
        return f"the tensor is on {device.type}, not on a GPU; TRITON_INTERPRET=1 emulates the kernels on the CPU"
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return "the kernels need an NVIDIA GPU of compute capability 8.0 or later"
    return None


def check_plain(x: Any, device: torch.device | None = None) -> None:
    """An ordinary tensor, whose memory holds its values. `device` is the input's, if this is not the input."""
    if type(x) is not Tensor and type(x) is not Parameter:
        raise Unsupported("an argument is not a plain tensor")
    if x.dtype not in _DTYPES:
        raise Unsupported("a tensor is not float32, float16 or bfloat16")
    if device is None:
        if reason := why_not_on(x.device):
            raise Unsupported(reason)
    elif x.device != device:
        raise Unsupported("the tensors are on different devices")
    try:
        ordinary = x.data_ptr() and not (x.is_nested or x.is_neg())
    except RuntimeError:  # sparse, or batched
        ordinary = False
    if not ordinary or not x.numel():
        raise Unsupported("a tensor is empty, sparse, nested or lazily computed")


def dense(x: Tensor) -> tuple[Tensor, torch.memory_format]:
    """`x`, or a copy in the layout that is nearest to its own; and that layout."""
    if not x.is_contiguous() and (layout := _CHANNELS_LAST.get(x.dim())) is not None:
        if x.is_contiguous(memory_format=layout):
            return x, layout
        if x.shape[1] > 1 and 0 < x.stride(1) < min(x.stride()[2:]):
            return x.contiguous(memory_format=layout), layout
    return x.contiguous(), torch.contiguous_format


def conform(tensor: Any, like: Tensor, layout: torch.memory_format) -> Tensor:
    """`tensor`, laid out so that the offsets of `like` serve for it too."""
    check_plain(tensor, like.device)
    if tensor.dtype is not like.dtype or tensor.shape != like.shape:
        raise Unsupported("a residual or gradient differs from the input in shape or dtype")
    return tensor.contiguous(memory_format=layout)


def check_per_channel(x: Tensor, channels: int, *vectors: Tensor | None) -> None:
    device, common = x.device, None
    for vector in vectors:
        if vector is not None:
            check_plain(vector, device)
            if vector.shape != (channels,) or not vector.is_contiguous():
                raise Unsupported("a parameter is not a contiguous vector with one value per channel")
            common = common or vector.dtype
            if vector.dtype is not common or common not in (torch.float32, x.dtype):
                raise Unsupported("the parameters are neither all float32 nor all of the input's dtype")


def autocast_widens(x: Tensor) -> bool:
    """On a GPU, and not on the CPU, autocast runs torch's `group_norm` and `renorm` in float32."""
    return x.is_cuda and torch.is_autocast_enabled("cuda")

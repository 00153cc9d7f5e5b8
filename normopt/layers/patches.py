"""`unfold` and `fold` as gathers and scatters along each axis, which XLA lowers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _pairs(*values: Any) -> list[list[int]]:
    return [[int(n) for n in (value if isinstance(value, tuple | list) else [value]) * 2][:2] for value in values]


def _index(x: Tensor, length: int, kernel: int, dilation: int, stride: int) -> Tensor:
    """Where each element of the kernel lies in each patch, as (element, patch)."""
    starts = range(0, length - dilation * (kernel - 1), stride)
    return torch.tensor([[start + k * dilation for start in starts] for k in range(kernel)], device=x.device)


def sliding_windows(input: Tensor, dimension: int, size: int, step: int) -> Tensor | None:
    """`Tensor.unfold`, as a copy instead of a view."""
    if not input.dim() or not 0 < size <= input.shape[dimension]:
        return None
    axis = dimension % input.dim()
    index = _index(input, input.shape[axis], size, 1, step)
    return input.index_select(axis, index.flatten()).unflatten(axis, index.shape).movedim(axis, -1)


def image_patches(input: Tensor, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    kernel, dilation, padding, stride = _pairs(kernel_size, dilation, padding, stride)
    x = F.pad(input, [padding[1], padding[1], padding[0], padding[0]])
    for n in (0, 1):
        axis = x.dim() - 2 + n
        index = _index(x, x.shape[axis], kernel[n], dilation[n], stride[n])
        x = x.index_select(axis, index.flatten()).unflatten(axis, index.shape)
    return x.transpose(-3, -2).flatten(-2).flatten(-4, -2)


def unfold(input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    """`F.unfold` and `Tensor.unfold` share a name. The first always passes on `dilation` as a keyword."""
    if torch.jit.is_tracing():  # a trace would freeze the indices
        return None
    return (image_patches if "dilation" in kwargs else sliding_windows)(input, *args, **kwargs)


def fold(input: Tensor, output_size: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Tensor | None:
    if torch.jit.is_tracing():
        return None
    size, kernel, dilation, padding, stride = _pairs(output_size, kernel_size, dilation, padding, stride)
    padded = [size[n] + 2 * padding[n] for n in (0, 1)]
    rows, columns = (_index(input, padded[n], kernel[n], dilation[n], stride[n]) for n in (0, 1))
    x = input.unflatten(-1, (rows.shape[1], columns.shape[1])).unflatten(-3, (-1, *kernel)).transpose(-3, -2)
    x = x.flatten(-2).flatten(-3, -2)
    for n, index in enumerate((rows, columns)):
        axis = x.dim() - 2 + n
        x = x.new_zeros(*x.shape[:axis], padded[n], *x.shape[axis + 1 :]).index_add(axis, index.flatten(), x)
    return x[..., padding[0] : padding[0] + size[0], padding[1] : padding[1] + size[1]].contiguous()


PATCHES = {"unfold": unfold, "fold": fold}

"""What the autograd functions share."""

from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from normopt.kernels import Unsupported
from normopt.ops.native import memory
from normopt.ops.observers import observer

Gradients = tuple[Tensor | None, ...]
Form = tuple[int, tuple[int, ...], int, bool]  # what the kernels' `dense` says of a tensor, less its address


def any_requires_grad(*values: Any) -> bool:
    # The values are not checked yet, and the truth of an fx Proxy's attribute cannot be asked for.
    return any(getattr(value, "requires_grad", None) is True for value in values)


def check_backward() -> None:
    """A kernel's gradient is a constant to autograd, and invisible to whatever watches torch's operators."""
    if torch.compiler.is_dynamo_compiling() or torch.is_grad_enabled() or observer():
        raise Unsupported("the backward pass is itself being differentiated or recorded")


def conform(kernels: ModuleType, tensor: Tensor, form: Form) -> Tensor:
    """`tensor` as a kernel expects it. A gradient may have any strides, and hooks can replace a saved tensor."""
    dtype, shape, _, channels_last = form
    if kernels.plain(tensor)[1] != dtype or tensor.shape != shape:
        raise Unsupported("a tensor changed between the forward and backward passes")
    if not channels_last:
        return tensor.contiguous()
    return tensor.contiguous(memory_format=torch.channels_last if len(shape) == 4 else torch.channels_last_3d)


def buffers_for(kernels: ModuleType, inputs: Sequence[Tensor | None], needed: Sequence[bool]) -> Gradients:
    pairs = zip(inputs, needed, strict=False)
    return tuple(memory.like(kernels, x) if need and x is not None else None for x, need in pairs)


def buffer_for(tensor: Tensor | None, needed: bool) -> Tensor | None:
    return torch.empty_like(tensor) if needed and tensor is not None else None


def pointer(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def through_reference(
    reference: Callable[..., Tensor], inputs: Sequence[Tensor | None], needed: Sequence[bool], grad: Tensor
) -> Gradients:
    """The gradients of `reference(*inputs)`, by autograd; differentiable in turn if grad mode is on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view apiece keeps the gradients apart when one input is, or depends on, another.
        views = [None if tensor is None else tensor.view_as(tensor) for tensor in inputs]
        wanted = [view for view, need in zip(views, needed, strict=False) if need and view is not None]
        found = iter(torch.autograd.grad(reference(*views), wanted, grad, create_graph=create_graph))
    return tuple(next(found) if need and view is not None else None for view, need in zip(views, needed, strict=False))

"""What the autograd functions share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normopt.ops.native.guards import Unsupported, address, observer

Gradients = tuple[Tensor | None, ...]


def any_requires_grad(*values: Any) -> bool:
    # The values are not checked yet, and the truth of an fx Proxy's attribute cannot be asked for.
    return any(getattr(value, "requires_grad", None) is True for value in values)


def check_backward() -> None:
    """A kernel's gradient is a constant to autograd, and invisible to whatever watches torch's operators."""
    if torch.is_grad_enabled() or observer():
        raise Unsupported("the backward pass is itself being differentiated or recorded")


def conform(tensor: Tensor, shape: Sequence[int], dtype: torch.dtype, layout: torch.memory_format) -> Tensor:
    """`tensor` as a kernel expects it. A gradient may have any strides, and hooks can replace a saved tensor."""
    address(tensor)
    if tensor.shape != shape or tensor.dtype is not dtype:
        raise Unsupported("a tensor changed between the forward and backward passes")
    return tensor.contiguous(memory_format=layout)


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

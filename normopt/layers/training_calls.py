"""Substitutes that send a module's calls of torch functions to the bundled kernels, forward and backward."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normopt import ops
from normopt.ops import native, reference
from normopt.ops.activations import TABLE, recognize
from normopt.ops.backend import chosen_backend, chosen_kernels, run
from normopt.ops.native.guards import is_number
from normopt.ops.observers import saves_through_hooks

_LEAST = 1 << 16  # elements; under that, torch's own autograd costs less than a function in Python


def _is_plain(x: Tensor) -> bool:
    """float64 is for the check of a training step, which must take the same path."""
    is_dense = type(x) in (Tensor, torch.nn.Parameter) and x.layout is torch.strided and not x.is_nested
    return is_dense and x.is_cpu and x.dtype in (torch.float32, torch.float64)


def _is_worth_it(x: Any, inplace: bool = False) -> bool:
    """Whether x is a large activation on its way to a backward pass."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or chosen_backend() != "auto" or not chosen_kernels():
        return False
    if type(x) is not Tensor or not _is_plain(x):
        return False
    if not (torch.is_grad_enabled() and x.grad_fn and x.numel() >= _LEAST) or (inplace and x._is_view()):
        return False
    return not saves_through_hooks()  # a checkpoint may run this code again, outside its module


def _activation(function: str, input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    def argument(position: int, keyword: str, default: Any) -> Any:
        return args[position - 1] if position <= len(args) else kwargs.get(keyword, default)

    inplace = bool(argument(3 if function == "hardtanh" else 1, "inplace", False))
    act = recognize(function, argument) if _is_worth_it(input, inplace) else None
    return run(native.activation, reference.activation, input, act, inplace) if act else None


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """As a 1x1 convolution of one line of pixels."""
    if not (_is_worth_it(input) and _is_plain(weight) and weight.shape[1:] == input.shape[-1:]):
        return None
    if (
        torch.is_autocast_enabled("cpu")
        or not weight.is_contiguous()
        or (bias is not None and bias.shape != (len(weight),))
    ):
        return None
    pixels = input.reshape(1, 1, -1, weight.shape[1]).permute(0, 3, 1, 2)
    return ops.conv2d(pixels, weight[:, :, None, None], bias).permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)


def add(*operands: Any, **options: Any) -> Tensor | None:
    takes = len(operands) == 2 and not options and any(map(_is_worth_it, operands))
    return run(native.add, torch.add, *operands) if takes else None


def multiply(*operands: Any, **options: Any) -> Tensor | None:
    takes = len(operands) == 2 and not options and any(map(_is_worth_it, operands))
    return run(native.multiply, reference.multiply, *operands, False) if takes else None


def multiply_in_place(x: Tensor, other: Any) -> Tensor | None:
    takes = is_number(other) and _is_worth_it(x, inplace=True)
    return run(native.multiply, reference.multiply, x, other, True) if takes else None


def mean(input: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor | None:
    takes = _is_worth_it(input) and input.dim() == 4 and not options and dim in ((2, 3), [2, 3], (-2, -1), [-2, -1])
    return run(native.image_mean, reference.image_mean, input, keepdim) if takes else None


KERNELS: dict[str, Callable[..., Any]] = {
    "conv2d": ops.conv2d,
    "linear": linear,
    **{name: functools.partial(_activation, name) for row in TABLE.values() for name in row.spellings},
    "add": add,
    "mul": multiply,
    "mul_": multiply_in_place,
    "mean": mean,
}

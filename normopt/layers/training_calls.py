"""Substitutes that send a module's calls of torch functions to the bundled kernels, forward and backward."""

import functools
from typing import Any

import torch
from torch import Tensor

from normopt import ops
from normopt.ops import native, reference
from normopt.ops.activations import TABLE, recognize
from normopt.ops.backend import chosen_backend, run
from normopt.ops.native.guards import is_number

_LEAST = 1 << 16  # elements; under that, torch's own autograd costs less than a function in Python


def _is_worth_it(x: Any, inplace: bool = False) -> bool:
    """Whether x is a large activation on its way to a backward pass."""
    if torch.compiler.is_compiling() or type(x) is not Tensor or not x.is_cpu or chosen_backend() != "auto":
        return False
    if not (torch.is_grad_enabled() and x.grad_fn and x.numel() >= _LEAST) or (inplace and x._is_view()):
        return False
    # A checkpoint may run this code again outside its module, and expects the same tensors to be saved.
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def _activation(function: str, input: Tensor, *args: Any, **kwargs: Any) -> Tensor | None:
    def argument(position: int, keyword: str, default: Any) -> Any:
        return args[position - 1] if position <= len(args) else kwargs.get(keyword, default)

    inplace = bool(argument(3 if function == "hardtanh" else 1, "inplace", False))
    act = recognize(function, argument) if _is_worth_it(input, inplace) else None
    return run(native.activation, reference.activation, input, act, inplace) if act else None


def add(*operands: Any, **options: Any) -> Tensor | None:
    is_plain = len(operands) == 2 and not options and any(map(_is_worth_it, operands))
    return run(native.add, torch.add, *operands) if is_plain else None


def multiply(*operands: Any, **options: Any) -> Tensor | None:
    is_plain = len(operands) == 2 and not options and any(map(_is_worth_it, operands))
    return run(native.multiply, reference.multiply, *operands, False) if is_plain else None


def multiply_in_place(x: Tensor, other: Any) -> Tensor | None:
    is_plain = is_number(other) and _is_worth_it(x, inplace=True)
    return run(native.multiply, reference.multiply, x, other, True) if is_plain else None


def mean(input: Tensor, dim: Any = None, keepdim: bool = False, **options: Any) -> Tensor | None:
    is_of_images = isinstance(dim, tuple | list) and list(dim) in ([2, 3], [-2, -1]) and input.dim() == 4
    is_plain = is_of_images and not options and _is_worth_it(input)
    return run(native.image_mean, reference.image_mean, input, keepdim) if is_plain else None


KERNELS = {
    "conv2d": ops.conv2d,
    **{name: functools.partial(_activation, name) for row in TABLE.values() for name in row.spellings},
    "add": add,
    "mul": multiply,
    "mul_": multiply_in_place,
    "mean": mean,
}

"""Make the example input, if the machine can afford it."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normopt import trees
from normopt.errors import InputError
from normopt.graph.modules import duplicate, float_dtype, seeded
from normopt.host.machine import memory
from normopt.models.images import Preprocessing

_DEFAULT_SHAPE = (2, 3, 224, 224)
_SURELY_FITS = 2**21  # input elements
# Verification runs in float64, with a few activations and a convolution's column buffer alive at once.
_BYTES_PER_ELEMENT = 8 * 6


def example_inputs(
    model: nn.Module, shapes: Sequence[Sequence[int]], preprocessing: Preprocessing | None
) -> tuple[Tensor, ...]:
    shapes = shapes or [(2, *preprocessing.input_size) if preprocessing else _DEFAULT_SHAPE]
    require_affordable(model, shapes)
    with seeded():
        return tuple(torch.randn(tuple(shape)).to(float_dtype(model)) for shape in shapes)


class _Largest(TorchFunctionMode):
    elements = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.elements = max([self.elements, *(x.numel() for x in trees.tensors(result))])
        if getattr(func, "__name__", "") == "scaled_dot_product_attention":  # exporters spell out its scores
            self.elements = max(self.elements, math.prod(args[0].shape[:-1]) * args[1].shape[-2])
        return result


def require_affordable(model: nn.Module, shapes: Sequence[Sequence[int]]) -> None:
    """Refuse a shape that would exhaust the memory, judging by a run on the meta device, which allocates nothing."""
    elements = sum(math.prod(shape) for shape in shapes)
    if _SURELY_FITS < elements < memory():
        largest = _Largest()
        try:
            hollow = duplicate(model).to("meta")
            with torch.no_grad(), largest:
                hollow(*(torch.empty(tuple(shape), device="meta", dtype=float_dtype(model)) for shape in shapes))
        except Exception:
            largest.elements = max(largest.elements, 4 * elements)  # it needs real values: assume a typical stem
        elements = max(elements, largest.elements)
    if elements * _BYTES_PER_ELEMENT > memory():
        given = " and ".join(",".join(map(str, shape)) for shape in shapes)
        raise InputError(
            f"An input of shape {given} needs an estimated {elements * _BYTES_PER_ELEMENT // 2**30:,} GiB to convert, "
            f"and this machine has {memory() // 2**30} GiB. Use a smaller --input-shape: "
            "the module, and most exports, take other batch sizes afterwards."
        )

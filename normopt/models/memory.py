"""Refuse a shape that would exhaust the memory, judging by a run on the meta device, which allocates nothing."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normopt import trees
from normopt.errors import InputError
from normopt.graph.calls import Inputs, invoke
from normopt.graph.modules import snapshot
from normopt.host.machine import memory
from normopt.models.input_shapes import InputShape, Shape

# Bytes for each element. Verification runs in float64, and keeps and compares several probes with their answers.
_WEIGHT, _INPUT, _OUTPUT, _ACTIVATION, _COLUMN = 22, 64, 128, 24, 10
_SCORES = 3  # the copies of its scores that attention holds when it is spelt out
_LIBRARIES = 128 << 20  # what the exporters import
_TINY, _TYPICAL = 2**15, 2**13  # input elements that need no run, and the bytes that a usual model takes for each
# For a model that needs real values: a ResNet's activations and columns, for each element of its input.
_TYPICAL_ACTIVATIONS, _TYPICAL_COLUMNS = 16, 16


class _Footprint(TorchFunctionMode):
    """In elements: the most activations that are alive at once, and the largest buffer of a convolution's columns."""

    def __init__(self, train: bool) -> None:
        super().__init__()
        self.train, self.alive = train, dict[int, int]()
        self.activations = self.columns = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, given = getattr(func, "__name__", ""), trees.tensors((args, kwargs))
        if name in ("__bool__", "item") and args[0].is_meta:  # either side of a branch shows more than stopping does
            return False
        result, hidden = func(*args, **(kwargs or {})), 0
        for x in trees.tensors(result):
            if x.is_meta and x._base is None and id(x) not in self.alive and all(x is not y for y in given):
                self.alive[id(x)] = x.numel()
                weakref.finalize(x, self._free, id(x))
        if name.startswith("conv") and len(given) > 1 and isinstance(result, Tensor):
            places = given[0] if "transpose" in name else result
            self.columns = max(self.columns, places.numel() // len(given[1]) * math.prod(given[1].shape[1:]))
        elif name == "scaled_dot_product_attention":
            hidden = math.prod(given[0].shape[:-1]) * given[1].shape[-2]
        elif name == "multi_head_attention_forward":
            hidden = math.prod(given[0].shape[:-1]) * len(given[1]) * args[4]
        self.activations = max(self.activations, sum(self.alive.values()) + _SCORES * hidden)
        return result

    def _free(self, key: int) -> None:
        size = self.alive.pop(key)
        if self.train:  # the backward pass needs it
            self.alive[0] = self.alive.get(0, 0) + size


def _working_bytes(model: nn.Module, hollow_inputs: Callable[[], Inputs], elements: int, train: bool) -> int:
    found = _Footprint(train)
    try:
        hollow, inputs = snapshot(model).to("meta"), hollow_inputs()
        with torch.no_grad(), found:
            outputs = sum(y.numel() for y in trees.tensors(invoke(hollow, *inputs)))
    except Exception:
        outputs = 0
        found.activations = max(found.activations, _TYPICAL_ACTIVATIONS * elements)
        found.columns = max(found.columns, _TYPICAL_COLUMNS * elements)
    return _INPUT * elements + _OUTPUT * outputs + _ACTIVATION * found.activations + _COLUMN * found.columns


def require_affordable(
    model: nn.Module,
    shapes: Sequence[Shape],
    hollow_inputs: Callable[[], Inputs],
    *,
    usual: bool = False,
    least_batch: int = 2,
    train: bool = False,
    flag: str = "--input-shape",
) -> None:
    """`hollow_inputs` makes them on the meta device. `usual`: the shapes are the model's own.

    The checks also run a batch of `least_batch`, however small the example's is.
    """
    sizes = [InputShape.of(shape).sizes for shape in shapes]
    elements, batch = sum(map(math.prod, sizes)), next((size[0] for size in sizes if size), least_batch)
    fixed = _LIBRARIES + _WEIGHT * sum(x.numel() for x in model.parameters() if not nn.parameter.is_lazy(x))

    def total(working: int) -> int:
        return fixed + working * max(batch, least_batch) // batch

    if (usual or elements < _TINY) and total(_TYPICAL * elements) < memory():
        return
    if (needed := total(_INPUT * elements)) <= memory():
        needed = total(_working_bytes(model, hollow_inputs, elements, train))
    if needed > memory():
        given = " and ".join(str(InputShape.of(shape)) for shape in shapes)
        way_out = f"Use a smaller {flag}: the module, and most exports, take other batch sizes afterwards."
        way_out = way_out if fixed < memory() else "Its weights alone take more: convert it on a larger machine."
        raise InputError(
            f"With an input of shape {given}, the model needs an estimated {needed / 2**30:,.1f} GiB, "
            f"and this machine has {memory() / 2**30:.1f} GiB. {way_out}"
        )


def require_affordable_like(model: nn.Module, example: Inputs, least_batch: int, **how: Any) -> None:
    """For an example that exists, and is to be run at a larger batch or through a training step."""
    shapes, hollow = [x.shape for x in trees.tensors(example)], trees.map_tensors(lambda x: x.to("meta"), example)
    require_affordable(model, shapes, lambda: hollow, least_batch=least_batch, **how)

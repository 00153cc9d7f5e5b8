"""Pooling and resizing."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from normopt.compiler.steps.base import (
    LOWERINGS,
    Builder,
    Call,
    Memory,
    Step,
    as_pixels,
    follows_a_layer,
    is_rows,
    lowers,
    pair,
    require,
)
from normopt.compiler.views import View
from normopt.ops.activations import ACTIVATIONS
from normopt.ops.native.guards import activation_code


@dataclass(frozen=True, eq=False)
class MaxPool(Step):
    needs: ClassVar = {"x": is_rows, "y": is_rows}

    x: View
    y: View
    window: tuple[int, ...]  # the kernel, stride, dilation and padding, each for both axes

    def call(self, memory: Memory) -> Call:
        x, y = self.x, self.y
        sizes = *x.shape, *y.shape[1:], y.shape[3], *self.window, x.pitch(), 0, y.pitch(), 0
        return memory.kernels.max_pool, (sizes, memory.address(x), memory.address(y), memory.threads)


@dataclass(frozen=True, eq=False)
class Resample(Step):
    needs: ClassVar = {"x": is_rows, "y": is_rows}

    x: View
    y: View
    taps: tuple[tuple[Tensor, Tensor], ...]  # for each axis, the spans and weights of a `Taps` of kernels/cpu/kernels.h
    divisors: Tensor | None  # for each pixel of the result

    def call(self, memory: Memory) -> Call:
        x, y = self.x, self.y
        taps = [(memory.address(spans), memory.address(weights), weights.shape[1]) for spans, weights in self.taps]
        sizes = *x.shape, *y.shape[1:3], x.pitch(), y.pitch()
        rest = memory.address(self.divisors), memory.threads
        return memory.kernels.resample, (memory.address(x), memory.address(y), *sizes, *taps, *rest)


@dataclass(frozen=True, eq=False)
class SqueezeExcite(Step):
    needs: ClassVar = {"x": View.is_contiguous, "other": View.is_contiguous, "y": View.is_contiguous}
    overwrites = ("x", "other")

    x: View
    other: View | None
    y: View
    weights: tuple[Any, ...]
    inner_act: str | None
    hard_gate: bool
    scale: float
    act: str | None

    def followed_by(self, operation: str, other: View | None) -> Self | None:
        if operation == "add" and not self.act and not self.other:
            return self.changed(other=other)
        return dataclasses.replace(self, act=operation) if operation in ACTIVATIONS and not self.act else None

    def call(self, memory: Memory) -> Call:
        batch, height, width, channels = self.x.shape
        sizes = batch, height * width, channels, len(self.weights[0])
        tensors, weights = map(memory.address, (self.x, self.other, self.y)), map(memory.address, self.weights)
        rest = self.hard_gate, self.scale, activation_code(self.inner_act), activation_code(self.act), memory.threads
        return memory.kernels.squeeze_excite, (*tensors, *sizes, *weights, *rest)


@lowers("max_pool2d_with_indices")
def _max_pool(
    builder: Builder,
    outputs: list[View],
    x: View,
    kernel: Any,
    stride: Any = (),
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> None:
    require(pair(dilation) == (1, 1))
    builder.require_unused(outputs[1])
    window = *pair(kernel), *pair(stride or kernel), 1, 1, *pair(padding)
    builder.add(MaxPool(as_pixels(x), as_pixels(outputs[0]), window))


def _resized(size: Any, align_corners: bool, *scales: float | None) -> Callable[[int], tuple[Any, ...]]:
    return lambda axis: ([size[axis], 1], align_corners, (*scales, None, None)[axis])


def _nearest(size: Any, *scales: float | None) -> Callable[[int], tuple[Any, ...]]:
    return lambda axis: ([size[axis], 1], (*scales, None, None)[axis])


def _averaged(kernel: Any, stride: Any = (), padding: Any = 0, *flags: Any) -> Callable[[int], tuple[Any, ...]]:
    require(len(flags) < 3 or flags[2] is None)  # a divisor is not one for each axis
    return lambda n: ([pair(kernel)[n], 1], [pair(stride or kernel)[n], 1], [pair(padding)[n], 0], *flags)


def _padded(pad: Any) -> Callable[[int], tuple[Any, ...]]:
    return lambda axis: ([0, 0, *pad[2 - 2 * axis : 4 - 2 * axis]],)


# From an operator's arguments to those with which it treats a column as it does the given axis of an image.
_SEPARABLE: dict[str, Callable[..., Callable[[int], tuple[Any, ...]]]] = {
    **dict.fromkeys(("upsample_bilinear2d", "upsample_bicubic2d"), _resized),
    **dict.fromkeys(("upsample_nearest2d", "_upsample_nearest_exact2d"), _nearest),
    **dict.fromkeys(("reflection_pad2d", "replication_pad2d"), _padded),
    "avg_pool2d": _averaged,
    "_adaptive_avg_pool2d": lambda size: lambda axis: ([size[axis], 1],),
}


def _resample(name: str, builder: Builder, outputs: list[View], x: View, *args: Any) -> None:
    """Reads the weights off torch's own operator, so that they follow its every convention."""
    x, y, arguments, taps, counts = as_pixels(x), as_pixels(outputs[0]), _SEPARABLE[name](*args), [], []
    # torch's order of operations depends on the sizes and the layout, and decides a mask's pixels at a threshold.
    require(_SEPARABLE[name] is not _resized or follows_a_layer(builder, x))
    for axis, size in enumerate(x.shape[1:3]):
        impulses = torch.eye(size, dtype=torch.float32, device="cpu")[None, :, :, None]
        matrix = getattr(torch.ops.aten, name).default(impulses, *arguments(axis))[0, :, :, 0].T
        require(len(matrix) == y.shape[1 + axis])
        read = (matrix != 0).byte()
        if "avg_pool" in name:  # a sum and a quotient, where weights of a third would not add up to one
            counts.append(matrix.amax(1).reciprocal().round())
            matrix = read.float()
        first = read.argmax(1)
        count = size - read.flip(1).argmax(1) - first
        places = (first[:, None] + torch.arange(int(count.max()), device="cpu")).clamp(max=size - 1)
        taps.append((torch.stack([first, count], 1), matrix.gather(1, places).contiguous()))
    builder.add(Resample(x, y, tuple(taps), torch.outer(*counts) if counts else None))


LOWERINGS |= {name: functools.partial(_resample, name) for name in _SEPARABLE}

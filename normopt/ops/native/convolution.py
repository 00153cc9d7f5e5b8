"""The sizes that the kernels need for a convolution or linear layer that is called on its own."""

from typing import Any, NamedTuple

from normopt import moved
from normopt.kernels import Unsupported
from normopt.ops.native import memory

_MOST_SHAPES = 64

__getattr__ = moved.names_from(__name__)


class Geometry(NamedTuple):
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] | None = (0, 0)  # None is TensorFlow's "same"
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1


class _Call(NamedTuple):
    sizes: tuple[int, ...]  # a ConvShape of kernels/cpu/shape.h
    layout: memory.Layout
    shape: tuple[int, ...]  # of the result


class Sizes:
    """What has been worked out for a weight of this shape, and for the input shapes seen."""

    def __init__(self, shape: tuple[int, ...], geometry: Geometry) -> None:
        self.geometry = geometry
        self.calls: dict[tuple[int, ...], _Call] = {}
        self.linear = len(shape) == 2
        if len(shape) not in (2, 4) or shape[0] % geometry.groups:
            raise Unsupported("the weight has the wrong shape")
        self.outputs, depth, *self.kernel = (*shape, 1, 1)[:4]
        self.inputs = depth * geometry.groups

    def _sizes(self, batch: int, size: Any, out_size: Any, padding: Any) -> tuple[int, ...]:
        stride, _, dilation, groups = self.geometry
        return batch, *size, self.inputs, *out_size, self.outputs, groups, *self.kernel, *stride, *dilation, *padding

    def prepare(self, shape: tuple[int, ...], elements: int) -> _Call:
        if (shape[-1:] if self.linear else shape[1:-2]) != (self.inputs,):
            raise Unsupported("the input's shape does not fit the weight")
        if self.linear:
            result = *shape[:-1], self.outputs
            sizes = self._sizes(elements // self.inputs, (1, 1), (1, 1), (0, 0))
            call = _Call(sizes, memory.contiguous(*result), result)
        else:
            out_size, padding = zip(*(self._along(axis, shape[2 + axis]) for axis in range(2)), strict=True)
            result = shape[0], self.outputs, *out_size
            call = _Call(self._sizes(shape[0], shape[2:], out_size, padding), memory.channels_last(*result), result)
        if len(self.calls) >= _MOST_SHAPES:
            self.calls = {}
        self.calls[shape] = call
        return call

    def _along(self, axis: int, size: int) -> tuple[int, int]:
        """The output's size, and the padding in front."""
        stride, padding, dilation, _ = self.geometry
        reach = (self.kernel[axis] - 1) * dilation[axis]
        if padding is None:
            return (size - 1) // stride[axis] + 1, max(reach - (size - 1) % stride[axis], 0) // 2
        if padding[axis] < 0 or size + 2 * padding[axis] <= reach:
            raise Unsupported("the input is smaller than the kernel")
        return (size + 2 * padding[axis] - reach - 1) // stride[axis] + 1, padding[axis]

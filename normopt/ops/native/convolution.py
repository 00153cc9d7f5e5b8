"""The weight of a convolution or linear layer, packed once for the kernels."""

from collections.abc import Hashable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads

from normopt import moved
from normopt.kernels import Unsupported
from normopt.ops import seals
from normopt.ops.native import memory

_MOST_SHAPES = 64

__getattr__ = moved.names_from(__name__)


class Geometry(NamedTuple):
    stride: tuple[int, ...] = (1, 1)
    padding: tuple[int, ...] | None = (0, 0)  # None is TensorFlow's "same"
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1


class _Call(NamedTuple):
    sizes: tuple[int, ...]  # a ConvShape of kernels/cpu/kernels.h
    layout: memory.Layout
    shape: tuple[int, ...]  # of the result


class Pack:
    """A weight in the kernels' order, and what has been worked out for the input shapes seen."""

    def __init__(self, kernels: ModuleType, weight: Tensor, geometry: Geometry, key: tuple[Any, ...]) -> None:
        self.key = key
        self.geometry = geometry
        self.calls: dict[tuple[int, ...], _Call] = {}
        self.linear = weight.dim() == 2
        if weight.dim() not in (2, 4) or len(weight) % geometry.groups:
            raise Unsupported("the weight has the wrong shape")
        self.outputs, depth, *self.kernel = (*weight.shape, 1, 1)[:4]
        self.inputs = depth * geometry.groups
        self.per_output = weight[0].numel()
        self._store(kernels, weight.detach().movedim(1, -1).contiguous(), self._sizes(1, (1, 1), (1, 1), (0, 0)))

    def _store(self, kernels: ModuleType, source: Tensor, sizes: tuple[int, ...]) -> None:
        self.data = source.new_empty(kernels.packed_conv_size(sizes))
        self.address = self.data.data_ptr()
        kernels.pack_conv_weight(sizes, seals.address(source), self.address, get_num_threads())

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


def contents_of(weight: Tensor) -> Hashable:
    """What a pack of it is kept under."""
    if not (seals.is_plain(weight) and weight.is_cpu and weight.dtype is torch.float32 and weight.numel()):
        raise Unsupported("a weight is not a plain float32 tensor on the CPU")
    return seals.contents(weight)

"""Convolutions and linear layers for inference in float32, on a weight that is packed once."""

from collections.abc import Hashable
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads

from normopt.kernels import Unsupported
from normopt.ops import seals
from normopt.ops.native import memory
from normopt.ops.native.guards import FLOAT32, activation_code, check_inference, residual_address

_MOST_SHAPES = 64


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


class Convolver:
    """Computes `act(conv2d(x) + residual)` for one layer, or `linear` if the weight has two dimensions.

    It packs the weight at the first call, and again when that has other values.
    """

    def __init__(self, winograd: bool = False) -> None:
        self.winograd = winograd
        self._pack: Pack | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Convolver, (self.winograd,)

    def pack(self, kernels: ModuleType, weight: Tensor, geometry: tuple[Any, ...]) -> Pack:
        key = kernels, contents_of(weight), geometry
        pack = self._pack  # another thread may replace it
        if pack is None or pack.key != key:
            pack = self._pack = Pack(kernels, weight, Geometry(*geometry), key)
        return pack

    def __call__(
        self,
        kernels: ModuleType,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        geometry: tuple[Any, ...],
        residual: Tensor | None,
        act: str | None,
    ) -> Tensor:
        check_inference(x, weight, bias, residual)
        pack = self.pack(kernels, weight, geometry)
        try:
            x_at, dtype, shape, elements, channels_last = kernels.dense(x)
        except Unsupported:
            kernels.plain(x)
            x = _without_gaps(x, pack.linear)
            x_at, dtype, shape, elements, channels_last = kernels.dense(x)
        if dtype != FLOAT32:
            raise Unsupported("the input is not float32")
        sizes, layout, result = pack.calls.get(shape) or pack.prepare(shape, elements)
        if pack.linear and channels_last:
            x = x.contiguous()
            x_at = x.data_ptr()
        channels_last = channels_last or pack.linear or elements == shape[0] * shape[1]
        bias_at = kernels.per_channel(FLOAT32, pack.outputs, bias)[1]
        residual_at = 0 if residual is None else residual_address(kernels, residual, result, not pack.linear)
        activation = activation_code(act)
        y = memory.allocate(kernels, layout)
        kernels.conv2d(
            sizes, x_at, channels_last, pack.address, bias_at, residual_at, y.data_ptr(),
            activation, self.winograd, get_num_threads(),
        )  # fmt: skip
        return y


def _without_gaps(x: Tensor, linear: bool) -> Tensor:
    return x.contiguous(memory_format=torch.contiguous_format if linear or x.dim() != 4 else torch.channels_last)

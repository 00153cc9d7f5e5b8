"""Convolutions and linear layers in int8 or 16-bit floats, by the best dot product instruction that there is."""

import functools
import os
import weakref
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_num_threads

from normopt.errors import InputError
from normopt.kernels import Unsupported
from normopt.ops import seals
from normopt.ops.backend import chosen_kernels
from normopt.ops.native import memory
from normopt.ops.native.convolution import Geometry, Sizes
from normopt.ops.native.guards import FLOAT32, activation_code, check_inference

# As in kernels/cpu/microkernels.h.
ELEMENTS = torch.float32, torch.uint8, torch.bfloat16, torch.float16
_WEIGHTS = torch.int8, torch.bfloat16, torch.float16
FEW_CHANNELS = 16  # an image with fewer may be planar


class Coding(NamedTuple):
    """How values are stored. Only uint8 needs a grid; float32 with one is rounded to it."""

    dtype: torch.dtype = torch.float32
    scale: float = 0.0
    zero_point: int = 0

    def pixels(self, address: int, pitch: int) -> tuple[Any, ...]:
        """A `Pixels` of kernels/cpu/narrow_kernels.h."""
        return address, pitch, ELEMENTS.index(self.dtype), self.scale, self.zero_point


FLOATS = Coding()
ROUNDED_FLOATS = Coding(scale=1.0)  # as a bf16 layer's result: rounded to bfloat16


def choose_microkernel(kernels: ModuleType, dtype: torch.dtype) -> str:
    """The name of the one that multiplies a weight of this dtype. NORMOPT_WITHOUT lists those that may not."""
    return _choose_microkernel(kernels, dtype, os.environ.get("NORMOPT_WITHOUT", ""))


@functools.cache
def _choose_microkernel(kernels: ModuleType, dtype: torch.dtype, without: str) -> str:
    try:
        return kernels.choose_microkernel(str(dtype).removeprefix("torch."))  # which reads the variable itself
    except ValueError as error:
        raise InputError(str(error)) from None


def lack_of_instructions(dtype: torch.dtype) -> str | None:
    """Why a weight of this dtype is multiplied as float32 here, if it is."""
    kernels, name = chosen_kernels(), str(dtype).removeprefix("torch.")
    if kernels is None:
        return f"Without the CPU kernels, {name} is simulated"
    lacking = choose_microkernel(kernels, dtype) == "floats"
    return f"The CPU kernels have no {name} instructions on this processor" if lacking else None


class NarrowPack(Sizes):
    """A weight in the kernels' order."""

    def __init__(
        self, kernels: ModuleType, weight: Tensor, geometry: Geometry, key: tuple[Any, ...], microkernel: str
    ) -> None:
        super().__init__(weight.shape, geometry)
        self.key = key
        self.input_dtype = torch.uint8 if weight.dtype is torch.int8 else weight.dtype
        self.addresses, codes = [], (ELEMENTS.index(self.input_dtype), microkernel)
        for sizes, part in self.weights(weight.detach()):
            self.addresses.append(kernels.pack_narrow_weight(sizes, *codes, seals.address(part), get_num_threads()))
            # A daemon thread may be running at exit.
            weakref.finalize(self, kernels.free_narrow_pack, self.addresses[-1]).atexit = False


class NarrowConvolver:
    """Computes one narrow layer. It packs the weight at the first call, and again when that has other values."""

    def __init__(self) -> None:
        self._pack: NarrowPack | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return NarrowConvolver, ()

    def prepare(self, kernels: ModuleType, state: Any, geometry: tuple[Any, ...]) -> tuple[NarrowPack, Coding, Coding]:
        """The pack, and `codings_of` the state."""
        codings, (weight, bias, weight_scale) = codings_of(state), state[:3]
        microkernel = choose_microkernel(kernels, weight.dtype)
        key = kernels, microkernel, seals.contents(weight), geometry
        pack = self._pack  # another thread may replace it
        if pack is None or pack.key != key:
            pack = self._pack = NarrowPack(kernels, weight, Geometry(*geometry), key, microkernel)
        kernels.per_channel(FLOAT32, pack.outputs, bias, weight_scale)
        return pack, *codings

    def __call__(
        self, kernels: ModuleType, x: Tensor, state: Any, geometry: Any, residual: Tensor | None, act: str | None
    ) -> Tensor:
        bias, weight_scale = state[1:3]
        check_inference(x, bias, residual)
        pack, rounded, result = self.prepare(kernels, state, geometry)
        if any(tensor is not None and kernels.plain(tensor)[1] != FLOAT32 for tensor in (x, residual)):
            raise Unsupported("the input is not float32")
        parts, layout, shape = pack.calls.get(x.shape) or pack.prepare(x.shape, x.numel())
        if residual is not None and (residual.shape != shape or pack.transposed):
            raise Unsupported("the residual differs from the result in shape")
        planar = not pack.linear and pack.inputs < FEW_CHANNELS and x.is_contiguous()
        channels = -1 if pack.linear else 1
        x = x if planar else x.movedim(channels, -1).contiguous()
        residual = None if residual is None else residual.movedim(channels, -1).contiguous()
        y = memory.allocate(kernels, layout)
        for window, sizes, first in parts:
            kernels.narrow_conv2d(
                sizes, pack.addresses[window], FLOATS.pixels(x.data_ptr(), 0 if planar else pack.inputs),
                rounded.pixels(0, 0), _address(weight_scale), _address(bias),
                FLOATS.pixels(_address(residual), pack.outputs),
                result.pixels(y.data_ptr() + first * pack.outputs * y.itemsize, pack.outputs), activation_code(act),
                get_num_threads(),
            )  # fmt: skip
        return y


def codings_of(state: Any) -> tuple[Coding, Coding]:
    """Those that a layer's input is multiplied in, and that its result has.

    `state` is the weight, the bias, the weight's scale, and the scale and zero point of the input and the output;
    and whether the output is rounded to bfloat16.
    """
    weight, bias, weight_scale, scale, zero_point, output_scale, output_zero_point, rounds = state
    if type(weight) is not Tensor or not weight.is_cpu or weight.dtype not in _WEIGHTS or not weight.numel():
        raise Unsupported("the weight is not a narrow one on the CPU")
    if len({weight.dtype is torch.int8, *(x is not None for x in (weight_scale, scale, zero_point))}) > 1:
        raise Unsupported("the weight and the grids do not go together")
    if rounds and weight.dtype is not torch.bfloat16:
        raise Unsupported("only a bfloat16 layer rounds its output to that")
    if bias is None:
        raise Unsupported("there is no bias")
    result = ROUNDED_FLOATS if rounds else _coding(torch.float32, output_scale, output_zero_point)
    return _coding(torch.uint8 if weight.dtype is torch.int8 else weight.dtype, scale, zero_point), result


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def _coding(dtype: torch.dtype, scale: Tensor | None, zero_point: Tensor | None) -> Coding:
    if scale is None or zero_point is None:
        return Coding(dtype)
    if scale.dtype is not torch.float32 or zero_point.dtype is not torch.uint8 or not 1e-37 < scale.item() < 1e37:
        raise Unsupported("a grid is not a positive float32 and a uint8")
    return Coding(dtype, scale.item(), int(zero_point))

"""The steps that have kernels on a GPU, each with its contenders. The channels are the last axis of their views."""

import dataclasses
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from normopt.compiler.sizes import all_closed, closed
from normopt.compiler.steps.base import Step, is_rows
from normopt.compiler.steps.pointwise import Formula, Pointwise
from normopt.compiler.views import View
from normopt.kernels import require_cuda
from normopt.ops import cudnn, reference
from normopt.ops.trials import CUDNN, TRITON, kernel_of
from normopt.replay.cuda.memory import Memory

Pair = tuple[int, int]
Read = Callable[[View], Tensor]
Maker = Callable[[Memory], Tensor]


def is_plain(view: View) -> bool:
    """Whether torch has strides for it."""
    return all(len(axis) < 2 for axis in view.axes)


def has_channels_last(view: View) -> bool:
    return view.axes[-1] in ((), ((view.shape[-1], 1),))


def is_image(view: View) -> bool:
    return is_plain(view) and (has_channels_last(view) or view.shape[-1] < require_cuda().FEW_CHANNELS)


def _planes(x: Tensor) -> Tensor:
    return x.permute(0, 3, 1, 2)


def _pixels(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


@dataclass(frozen=True, eq=False)
class Producer(Step):
    """What a pointwise step can follow as an epilogue."""

    x: View
    y: View

    def in_torch(self, read: Read) -> Tensor:
        raise NotImplementedError

    def makers(self) -> dict[str, Maker]:
        """The kernels that return its result, besides torch's."""
        return {}

    def whole(self, epilogue: Pointwise) -> dict[str, Maker]:
        """The libraries' operators that return this very epilogue's result."""
        return {}

    def fusing(self) -> dict[str, Callable[[Memory, Any], None]]:
        """The kernels that take any epilogue."""
        return {}


@dataclass(frozen=True, eq=False)
class _Windowed(Producer):
    needs: ClassVar = {"x": is_image, "y": has_channels_last}

    window: Pair
    stride: Pair
    padding: Pair
    dilation: Pair

    def _sweep(self) -> Any:
        geometry = *self.stride, *self.padding, *self.dilation, *self.window
        return require_cuda().Sweep(*self.x.shape[1:3], *self.x.strides[:3], *self.y.shape[1:3], *geometry)

    def _by_windows(self, kind: str, weight: View | None = None) -> dict[str, Callable[[Memory, Any], None]]:
        def launch(strip: Any, memory: Memory, epilogue: Any) -> None:
            tensors = memory.start(self.x), weight and memory.tensor(weight)
            require_cuda().windows(*tensors, kind, self._sweep(), strip, epilogue)

        strips = require_cuda().strips_for(self._sweep(), self.y.elements, bool(weight)) * has_channels_last(self.x)
        return {f"{TRITON} {strip[0]}x{strip[1]}": functools.partial(launch, strip) for strip in strips}


@dataclass(frozen=True, eq=False)
class Pool(_Windowed):
    kind: str  # "max", "mean", or "padded mean"
    ceil_mode: bool

    def in_torch(self, read: Read) -> Tensor:
        arguments = _planes(read(self.x)), self.window, self.stride, self.padding
        if self.kind == "max":
            return _pixels(F.max_pool2d(*arguments, self.dilation, self.ceil_mode))
        return _pixels(F.avg_pool2d(*arguments, self.ceil_mode, self.kind == "padded mean"))

    def fusing(self) -> dict[str, Callable[[Memory, Any], None]]:
        return self._by_windows(self.kind)


@dataclass(frozen=True, eq=False)
class Convolution(_Windowed):
    """Without its bias, which is an epilogue. A linear layer's rows are the pixels of one line."""

    needs: ClassVar = _Windowed.needs | {"weight": View.is_contiguous}

    weight: View
    linear: bool  # which torch holds to other switches than a convolution

    @property
    def groups(self) -> int:
        return closed(self.x.shape[3] // self.weight.shape[3])

    def in_torch(self, read: Read) -> Tensor:
        if self.linear:
            return F.linear(read(self.x)[0, 0], read(self.weight).flatten(1))[None, None]
        x, weight = _planes(read(self.x)), _planes(read(self.weight))
        return _pixels(F.conv2d(x, weight, None, self.stride, self.padding, self.dilation, self.groups))

    def makers(self) -> dict[str, Maker]:
        def by_patches(memory: Memory) -> Tensor:
            x, weight = memory.tensor(self.x), memory.tensor(self.weight)
            for axis, size in enumerate(self.window, 1):
                x = x.unfold(axis, size, size)
            return F.linear(x.permute(0, 1, 2, 4, 5, 3).flatten(3), weight.flatten(1))

        tiles = self.window == self.stride != (1, 1) and (self.padding, self.dilation) == ((0, 0), (1, 1))
        return {"cuBLAS on patches": by_patches} if tiles and self.groups == 1 and self._suits_either() else {}

    def _suits_either(self) -> bool:
        """In float32, one of cuDNN and cuBLAS may be allowed TF32 where the other is not."""
        return self.y.dtype.itemsize == 2

    def whole(self, epilogue: Pointwise) -> dict[str, Maker]:
        is_relu = type(epilogue.formula) is tuple and epilogue.formula[0] == "relu"
        terms = _terms(epilogue.formula[1] if is_relu else epilogue.formula)
        if terms.count(self.y) != 1 or not all(isinstance(x, View) and x.dtype == self.y.dtype for x in terms):
            return {}
        channels = self.y.shape[3]
        biases = [x for x in terms if x != self.y and _is_per_channel(x)]
        residuals = [x for x in terms if x != self.y and x not in biases]
        if len(biases) > 1 or len(residuals) > 1 or not all(x.is_contiguous() for x in residuals):
            return {}
        bias = View.strided(biases[0].buffer, biases[0].offset, [channels], [1], self.y.dtype) if biases else None

        def with_cudnn(memory: Memory) -> Tensor:
            x, weight, *residual = (_planes(memory.tensor(view)) for view in (self.x, self.weight, *residuals))
            geometry = self.stride, self.padding, self.dilation, self.groups
            vector = memory.tensor(bias) if bias else None
            return _pixels(cudnn.conv_act(x, weight, vector, *geometry, residual[0] if residual else None, "relu"))

        def with_cublas(memory: Memory) -> Tensor:
            assert bias is not None
            x, weight = memory.tensor(self.x).flatten(0, 2), memory.tensor(self.weight).flatten(1)
            return F.linear(x, weight, memory.tensor(bias)).view(all_closed(self.y.shape))

        either = self._suits_either()
        if is_relu:
            return {CUDNN: with_cudnn} if either or not self.linear else {}
        is_product = (self.window, self.stride, self.padding, self.groups) == ((1, 1), (1, 1), (0, 0), 1)
        fits = is_product and bias and not residuals and is_rows(self.x) and (either or self.linear)
        return {"cuBLAS": with_cublas} if fits else {}

    def fusing(self) -> dict[str, Callable[[Memory, Any], None]]:
        kernels, (outputs, *_, inputs) = require_cuda(), self.weight.shape
        if inputs == 1 and outputs == self.groups:
            return self._by_windows("weighted", self.weight)

        def launch(tile: Any, memory: Memory, epilogue: Any) -> None:
            kernels.convolution(memory.tensor(self.x), memory.tensor(self.weight), self._sweep(), tile, epilogue)

        sizes = self.y.elements // outputs, inputs, outputs // self.groups, self.groups, math.prod(self.window)
        tiles = kernels.tiles_for(*sizes, self.y.dtype.itemsize)
        return {f"{TRITON} {'x'.join(map(str, tile))}": functools.partial(launch, tile) for tile in tiles}


def _is_per_channel(view: View) -> bool:
    return has_channels_last(view) and not any(stride for axis in view.axes[:-1] for _, stride in axis)


def _terms(formula: Formula) -> list[Formula]:
    is_sum = type(formula) is tuple and formula[0] == "add"
    return [term for part in formula[1:] for term in _terms(part)] if is_sum else [formula]


@dataclass(frozen=True, eq=False)
class LayerNorm(Producer):
    """Without its gain and bias, which are an epilogue."""

    needs: ClassVar = {"x": lambda x: is_rows(x) and is_plain(x), "y": has_channels_last}

    eps: float
    centre: bool  # or else it is an RMSNorm

    def in_torch(self, read: Read) -> Tensor:
        return (F.layer_norm if self.centre else F.rms_norm)(read(self.x), [closed(self.x.shape[-1])], eps=self.eps)

    def fusing(self) -> dict[str, Callable[[Memory, Any], None]]:
        def launch(memory: Memory, epilogue: Any) -> None:
            require_cuda().layer_norm(memory.start(self.x), self.x.pitch(), self.eps, self.centre, epilogue)

        return {TRITON: launch}


@dataclass(frozen=True, eq=False)
class GroupNorm(Producer):
    needs: ClassVar = {"x": View.is_contiguous, "y": has_channels_last} | dict.fromkeys(("weight", "bias"), is_plain)

    groups: int
    weight: View | None
    bias: View | None
    eps: float
    act: str | None

    def _run(self, function: Callable[..., Tensor], read: Read) -> Tensor:
        gains = (view and read(view) for view in (self.weight, self.bias))
        return _pixels(function(_planes(read(self.x)), self.groups, *gains, self.eps, self.act))

    def in_torch(self, read: Read) -> Tensor:
        return self._run(reference.group_norm_act, read)

    def makers(self) -> dict[str, Maker]:
        return {TRITON: lambda memory: self._run(kernel_of(TRITON, "group_norm_act"), memory.tensor)}


@dataclass(frozen=True, eq=False)
class GlobalPool(Producer):
    needs: ClassVar = {"x": View.is_contiguous, "y": has_channels_last}

    def in_torch(self, read: Read) -> Tensor:
        return read(self.x).mean((1, 2), keepdim=True)

    def makers(self) -> dict[str, Maker]:
        return {
            TRITON: lambda memory: _pixels(kernel_of(TRITON, "adaptive_avg_pool2d")(_planes(memory.tensor(self.x)), 1))
        }


@dataclass(frozen=True, eq=False)
class Fused(Step):
    """A producer's `y` is contiguous here, and only the epilogue reads it. A pointwise step alone has no producer."""

    producer: Producer | None
    epilogue: Pointwise

    @property
    def result(self) -> View | None:
        return self.producer.y if self.producer else None

    @functools.cached_property
    def reads(self) -> list[View]:
        own = self.producer.reads if self.producer else []
        return own + [view for view in self.epilogue.reads if view != self.result]

    @functools.cached_property
    def writes(self) -> list[View]:
        return self.epilogue.writes

    def writing(self, y: View) -> "Fused":
        return dataclasses.replace(self, epilogue=dataclasses.replace(self.epilogue, y=y))

    def __str__(self) -> str:
        return f"{self.producer}, then {self.epilogue}" if self.producer else str(self.epilogue)

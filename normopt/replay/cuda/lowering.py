"""Turn a recording into steps for a GPU. No weight's value is read: the kernels read each where it lies."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normopt.compiler.graph import Graph
from normopt.compiler.lowering import Lowering
from normopt.compiler.recording import Op, Recording, map_arguments
from normopt.compiler.rewrites.concatenations import share_concatenations
from normopt.compiler.rewrites.copies import drop_unused, remove_copies
from normopt.compiler.rewrites.formulas import fuse_formulas
from normopt.compiler.sizes import Int, closed
from normopt.compiler.steps import layout, pointwise
from normopt.compiler.steps.base import LOWERINGS, Step, follows_a_layer, lowers, pair, require
from normopt.compiler.steps.pointwise import Formula, Pointwise
from normopt.compiler.views import View, relocate
from normopt.kernels import require_cuda
from normopt.ops import native
from normopt.replay.cuda import epilogues
from normopt.replay.cuda.steps import (
    Convolution,
    Fused,
    GlobalPool,
    GroupNorm,
    LayerNorm,
    Pool,
    Producer,
    has_channels_last,
)

_DTYPES = torch.float32, torch.float16, torch.bfloat16
_MOST_ELEMENTS = 1 << 30  # of a buffer, as the kernels' offsets have 32 bits, and may reach into the padding
_LOWERINGS = pointwise.lowerings(pointwise.FORMULAS) | {name: LOWERINGS[name] for name in layout.MOVES}
_lowers = functools.partial(lowers, table=_LOWERINGS)


class _CudaLowering(Lowering):
    bakes_weights = chooses_layouts = False

    def __init__(self, recording: Recording, device: torch.device, with_kernels: bool) -> None:
        self._device, self.lowerings = device, _LOWERINGS if with_kernels else {}
        super().__init__(recording)

    def _lower(self, recorded: Op) -> None:
        self._dtype = recorded.outputs[0].dtype
        super()._lower(recorded)

    def view(self, x: View | Tensor, dtype: torch.dtype | None = None) -> View:
        """Of the result's dtype: a formula is evaluated in float32, and so would not round as a cast does."""
        view = x if isinstance(x, View) else View.constant(x)
        require(view.dtype in _DTYPES and view.dtype in (self._dtype, dtype) and view.elements)
        require(closed(view.buffer.size) < _MOST_ELEMENTS * view.dtype.itemsize)
        return view

    def operand(self, x: Tensor) -> Tensor | float:
        require(not x.is_complex())
        return x if x.device == self._device else float(x)

    def pixels(self, x: View | Tensor) -> View:
        """A batch of channels_last images, with the channels as the last axis. Other layouts are left to torch."""
        require(len(x.shape) == 4 and has_channels_last(view := self.view(x).moved_last(1)))
        return view

    def add_with(self, producer: Producer, formula: Callable[[View], Formula]) -> None:
        """The step, and then this formula of its result."""
        result = View.new(producer.y.shape, producer.y.dtype)
        self.add(dataclasses.replace(producer, y=result))
        self.add(Pointwise(formula(result), producer.y))

    def affine(self, x: Formula, shape: tuple[Int, ...], weight: Any, bias: Any) -> Formula:
        """With a gain and a bias along the last axis, either of which may be None."""
        for name, vector in ("mul", weight), ("add", bias):
            x = x if vector is None else (name, x, self.view(vector, torch.float32).expanded(shape))
        return x


@_lowers("convolution")
def _convolution(builder: _CudaLowering, outputs: list[View], x: View, weight: Any, bias: Any, *arguments: Any) -> None:
    stride, padding, dilation, transposed, *_ = arguments
    y = builder.pixels(outputs[0])
    filters, images = (builder.view(tensor).moved_last(1) for tensor in (weight, x))
    require(not transposed and filters.is_contiguous())
    window = closed(filters.shape[1]), closed(filters.shape[2])
    step = Convolution(images, y, window, pair(stride), pair(padding), pair(dilation), filters, False)
    builder.add_with(step, lambda result: builder.affine(result, y.shape, None, bias))


@_lowers("addmm")
def _linear(builder: _CudaLowering, outputs: list[View], bias: Any, x: View, weight: Any, **factors: Any) -> None:
    rows, y, filters = builder.view(x), builder.view(outputs[0]), builder.view(weight).permuted(1, 0)
    require(set(factors.values()) <= {1} and filters.is_contiguous() and has_channels_last(rows))
    filters = filters.expanded((1, 1, *filters.shape)).permuted(2, 0, 1, 3)
    rows, y = (view.expanded((1, 1, *view.shape)) for view in (rows, y))
    step = Convolution(rows, y, (1, 1), (1, 1), (0, 0), (1, 1), filters, True)
    builder.add_with(step, lambda result: builder.affine(result, y.shape, None, bias))


@_lowers("mm")
def _product(builder: _CudaLowering, outputs: list[View], a: View, b: Any) -> None:
    _linear(builder, outputs, None, a, b)


@_lowers("max_pool2d_with_indices")
def _max_pool(
    builder: _CudaLowering, outputs: list[View], x: View, kernel: Any, stride: Any = (), padding: Any = 0,
    dilation: Any = 1, ceil_mode: bool = False,
) -> None:  # fmt: skip
    builder.require_unused(outputs[1])
    geometry = pair(kernel), pair(stride or kernel), pair(padding), pair(dilation)
    builder.add(Pool(builder.pixels(x), builder.view(outputs[0]).moved_last(1), *geometry, "max", ceil_mode))


@_lowers("avg_pool2d")
def _average_pool(
    builder: _CudaLowering, outputs: list[View], x: View, kernel: Any, stride: Any = (), padding: Any = 0,
    ceil_mode: bool = False, counts_padding: bool = True, divisor: int | None = None,
) -> None:  # fmt: skip
    require(divisor is None)
    geometry = pair(kernel), pair(stride or kernel), pair(padding), (1, 1)
    kind = "padded mean" if counts_padding else "mean"
    builder.add(Pool(builder.pixels(x), builder.view(outputs[0]).moved_last(1), *geometry, kind, ceil_mode))


@_lowers("mean")
def _mean(builder: _CudaLowering, outputs: list[View], x: View, dim: Any = None, *_: Any, **__: Any) -> None:
    require(len(x.shape) == 4 and sorted(axis % 4 for axis in dim or ()) == [2, 3])
    images, y, before = builder.view(x).moved_last(1), builder.view(outputs[0]), builder.steps[-1]
    require(follows_a_layer(builder, x))  # the kernel sums deviations from a pivot, which is not exact on a mask
    # A model's features leave channels_last just before its head. The copy back cancels that one.
    require(
        images.is_contiguous() or (isinstance(before, Pointwise) and before.is_copy and before.y.buffer is x.buffer)
    )
    builder.add(
        GlobalPool(images, View(*y[:2], (y.shape[0], 1, 1, y.shape[1]), (y.axes[0], (), (), y.axes[1]), y.dtype))
    )


@_lowers("native_layer_norm")
def _layer_norm(
    builder: _CudaLowering, outputs: list[View], x: View, shape: Any, weight: Any, bias: Any, eps: float,
    centre: bool = True,
) -> None:  # fmt: skip
    require(len(shape) == 1 and shape[0] <= require_cuda().LONGEST_ROW)
    builder.require_unused(*outputs[1:])
    y = builder.view(outputs[0])
    builder.add_with(LayerNorm(builder.view(x), y, eps, centre), lambda z: builder.affine(z, y.shape, weight, bias))


@_lowers("rms_norm")
def _rms_norm(
    builder: _CudaLowering, outputs: list[View], input: View, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> None:
    require(eps is not None or input.dtype is torch.float32)  # torch's default for 16 bits depends on its version
    eps = torch.finfo(input.dtype).eps if eps is None else eps
    _layer_norm(builder, outputs, input, normalized_shape, weight, None, eps, False)


@_lowers(native.group_norm_act)
def _group_norm_act(builder: _CudaLowering, outputs: list[View], _: Any, x: View, groups: int, *arguments: Any) -> None:
    *vectors, eps, act = arguments
    require(len(x.shape) == 4)
    weight, bias = (None if vector is None else builder.view(vector) for vector in vectors)
    images, y = (builder.view(view).moved_last(1) for view in (x, outputs[0]))
    builder.add(GroupNorm(images, y, groups, weight, bias, eps, act))


@_lowers("native_batch_norm", "cudnn_batch_norm")
def _batch_norm(builder: _CudaLowering, outputs: list[View], x: View, *arguments: Any) -> None:
    weight, bias, mean, variance, training, _, eps = arguments
    require(not training)
    builder.require_unused(*outputs[1:])
    x, y = builder.view(x).moved_last(1), builder.view(outputs[0]).moved_last(1)
    mean, variance = (builder.view(vector, torch.float32).expanded(y.shape) for vector in (mean, variance))
    scale = "div", 1.0, ("sqrt", ("add", variance, float(eps)))
    builder.add(Pointwise(builder.affine(("mul", ("sub", x, mean), scale), y.shape, weight, bias), y))


def _fuse_epilogues(graph: Graph) -> None:
    """The later of two producers takes the step that reads both, so that nothing has to wait longer than it did."""
    for step in graph.each(Pointwise):
        sources = {x: graph.source(x, step) for x in step.reads if x.covers()}
        producers = [(x, source) for x, source in sources.items() if isinstance(source, Producer)]
        for x, producer in sorted(producers, key=lambda found: graph.places[found[1]], reverse=True):
            result = View.new(producer.y.shape, producer.y.dtype)
            moved = {view: relocate(producer.y, x, view) for view in (step.y, *step.reads) if view != x} | {x: result}
            alone = [view.buffer for view in step.reads].count(x.buffer) == 1
            if alone and None not in moved.values():
                epilogue = Pointwise(*map_arguments(moved.get, View, (step.formula, step.y)))
                if epilogue.loops is not None and has_channels_last(epilogue.y) and epilogues.walk(epilogue, result):
                    graph.replace(producer)
                    graph.replace(step, Fused(dataclasses.replace(producer, y=result), epilogue))
                    break


def _as_fused(step: Step) -> Step:
    if isinstance(step, Producer):
        result = View.new(step.y.shape, step.y.dtype)
        return Fused(dataclasses.replace(step, y=result), Pointwise(result, step.y))
    return Fused(None, step) if isinstance(step, Pointwise) else step


def lower(recording: Recording, device: torch.device, with_kernels: bool) -> tuple[list[Step], list[View | Tensor]]:
    """The steps, which are `Fused` or call torch, and the call's outputs."""
    lowered = _CudaLowering(recording, device, with_kernels)
    graph = Graph(lowered.steps)
    for rewrite in drop_unused, share_concatenations, fuse_formulas, remove_copies, _fuse_epilogues:
        rewrite(graph)
    return list(map(_as_fused, graph.steps()[1:-1])), lowered.outputs

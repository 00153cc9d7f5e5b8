"""The int8 and 16-bit layers. They are lowered with float32 views, which `rewrites.narrow` then shrinks."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from normopt.compiler.steps.base import Builder, Call, Memory, is_rows, lowers, require
from normopt.compiler.steps.convolution import Layer, is_planar, placed, reads_planes
from normopt.compiler.steps.images import MaxPool
from normopt.compiler.views import View
from normopt.ops.native.guards import activation_code
from normopt.ops.native.narrow import ELEMENTS, FLOATS, Coding, NarrowConvolver, NarrowPack


def _is_rows_or_one_row(view: View) -> bool:
    one_row = all(stride == 0 for axis in view.axes[:-1] for _, stride in axis)
    return is_rows(view._replace(shape=view.shape[-1:], axes=view.axes[-1:]) if one_row else view)


@dataclass(frozen=True, eq=False)
class NarrowConvolution(Layer):
    needs: ClassVar = Layer.needs | {"other": _is_rows_or_one_row}

    pack: NarrowPack
    weight_scale: Tensor | None
    rounded: Coding  # what x is multiplied as; it is stored so, or as float32
    y_coding: Coding
    other_coding: Coding = FLOATS

    @property
    def tolerance(self) -> float:  # type: ignore[override]
        """A last bit that an earlier step changes can round the other way here, which later layers spread."""
        return 0.1 if self.rounded.dtype is torch.uint8 else 0.02

    def followed_by(self, operation: str, other: View | None) -> Self | None:
        return super().followed_by(operation, other) if self.y_coding == FLOATS else None

    def call(self, memory: Memory) -> Call:
        x, other, y = ((memory.address(view), (view and view.pitch()) or 0) for view in (self.x, self.other, self.y))
        return memory.kernels.narrow_conv2d, (
            (*self.sizes, 0, 0, 0, self.join), self.pack.address,
            Coding(self.x.dtype).pixels(*x), self.rounded.pixels(0, 0),
            memory.address(self.weight_scale), memory.address(self.bias),
            self.other_coding.pixels(*other), self.y_coding.pixels(*y),
            activation_code(self.act), memory.threads,
        )  # fmt: skip

    def __str__(self) -> str:
        dtypes = " ".join(str(view.dtype).removeprefix("torch.") for view in (*self.reads, self.y))
        return f"{super().__str__()}, {dtypes}"


@dataclass(frozen=True, eq=False)
class PlanarNarrowConvolution(NarrowConvolution):
    """On an image as callers lay it out."""

    needs: ClassVar = NarrowConvolution.needs | {"x": is_planar}


@dataclass(frozen=True, eq=False)
class NarrowMaxPool(MaxPool):
    def call(self, memory: Memory) -> Call:
        _, (sizes, *rest) = super().call(memory)
        return memory.kernels.narrow_max_pool, (sizes, ELEMENTS.index(self.x.dtype), *rest)


@lowers(NarrowConvolver)
def _narrow(builder: Builder, outputs: list[View], convolver: NarrowConvolver, x: Any, *arguments: Any) -> None:
    state, geometry, residual, act = arguments
    require(not any(isinstance(tensor, View) for tensor in state))
    pack, rounded, result = convolver.prepare(builder.kernels, state, geometry)
    x, other, y, sizes = placed(pack, x, residual, outputs[0])
    kind = PlanarNarrowConvolution if reads_planes(pack, x) else NarrowConvolution
    builder.add(kind(x, other, y, sizes, state[1], act, pack, state[2], rounded, result))

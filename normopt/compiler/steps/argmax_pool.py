"""Max pooling. The kernel here takes what the quicker one does not: dilation, adaptive windows, and the indices."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from normopt.compiler.steps.base import Builder, Call, Step, as_view, dense, lowers
from normopt.compiler.steps.pointwise import Pointwise
from normopt.compiler.steps.rows import reduce
from normopt.compiler.steps.volumes import as_voxels, max_pool
from normopt.compiler.views import View
from normopt.kernels import Unsupported


@dataclass(frozen=True, eq=False)
class ArgmaxPool(Step):
    needs: ClassVar = dict.fromkeys(("x", "y", "indices"), View.is_contiguous)

    x: View
    y: View
    indices: View
    windows: Sequence[dict[str, int]]  # for each of three axes; an empty one is adaptive

    @functools.cached_property
    def reads(self) -> list[View]:
        return [self.x]

    @functools.cached_property
    def writes(self) -> list[View]:
        return [self.y, self.indices]

    def call(self) -> Call:
        views = {name: dense(getattr(self, name), *getattr(self, name).shape) for name in self.needs}
        return {"kernel": "argmax_pool", **views, **dict(zip(("deep", "down", "across"), self.windows, strict=True))}


def _is_unused(builder: Builder, x: View) -> bool:
    try:
        builder.require_unused(x)
    except Unsupported:
        return False
    return True


def _pool(builder: Builder, outputs: list[View], x: View, axes: list[dict[str, int]]) -> None:
    x, y, indices = (as_voxels(view, len(axes)) for view in (as_view(x), as_view(outputs[0]), outputs[1]))
    values, places = View.new(y.shape), View.new(y.shape, torch.int64)
    builder.add(ArgmaxPool(x, values, places, [*[{}] * (3 - len(axes)), *axes]))
    builder.add(Pointwise(values, y))
    if not _is_unused(builder, indices):
        builder.add(Pointwise(places, indices))


def _max_pool(
    rank: int, builder: Builder, outputs: list[View], x: View, kernel: Any, stride: Any = (), padding: Any = (0,),
    dilation: Any = (1,), ceil_mode: bool = False,
) -> None:  # fmt: skip
    along = ([*sizes] * (rank // len(sizes)) for sizes in (kernel, stride or kernel, padding, dilation))
    names = "window", "stride", "padding", "dilation"
    axes = [dict(zip(names, numbers, strict=True)) for numbers in zip(*along, strict=True)]
    if _is_unused(builder, outputs[1]) and set(dilation) == {1}:
        return max_pool(builder, as_view(x), as_view(outputs[0]), axes)
    _pool(builder, outputs, x, axes)


def _adaptive_max_pool(rank: int, builder: Builder, outputs: list[View], x: View, _: Any) -> None:
    if outputs[0].shape[-rank:] == (1,) * rank and _is_unused(builder, outputs[1]):
        return reduce("max", builder, outputs, x, range(-rank, 0))
    _pool(builder, outputs, x, [{}] * rank)


for _rank in 2, 3:
    lowers(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    lowers(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_max_pool, _rank))

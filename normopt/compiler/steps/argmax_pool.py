"""Max pooling that is adaptive, or whose indices are used."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from normopt.compiler.steps import images, windows  # noqa: F401  # whose lowerings are tried first
from normopt.compiler.steps.base import LOWERINGS, Builder, Call, Step, as_view, dense, lowers
from normopt.compiler.steps.indexing import placed
from normopt.compiler.steps.pointwise import Pointwise
from normopt.compiler.steps.rows import reduce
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


def as_voxels(x: View, rank: int) -> View:
    """[batch, depth, height, width, channels], of images or volumes with or without a batch."""
    x = x.expanded((1, *x.shape)[-2 - rank :]).moved_last(1)
    return placed(x, (0, *range(4 - rank, 5)), (x.shape[0], *[1] * (3 - rank), *x.shape[1:]))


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
    rank: int, plain: Callable[..., None], builder: Builder, outputs: list[View], x: View, kernel: Any,
    stride: Any = (), padding: Any = (0,), dilation: Any = (1,), ceil_mode: bool = False,
) -> None:  # fmt: skip
    if _is_unused(builder, outputs[1]):
        return plain(builder, outputs, x, kernel, stride, padding, dilation, ceil_mode)
    along = ([*sizes] * (rank // len(sizes)) for sizes in (kernel, stride or kernel, padding, dilation))
    names = "window", "stride", "padding", "dilation"
    _pool(builder, outputs, x, [dict(zip(names, numbers, strict=True)) for numbers in zip(*along, strict=True)])


def _adaptive_max_pool(rank: int, builder: Builder, outputs: list[View], x: View, _: Any) -> None:
    if outputs[0].shape[-rank:] == (1,) * rank and _is_unused(builder, outputs[1]):
        return reduce("max", builder, outputs, x, range(-rank, 0))
    _pool(builder, outputs, x, [{}] * rank)


for _rank in 2, 3:
    lowers(_name := f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank, LOWERINGS[_name]))
    lowers(f"adaptive_max_pool{_rank}d")(functools.partial(_adaptive_max_pool, _rank))

"""Resizing, padding and pooling of volumes: the planes as a batch of images, and the depth on its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from normopt.compiler.sizes import usual, value
from normopt.compiler.steps.base import Builder, Padding, Step, as_pixels, as_view, lowers, may_round, require
from normopt.compiler.steps.images import Mapping, MaxPool, Resample, averaged
from normopt.compiler.steps.indexing import placed
from normopt.compiler.steps.pointwise import Pointwise, computed
from normopt.compiler.views import View

_NO_RESIZE = {"mode": "replicate", "before": 0}
_NO_WINDOW = {"window": 1, "stride": 1, "padding": 0}


def as_voxels(x: View, rank: int) -> View:
    """[batch, depth, height, width, channels], of images or volumes with or without a batch."""
    x = x.expanded((1, *x.shape)[-2 - rank :]).moved_last(1)
    return placed(x, (0, *range(4 - rank, 5)), (x.shape[0], *[1] * (3 - rank), *x.shape[1:]))


def _resized(mode: str, axis: int, _: Any, *arguments: Any) -> Mapping:
    align_corners, *scales = arguments if mode == "linear" else (False, *arguments)
    return {"mode": mode, "scale": (*scales, None, None, None)[axis], "align_corners": align_corners}


def _padded(mode: str, axis: int, pad: Any) -> Mapping:
    require(all(value(amount) >= 0 for amount in pad))
    return {"mode": mode, "before": pad[4 - 2 * axis]}


def _in_two_passes(
    builder: Builder, x: View, y: View, step: Callable[..., Step], maps: Sequence[Mapping], unchanged: Mapping
) -> None:
    """`step` takes two batches of images, and a map for each of their axes. The depth goes where planes are small."""
    x, y = as_voxels(x, 3), as_voxels(y, 3)
    x = computed(builder, x, x.shape)
    for is_depth in (True, False) if usual(y.elements) > usual(x.elements) else (False, True):
        made = View.new([*y.shape[:2], *x.shape[2:]] if is_depth else [*x.shape[:2], *y.shape[2:]])
        images = []
        for view in x, made:
            batch, depth, height, width, channels = view.shape
            shape = (batch, depth, height, width * channels) if is_depth else (batch * depth, height, width, channels)
            images.append(View.new(shape)._replace(buffer=view.buffer))
        own = (maps[0], unchanged) if is_depth else maps[1:]
        if not all(unchanged.items() <= axis.items() for axis in own) or x.shape != made.shape:
            builder.add(step(*images, *own))
            x = made
    builder.add(Pointwise(x, y))


def _max_pool(x: View, y: View, *axes: Mapping) -> Step:
    return MaxPool(x, y, {name: (axes[0][name], axes[1][name]) for name in _NO_WINDOW})


def max_pool(builder: Builder, x: View, y: View, axes: Sequence[Mapping]) -> None:
    """Of images or volumes. Each axis has a window, a stride and a padding."""
    if len(axes) == 3:
        return _in_two_passes(builder, x, y, _max_pool, axes, _NO_WINDOW)
    x, y = (as_pixels(view.expanded((1, *view.shape)[-4:])) for view in (x, y))
    builder.add(_max_pool(x, y, *axes))


def _resample(mapping: Callable[..., Mapping], builder: Builder, outputs: list[View], x: View, *args: Any) -> None:
    x, maps = as_view(x), [mapping(n, *args) for n in range(3)]
    if "before" in maps[0]:
        builder.paddings[outputs[0]] = Padding(x, args[0], maps[0]["mode"])
    # Where torch averages or interpolates whole numbers exactly, two passes may not.
    require(maps[0]["mode"] not in ("linear", "average", "adaptive_average") or may_round(builder, x))
    _in_two_passes(builder, x, as_view(outputs[0]), Resample, maps, _NO_RESIZE)


_MAPPINGS: dict[str, Callable[..., Mapping]] = {
    "upsample_trilinear3d": functools.partial(_resized, "linear"),
    "upsample_nearest3d": functools.partial(_resized, "nearest"),
    "_upsample_nearest_exact3d": functools.partial(_resized, "nearest_exact"),
    "reflection_pad3d": functools.partial(_padded, "reflect"),
    "replication_pad3d": functools.partial(_padded, "replicate"),
    "avg_pool3d": averaged,
    "_adaptive_avg_pool3d": lambda *_: {"mode": "adaptive_average"},
}
ON_VOXELS = "max_pool3d_with_indices", *_MAPPINGS
for _name, _mapping in _MAPPINGS.items():
    lowers(_name)(functools.partial(_resample, _mapping))

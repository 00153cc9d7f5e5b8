"""Resizing, padding and adaptive averages of volumes: the planes as a batch of images, and the depth on its own."""

import functools
import math
from collections.abc import Callable
from typing import Any

from normopt.compiler.sizes import usual, value
from normopt.compiler.steps.argmax_pool import as_voxels
from normopt.compiler.steps.base import Builder, as_view, lowers, may_round, require
from normopt.compiler.steps.images import Mapping, Resample
from normopt.compiler.steps.pointwise import Pointwise, computed
from normopt.compiler.views import View

_SAME = {"mode": "replicate", "before": 0}


def _resized(mode: str, axis: int, _: Any, *arguments: Any) -> Mapping:
    align_corners, *scales = arguments if mode == "linear" else (False, *arguments)
    return {"mode": mode, "scale": (*scales, None, None, None)[axis], "align_corners": align_corners}


def _padded(mode: str, axis: int, pad: Any) -> Mapping:
    require(all(value(amount) >= 0 for amount in pad))
    return {"mode": mode, "before": pad[4 - 2 * axis]}


def _pass(builder: Builder, x: View, y: View, maps: list[Mapping]) -> View:
    """On dense voxels. One map is for the depth, and two are for the planes."""

    def images(v: View) -> View:
        batch, depth, *rest = v.shape
        shape = (batch, depth, 1, math.prod(rest)) if len(maps) == 1 else (batch * depth, *rest)
        return View.new(shape)._replace(buffer=v.buffer)

    builder.add(Resample(images(x), images(y), *[*maps, _SAME][:2]))
    return y


def _resample(mapping: Callable[..., Mapping], builder: Builder, outputs: list[View], x: View, *args: Any) -> None:
    x, y, maps = as_voxels(as_view(x), 3), as_voxels(as_view(outputs[0]), 3), [mapping(n, *args) for n in range(3)]
    # Where torch averages or interpolates whole numbers exactly, two passes may not.
    is_exact = maps[0]["mode"] not in ("linear", "adaptive_average")
    require(is_exact or may_round(builder, x))
    x = computed(builder, x, x.shape)
    if usual(y.elements) > usual(x.elements):
        x = _pass(builder, x, View.new([*y.shape[:2], *x.shape[2:]]), maps[:1])
        x = _pass(builder, x, View.new(y.shape), maps[1:])
    else:
        x = _pass(builder, x, View.new([*x.shape[:2], *y.shape[2:]]), maps[1:])
        x = _pass(builder, x, View.new(y.shape), maps[:1])
    builder.add(Pointwise(x, y))


_MAPPINGS: dict[str, Callable[..., Mapping]] = {
    "upsample_trilinear3d": functools.partial(_resized, "linear"),
    "upsample_nearest3d": functools.partial(_resized, "nearest"),
    "_upsample_nearest_exact3d": functools.partial(_resized, "nearest_exact"),
    "reflection_pad3d": functools.partial(_padded, "reflect"),
    "replication_pad3d": functools.partial(_padded, "replicate"),
    "_adaptive_avg_pool3d": lambda *_: {"mode": "adaptive_average"},
}
for _name, _mapping in _MAPPINGS.items():
    lowers(_name)(functools.partial(_resample, _mapping))

"""Pooling and resizing."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

from normopt.compiler.sizes import value
from normopt.compiler.steps.base import (
    Builder,
    Call,
    Padding,
    Step,
    as_pixels,
    as_view,
    is_rows,
    lowers,
    may_round,
    pixels,
    require,
)
from normopt.compiler.steps.pointwise import Pointwise
from normopt.compiler.views import View

Mapping = dict[str, Any]  # how one axis is resampled, from which the runtime makes its taps for each size


@dataclass(frozen=True, eq=False)
class MaxPool(Step):
    needs: ClassVar = {"x": is_rows, "y": is_rows}

    x: View
    y: View
    geometry: dict[str, tuple[int, int]]

    def call(self) -> Call:
        return {"kernel": "max_pool", "x": pixels(self.x), "y": pixels(self.y), **self.geometry}


@dataclass(frozen=True, eq=False)
class Resample(Step):
    needs: ClassVar = {"x": is_rows, "y": is_rows}

    x: View
    y: View
    down: Mapping
    across: Mapping

    def call(self) -> Call:
        return {
            "kernel": "resample",
            "x": pixels(self.x),
            "y": pixels(self.y),
            "down": self.down,
            "across": self.across,
        }


def _interpolated(mode: str, axis: int, _: Any, align_corners: bool, *scales: float | None) -> Mapping:
    return {"mode": mode, "scale": (*scales, None, None)[axis], "align_corners": align_corners}


def _nearest(mode: str, axis: int, size: Any, *scales: float | None) -> Mapping:
    return _interpolated(mode, axis, size, False, *scales)


def averaged(
    axis: int, kernel: Any, stride: Any = (), padding: Any = (0,), _: bool = False, counts: bool = True,
    divisor: Any = None,
) -> Mapping:  # fmt: skip
    require(divisor is None)  # it is not one for each axis
    window, stride, padding = (sizes[axis % len(sizes)] for sizes in (kernel, stride or kernel, padding))
    return {"mode": "average", "window": window, "stride": stride, "padding": padding, "counts_padding": counts}


def _padded(mode: str, axis: int, pad: Any) -> Mapping:
    require(all(value(amount) >= 0 for amount in pad))
    return {"mode": mode, "before": pad[2 - 2 * axis]}


# Each takes 0 for the rows or 1 for the columns, and then its operator's arguments.
_SEPARABLE: dict[str, Callable[..., Mapping]] = {
    "upsample_bilinear2d": functools.partial(_interpolated, "linear"),
    "upsample_bicubic2d": functools.partial(_interpolated, "cubic"),
    "_upsample_bilinear2d_aa": functools.partial(_interpolated, "linear_antialias"),
    "_upsample_bicubic2d_aa": functools.partial(_interpolated, "cubic_antialias"),
    "upsample_nearest2d": functools.partial(_nearest, "nearest"),
    "_upsample_nearest_exact2d": functools.partial(_nearest, "nearest_exact"),
    "reflection_pad2d": functools.partial(_padded, "reflect"),
    "replication_pad2d": functools.partial(_padded, "replicate"),
    "avg_pool2d": averaged,
    "_adaptive_avg_pool2d": lambda *_: {"mode": "adaptive_average"},
}
ON_PIXELS = "max_pool2d_with_indices", *_SEPARABLE


def _resample(mapping: Callable[..., Mapping], builder: Builder, outputs: list[View], x: View, *args: Any) -> None:
    x, down, across = as_view(x), mapping(0, *args), mapping(1, *args)
    if x.shape == outputs[0].shape and all(axis.get("scale", 0) in (None, 1) for axis in (down, across)):
        return builder.add(Pointwise(x, outputs[0]))
    if "before" in down:
        builder.paddings[outputs[0]] = Padding(x, args[0], down["mode"])
    # torch's order of operations depends on the sizes and the layout, and decides a mask's pixels at a threshold.
    require(not down["mode"].startswith(("linear", "cubic")) or may_round(builder, x))
    builder.add(Resample(as_pixels(x), as_pixels(outputs[0]), down, across))


for _name, _mapping in _SEPARABLE.items():
    lowers(_name)(functools.partial(_resample, _mapping))

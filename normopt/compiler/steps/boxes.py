"""torchvision's `roi_align`. Its `nms` is no step, since the data decides the length of that result."""

from dataclasses import dataclass
from typing import Any, ClassVar

from normopt.compiler.steps.base import Builder, Call, Step, as_pixels, as_view, dense, is_rows, lowers, pixels
from normopt.compiler.views import View


@dataclass(frozen=True, eq=False)
class RoiAlign(Step):
    needs: ClassVar = {"x": is_rows, "boxes": View.is_contiguous, "y": View.is_contiguous}

    x: View
    boxes: View
    y: View
    scale: float
    samples: int
    aligned: bool

    def call(self) -> Call:
        views = {"x": pixels(self.x), "boxes": dense(self.boxes, *self.boxes.shape), "y": dense(self.y, *self.y.shape)}
        return {"kernel": "roi_align", **views, "scale": self.scale, "samples": self.samples, "aligned": self.aligned}


@lowers("roi_align")
def _roi_align(builder: Builder, outputs: list[View], x: Any, boxes: Any, *options: Any) -> None:
    scale, _, _, samples, aligned = options
    builder.add(RoiAlign(as_pixels(x), as_view(boxes), as_view(outputs[0]), float(scale), max(samples, 0), aligned))

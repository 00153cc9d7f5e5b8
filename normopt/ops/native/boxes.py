"""torchvision's `nms` and `roi_align`, with the arguments of its operators."""

from types import ModuleType

import torch
from torch import Tensor

from normopt.kernels import Unsupported
from normopt.ops import seals
from normopt.ops.native import memory


def _require_floats(*tensors: Tensor) -> None:
    if not all(seals.is_plain(x) and x.is_cpu and x.dtype is torch.float32 and x.numel() for x in tensors):
        raise Unsupported("the kernel takes float32 tensors on the CPU that are not empty")


def nms(kernels: ModuleType, boxes: Tensor, scores: Tensor, threshold: float) -> Tensor:
    _require_floats(boxes, scores)
    if scores.dim() != 1 or boxes.shape != (len(scores), 4):
        raise Unsupported("there is not one score for each box")
    boxes, order = boxes.contiguous(), scores.sort(descending=True, stable=True).indices.contiguous()
    return order[: kernels.nms(seals.address(boxes), order.data_ptr(), len(order), threshold)]


def roi_align(
    kernels: ModuleType, x: Tensor, boxes: Tensor, scale: float, height: int, width: int, samples: int, aligned: bool
) -> Tensor:
    _require_floats(x, boxes)
    if x.dim() != 4 or boxes.shape[1:] != (5,) or min(height, width) < 1:
        raise Unsupported("these are not images, boxes and a size")
    boxes, layout = boxes.contiguous(), memory.contiguous(len(boxes), x.shape[1], height, width)
    y = memory.empty(kernels, layout[:4], layout[4:], torch.float32)
    given = seals.address(x), tuple(x.shape), x.stride(), seals.address(boxes), len(boxes)
    kernels.roi_align(*given, y.data_ptr(), height, width, scale, samples, aligned, torch.get_num_threads())
    return y

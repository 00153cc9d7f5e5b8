"""Line up two detectors' outputs, whose rows are sorted by score and cut off at thresholds.

A last-bit change in a score swaps two rows, or lets another box through, although both results are right. The
tensors from which the rows are chosen are compared exactly, module by module.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

_SAME_BOX = 1e-2  # as a fraction of the largest coordinate, and of a score


def detection_groups(outputs: Mapping[str, Tensor]) -> list[str]:
    """The prefixes under which there are `boxes` and `scores`, as torchvision's detectors return them."""
    prefixes = [name.removesuffix("boxes") for name, x in outputs.items() if name.endswith(".boxes") and x.dim() == 2]
    return [
        p for p in prefixes if f"{p}scores" in outputs and outputs[f"{p}scores"].shape == outputs[f"{p}boxes"].shape[:1]
    ]


def align(wanted: Mapping[str, Tensor], actual: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Both with the rows that they share, in one order. If over one row in twenty has no partner, both as they are."""
    wanted, actual = dict(wanted), dict(actual)
    for prefix in set(detection_groups(wanted)) & set(detection_groups(actual)):
        boxes = wanted[f"{prefix}boxes"]
        if not len(boxes) or not len(actual[f"{prefix}boxes"]):
            continue
        scale = float(boxes.abs().max()) or 1.0
        rows = [_rows(side, prefix, scale) for side in (wanted, actual)]
        if rows[0].shape[1] != rows[1].shape[1]:
            continue
        distances = torch.cdist(rows[0], rows[1], p=float("inf"))
        pairs = []
        for row, candidates in enumerate(distances):
            if (nearest := candidates.min(0)).values < _SAME_BOX:
                pairs.append((row, int(nearest.indices)))
                distances[:, nearest.indices] = torch.inf
        if len(pairs) >= 0.95 * max(distances.shape):
            for side, index, count in zip((wanted, actual), zip(*pairs, strict=True), distances.shape, strict=True):
                side.update(
                    {n: x[list(index)] for n, x in side.items() if n.startswith(prefix) and x.shape[:1] == (count,)}
                )
    return wanted, actual


def _rows(outputs: Mapping[str, Tensor], prefix: str, scale: float) -> Tensor:
    columns = [outputs[name].cpu().double() for key in ("scores", "labels") if (name := prefix + key) in outputs]
    return torch.column_stack([outputs[f"{prefix}boxes"].cpu().double() / scale, *columns])

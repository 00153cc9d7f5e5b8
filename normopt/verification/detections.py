"""Line up two detectors' outputs, whose rows are sorted by score and cut off at thresholds.

A last-bit change in a score swaps two rows, or lets another box through, although both results are right. The
tensors from which the rows are chosen are compared exactly, module by module.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

_SAME_BOX = 1e-2  # as a fraction of the largest coordinate, and of a score
_LEAST_OVERLAP = 0.2  # below any threshold of suppression in use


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
        counts = [len(side[f"{prefix}boxes"]) for side in (wanted, actual)]
        if (pairs := _pairs(wanted, actual, prefix)) and len(pairs) >= 0.95 * max(counts):
            for side, index, count in zip((wanted, actual), zip(*pairs, strict=True), counts, strict=True):
                side.update(
                    {n: x[list(index)] for n, x in side.items() if n.startswith(prefix) and x.shape[:1] == (count,)}
                )
    return wanted, actual


def unpartnered(
    wanted: Mapping[str, Tensor], actual: Mapping[str, Tensor], prefix: str, allowed: float
) -> tuple[str | None, str | None]:
    """The problem, if rounding cannot explain why a row has no partner; and a notice, if it only may."""
    if not (pairs := _pairs(wanted, actual, prefix)):
        return None, None
    sides = [_rows(side, prefix, 1.0) for side in (wanted, actual)]
    width = wanted[f"{prefix}boxes"].shape[1]
    lone = [
        rows[[row for row in range(len(rows)) if row not in index]]
        for rows, index in zip(sides, zip(*pairs, strict=True), strict=True)
    ]
    top, full = float(sides[0][:, width].abs().max()), len(sides[0]) == len(sides[1])
    slack = 2 * allowed * top
    # Where both keep the same number of rows, one that leaves the list lets the next one in.
    cut = (max if full else min)(float(rows[:, width].min()) for rows in sides) + slack
    doubts = []
    for own, verb in enumerate(("lacks", "adds")):
        for row in lone[own][lone[own][:, width] > cut]:
            what, confident = f"{verb} a detection of score {float(row[width]):.3g}", row[width] >= top / 2
            if width == 4 and _suppressed_by_chance(row, sides[own], sides[1 - own], lone[1 - own], slack, allowed):
                doubts += [f"{what}, which overlaps another at a tie or threshold"] * bool(confident)
            elif full and not confident:
                doubts.append(f"{what}, and has another in its place, as a tie among the proposals would cause")
            else:
                return f"{what}, which is near no threshold or tie", None
    return None, f"The result {doubts[0]}. Check it on real images too." if doubts else None


def _suppressed_by_chance(row: Tensor, own: Tensor, other: Tensor, lone: Tensor, slack: float, allowed: float) -> bool:
    """Whether non-maximum suppression can have dropped `row` from the other side through rounding alone."""
    # A rival that only the other side kept, of the same score or of a higher one that needs its own explanation.
    if ((_overlaps(row, lone) > _LEAST_OVERLAP) & (lone[:, 4] >= row[4] - slack)).any():
        return True
    # A rival whose overlap is at the threshold. That is a round number, and no two kept rows of a class exceed it.
    overlaps = _overlaps(row, other[(other[:, 4] >= row[4] - slack) & (other[:, 5:] == row[5:]).all(1)])
    margin = min(10 * allowed, 0.025)
    kept = float(torch.cat([_overlaps(a, own[:n]) * (own[:n, 5:] == a[5:]).all(1) for n, a in enumerate(own)]).max())
    at_threshold = (overlaps - (overlaps * 20).round() / 20).abs() <= margin
    return bool((at_threshold & (overlaps > max(kept - margin, _LEAST_OVERLAP))).any())


def _overlaps(row: Tensor, rows: Tensor) -> Tensor:
    """The intersection over union of one box with each of several, given by their corners."""
    shared = (rows[:, 2:4].minimum(row[2:4]) - rows[:, :2].maximum(row[:2])).clamp(min=0).prod(1)
    areas = (rows[:, 2:4] - rows[:, :2]).prod(1) + (row[2:4] - row[:2]).prod()
    return (shared / (areas - shared)).nan_to_num(0)


def _pairs(wanted: Mapping[str, Tensor], actual: Mapping[str, Tensor], prefix: str) -> list[tuple[int, int]]:
    boxes = wanted[f"{prefix}boxes"]
    if not len(boxes) or not len(actual[f"{prefix}boxes"]):
        return []
    rows = [_rows(side, prefix, float(boxes.abs().max()) or 1.0) for side in (wanted, actual)]
    if rows[0].shape[1] != rows[1].shape[1]:
        return []
    distances = torch.cdist(rows[0], rows[1], p=float("inf"))
    pairs = []
    for row in distances.amin(1).argsort(stable=True).tolist():  # a row with no twin must not take its neighbour's
        if (nearest := distances[row].min(0)).values < _SAME_BOX:
            pairs.append((row, int(nearest.indices)))
            distances[:, nearest.indices] = torch.inf
    return sorted(pairs)


def _rows(outputs: Mapping[str, Tensor], prefix: str, scale: float) -> Tensor:
    columns = [outputs[name].cpu().double() for key in ("scores", "labels") if (name := prefix + key) in outputs]
    return torch.column_stack([outputs[f"{prefix}boxes"].cpu().double() / scale, *columns])

"""How close a candidate of lower precision stays to the original on real data, from running totals."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from normopt import trees
from normopt.graph.calls import Inputs
from normopt.graph.shapes import batch_size
from normopt.verification.compare import gaps, scale_of
from normopt.verification.dataset import Agreement
from normopt.verification.detections import detection_groups
from normopt.verification.running import run

_Z = 1.96  # for intervals of 95%
_MOST_CHANGED = 8
Outputs = dict[str, Tensor]


@dataclass(frozen=True)
class ChangedInput:
    name: str
    snr_db: float
    original_class: str | None = None
    new_class: str | None = None

    def text(self) -> str:
        classes = f", {self.original_class} -> {self.new_class}" if self.original_class != self.new_class else ""
        return f"{self.name}: {self.snr_db:.1f} dB{classes}"


@dataclass
class Accuracy(Agreement):
    """Each signal-to-noise ratio is that of the output where it is lowest."""

    agreement_interval: tuple[float, float] | None = None
    snr_db: float | None = None
    snr_interval: tuple[float, float] | None = None
    centred_snr_db: float | None = None  # with the output's mean taken from the signal
    snr_by_output: dict[str, float] = field(default_factory=dict)
    original_accuracy: float | None = None  # if the folders are named for classes
    accuracy: float | None = None
    changed: list[ChangedInput] = field(default_factory=list)  # those whose class changed first, then by their SNR

    def figures(self) -> list[str]:
        found = []
        if self.top1_agreement is not None and self.agreement_interval:
            low, high = self.agreement_interval
            found.append(f"top-1 agrees on {self.top1_agreement:.1%} ({low:.1%} to {high:.1%})")
        if self.snr_db is not None:
            interval = " ({:.1f} to {:.1f})".format(*self.snr_interval) if self.snr_interval else ""
            found.append(f"SNR {self.snr_db:.1f} dB{interval}, centred {self.centred_snr_db:.1f} dB")
        if self.accuracy is not None:
            found.append(f"accuracy {self.original_accuracy:.1%} -> {self.accuracy:.1%}")
        return found


def outputs_of(model: Callable[..., Any], inputs: Inputs) -> Outputs:
    return {name: y.detach().cpu() for name, y in trees.leaves(run(model, inputs)) if isinstance(y, Tensor)}


def decibels(signal: float, noise: float) -> float:
    if not noise:
        return math.inf
    return 10 * math.log10(signal / noise) if 0 < signal / noise < math.inf else -math.inf


def wilson(share: float, count: float) -> tuple[float, float]:
    weight = _Z**2 / count
    middle, reach = share + weight / 2, math.sqrt(weight * (share * (1 - share) + weight / 4))
    return max(0.0, (middle - reach) / (1 + weight)), min(1.0, (middle + reach) / (1 + weight))


def lined_up(wanted: Outputs, actual: Outputs) -> Outputs:
    """`actual` under the original's names, which a file lacks. Each detection gets the nearest as its partner."""
    actual = dict(zip(wanted, actual.values(), strict=True))
    for prefix in detection_groups(wanted):
        boxes, found = wanted[f"{prefix}boxes"], actual[f"{prefix}boxes"]
        nearest = torch.cdist(boxes, found).argmin(1) if len(found) else None
        for name, y in actual.items():
            if name.startswith(prefix) and y.shape[:1] == found.shape[:1]:
                actual[name] = torch.zeros_like(wanted[name]) if nearest is None else y[nearest]
    return actual


def powers(wanted: Tensor, actual: Tensor, rows: int) -> Tensor:
    """For each of `rows` parts: the sums of the squared values, the squared errors and the values, and their number."""
    finite = wanted.isfinite()
    values = wanted.double().where(finite, 0)
    errors = gaps(actual, wanted) if wanted.shape == actual.shape else values  # another shape has nothing in common
    parts = (values.square(), errors.square(), values, finite.double())
    return torch.stack([part.reshape(rows, -1).sum(1) for part in parts], 1)


class Tally:
    """`dense` compares classes also where the first output has one for each pixel or token.

    `truth` gives an input's class from its name and the number of classes, where that is known.
    """

    def __init__(
        self,
        candidate: str,
        dense: bool = False,
        labels: list[str] | None = None,
        truth: Callable[[str, int], int | None] = lambda name, classes: None,
    ) -> None:
        self._found, self._dense, self._labels, self._truth = Accuracy(candidate), dense, labels, truth
        self._sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(4, dtype=torch.float64))
        self._products: dict[str, Tensor] = defaultdict(lambda: torch.zeros(2, 2, dtype=torch.float64))
        self._agreed = torch.zeros(3, dtype=torch.float64)  # the inputs, their shares, and the squares of those
        self._right = torch.zeros(3)  # the inputs with a known class, and how many each side gets right

    def add(self, names: list[str], inputs: Inputs, wanted: Outputs, actual: Outputs) -> None:
        """Items beyond the names only fill the batch."""
        found, count, batch = self._found, len(names), batch_size(inputs)
        own, classes = [math.inf] * count, None
        for position, ((name, x), y) in enumerate(zip(wanted.items(), lined_up(wanted, actual).values(), strict=True)):
            batched = x.dim() > 0 and len(x) == batch and x.shape == y.shape
            x, y = (x[:count], y[:count]) if batched else (x, y)
            if position == 0 and batched and x.numel():
                classes = self._compare_classes(names, x, y)
            if x.is_floating_point() and x.numel():
                rows = powers(x, y, count if batched else 1)
                self._sums[name] += rows.sum(0)
                self._products[name] += rows[:, :2].T @ rows[:, :2]
                ratios = [decibels(*row) for row in rows[:, :2].expand(count, 2).tolist()]
                own = list(map(min, own, ratios))
                errors = gaps(y, x).reshape(len(rows), -1).amax(1) / (scale_of(x) or 1) if x.shape == y.shape else None
                if errors is not None and (found.worst_input is None or errors.max() > found.worst_error):
                    found.worst_input, found.worst_error = names[int(errors.argmax())], float(errors.max())
        changes = (ChangedInput(names[n], own[n], *(classes[n] if classes else ())) for n in range(count))
        found.changed = heapq.nsmallest(
            _MOST_CHANGED, [*found.changed, *changes], key=lambda one: (one.original_class == one.new_class, one.snr_db)
        )
        found.count += count

    def _compare_classes(self, names: list[str], x: Tensor, y: Tensor) -> list[tuple[str, str]] | None:
        """Returns each input's class on both sides, if it has just one."""
        scores, axis = x.is_floating_point(), -1 if x.dim() == 3 else 1
        if scores and (x.dim() < 2 or x.shape[axis] < 2 or (x[0].numel() > x.shape[axis] and not self._dense)):
            return None
        old, new = (x.argmax(axis), y.argmax(axis).where(~y.isnan().any(axis), -1)) if scores else (x, y)
        shares = (old == new).reshape(len(x), -1).double().mean(1)
        self._agreed += torch.stack([shares**power for power in range(3)]).sum(1)
        if old.numel() > len(x) or not scores:
            return None
        pairs = list(zip(old.flatten().tolist(), new.flatten().tolist(), strict=True))
        for name, pair in zip(names, pairs, strict=True):
            if (truth := self._truth(name, x.shape[axis])) is not None:
                self._right += torch.tensor([1, pair[0] == truth, pair[1] == truth])
        labels = self._labels if self._labels and len(self._labels) == x.shape[axis] else None
        return [(f"{a} {labels[a]}", f"{b} {labels[b]}") if labels else (str(a), str(b)) for a, b in pairs]

    def result(self) -> Accuracy:
        found = self._found
        count, total, squares = self._agreed.tolist()
        if count:
            share = found.top1_agreement = total / count
            # Pixels of one picture are not independent. They count for as many as the spread between pictures implies.
            spread = (squares / count - share**2) * count / (count - 1) if count > 1 else 0.0
            worth = max(1.0, share * (1 - share) / spread) if spread > 1e-12 else 1.0
            found.agreement_interval = wilson(share, count * worth)
        found.snr_by_output = {name: decibels(*sums[:2].tolist()) for name, sums in self._sums.items()}
        if found.snr_by_output:
            worst = min(found.snr_by_output, key=lambda name: found.snr_by_output[name])
            found.snr_db = snr = found.snr_by_output[worst]
            found.centred_snr_db = min(decibels(spread_of(sums), float(sums[1])) for sums in self._sums.values())
            if math.isfinite(snr) and found.count > 1:
                slopes = torch.tensor([1.0, -1.0]) / self._sums[worst][:2]  # of the ratio's logarithm
                variance = max(0.0, float(slopes @ self._products[worst] @ slopes)) * found.count / (found.count - 1)
                reach = _Z * 10 / math.log(10) * math.sqrt(variance)
                found.snr_interval = snr - reach, snr + reach
        if (known := int(self._right[0])) == found.count > 0:
            found.original_accuracy, found.accuracy = (int(right) / known for right in self._right[1:])
        return found


def spread_of(sums: Tensor) -> float:
    """From `powers`, the sum of squares about the mean. A constant output keeps its whole power."""
    squares, _, total, count = sums.tolist()
    centred = squares - total**2 / (count or 1)
    return centred if centred > 1e-9 * squares else squares


def pooled_errors(pairs: list[tuple[Outputs, Outputs]]) -> Mapping[str, float]:
    """For each floating-point output, the root mean square of the errors as a fraction of that of the values."""
    sums: dict[str, Any] = defaultdict(float)
    for wanted, actual in pairs:
        for (name, x), y in zip(wanted.items(), lined_up(wanted, actual).values(), strict=True):
            if x.is_floating_point() and x.numel():
                sums[name] += powers(x, y, 1)[0]
    return {name: 10 ** (-decibels(*total[:2].tolist()) / 20) for name, total in sums.items()}

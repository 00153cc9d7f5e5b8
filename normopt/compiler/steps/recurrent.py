"""LSTMs, as a linear layer on the whole sequence and a kernel that then walks along it."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from normopt.compiler.steps.base import Builder, Call, Step, as_view, dense, lowers, require
from normopt.compiler.steps.convolution import Filter, convolve
from normopt.compiler.steps.pointwise import Pointwise
from normopt.compiler.views import View


@dataclass(frozen=True, eq=False)
class Lstm(Step):
    """One direction of one layer."""

    needs: ClassVar = dict.fromkeys(("x", "hidden", "cell", "y", "last_cell"), View.is_contiguous)

    x: View
    hidden: View
    cell: View
    y: View
    last_cell: View
    filter: Filter
    reverse: bool

    @functools.cached_property
    def reads(self) -> list[View]:
        return [self.x, self.hidden, self.cell]

    @functools.cached_property
    def writes(self) -> list[View]:
        return [self.y, self.last_cell]

    def call(self) -> Call:
        views = {name: dense(getattr(self, name), *getattr(self, name).shape) for name in self.needs}
        return {"kernel": "lstm", **views, "filter": self.filter, "reverse": self.reverse}


@lowers("lstm")
def _lstm(builder: Builder, outputs: list[View], x: Any, state: Any, weights: Sequence[Any], *options: Any) -> None:
    has_biases, layers, _, _, bidirectional, batch_first = options
    directions, each = 1 + bidirectional, 4 if has_biases else 2
    require(len(weights) == layers * directions * each and all(isinstance(weight, Tensor) for weight in weights))
    x, y = (as_view(view).permuted(*((1, 0, 2) if batch_first else (0, 1, 2))) for view in (x, outputs[0]))
    (steps, batch, _), width = x.shape, state[0].shape[-1]
    for layer in range(layers):
        joined = y if layer == layers - 1 else View.new(y.shape)
        for direction in range(directions):
            n = layer * directions + direction
            on_input, on_state, *biases = weights[n * each : (n + 1) * each]
            first_hidden, first_cell, last_hidden, last_cell = (
                as_view(view).narrowed(0, n, 1).permuted(1, 2) for view in (*state, *outputs[1:])
            )
            gates, result, cell = (
                View.new(s) for s in ((*x.shape[:2], 4 * width), (steps, batch, width), last_cell.shape)
            )
            convolve(builder, x, gates, on_input, biases[0] + biases[1] if biases else None, (1, 0, 1, 1))
            filter = Filter(on_state[:, :, None, None])
            builder.add(Lstm(gates, first_hidden, first_cell, result, cell, filter, bool(direction)))
            builder.add(Pointwise(result, joined.narrowed(2, direction * width, width)))
            builder.add(Pointwise(result.narrowed(0, 0 if direction else steps - 1, 1).permuted(1, 2), last_hidden))
            builder.add(Pointwise(cell, last_cell))
        x = joined

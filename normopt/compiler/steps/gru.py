"""GRUs, as a linear layer on the whole sequence and a kernel that then walks along it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from normopt.compiler.steps.base import Builder, Call, Step, as_vector, as_view, dense, lowers, require
from normopt.compiler.steps.convolution import Filter, convolve
from normopt.compiler.steps.pointwise import Pointwise
from normopt.compiler.views import View


@dataclass(frozen=True, eq=False)
class Gru(Step):
    """One direction of one layer."""

    needs: ClassVar = dict.fromkeys(("x", "hidden", "y"), View.is_contiguous)

    x: View
    hidden: View
    y: View
    filter: Filter
    bias: Tensor | None
    reverse: bool

    def call(self) -> Call:
        views = {name: dense(getattr(self, name), *getattr(self, name).shape) for name in self.needs}
        return {"kernel": "gru", **views, "filter": self.filter, "bias": self.bias, "reverse": self.reverse}


@lowers("gru")
def _gru(builder: Builder, outputs: list[View], x: Any, state: Any, weights: Sequence[Any], *options: Any) -> None:
    has_biases, layers, _, _, bidirectional, batch_first = options
    directions, each = 1 + bidirectional, 4 if has_biases else 2
    require(all(isinstance(weight, Tensor) for weight in weights))
    x, y = (as_view(view).permuted(*((1, 0, 2) if batch_first else (0, 1, 2))) for view in (x, outputs[0]))
    (steps, batch, _), width = x.shape, state.shape[-1]
    for layer in range(layers):
        joined = y if layer == layers - 1 else View.new(y.shape)
        for direction in range(directions):
            n = layer * directions + direction
            on_input, on_state, *biases = weights[n * each : (n + 1) * each]
            input_bias, state_bias = biases or (None, None)
            first, last = (as_view(view).narrowed(0, n, 1).permuted(1, 2) for view in (state, outputs[1]))
            gates, result = View.new((steps, batch, 3 * width)), View.new((steps, batch, width))
            convolve(builder, x, gates, on_input, input_bias, (1, 0, 1, 1))
            filter = Filter(on_state[:, :, None, None])
            builder.add(Gru(gates, first, result, filter, as_vector(state_bias), bool(direction)))
            builder.add(Pointwise(result, joined.narrowed(2, direction * width, width)))
            builder.add(Pointwise(result.narrowed(0, 0 if direction else steps - 1, 1).permuted(1, 2), last))
        x = joined

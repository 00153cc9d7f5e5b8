"""`nn.RNN` as ONNX's RNN, for any number of steps. torch's exporter unrolls it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from onnxscript import opset18
from onnxscript.function_libs.torch_lib.tensor_typing import TFloat

op: Any = opset18  # its annotations do not allow for lists as constants


def _rnn(activation: str, x: Any, state: Any, weights: Any, layers: int, sides: int, batch_first: bool) -> Any:
    def stacked(parts: Sequence[Any]) -> Any:
        return op.Concat(*(op.Unsqueeze(part, [0]) for part in parts), axis=0)

    count, states = len(weights) // (layers * sides), []
    x = op.Transpose(x, perm=[1, 0, 2]) if batch_first else x
    for first in range(0, layers * sides, sides):
        own = [weights[n * count : (n + 1) * count] for n in range(first, first + sides)]
        bias = stacked([op.Concat(*part[2:], axis=0) for part in own]) if count == 4 else None
        rnn = functools.partial(
            op.RNN, activations=[activation] * sides, hidden_size=state.shape[2],
            direction="bidirectional" if sides == 2 else "forward",
        )  # fmt: skip
        start = op.Slice(state, [first], [first + sides], [0])
        x, last = rnn(x, stacked([part[0] for part in own]), stacked([part[1] for part in own]), bias, None, start)
        x = op.Reshape(op.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])
        states.append(last)
    return op.Transpose(x, perm=[1, 0, 2]) if batch_first else x, op.Concat(*states, axis=0)


def _translation(activation: str) -> Callable[..., Any]:
    def translate(
        x: TFloat, hx: TFloat, params: Sequence[TFloat], has_biases: bool, num_layers: int, dropout: float, train: bool,
        bidirectional: bool, batch_first: bool,
    ) -> tuple[TFloat, TFloat]:  # fmt: skip
        return _rnn(activation, x, hx, params, num_layers, 1 + bidirectional, batch_first)

    return translate


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.rnn_tanh.input: _translation("Tanh"),
    torch.ops.aten.rnn_relu.input: _translation("Relu"),
}

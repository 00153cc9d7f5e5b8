import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normopt.ops.activations import activate, finish
from normopt.ops.backend import run
from normopt.ops.native.squeeze_excite import Weights, squeeze_excite


def _squeeze_excite(
    x: Tensor,
    weights: tuple[Tensor, Tensor | None, Tensor, Tensor | None],
    inner_act: str | None,
    hard_gate: bool,
    scale: float,
    residual: Tensor | None,
    act: str | None,
) -> Tensor:
    inner = activate(F.linear(x.mean((-2, -1)), weights[0], weights[1]), inner_act)
    logits = F.linear(inner, weights[2], weights[3])
    gate = F.hardsigmoid(logits) if hard_gate else logits.sigmoid()
    if scale != 1:
        gate = gate * scale
    return finish(x * gate.unsqueeze(-1).unsqueeze(-1), residual, act)


class SqueezeExcite(nn.Module):
    """A whole squeeze-and-excite block on one bundled kernel. Its weights are matrices."""

    def __init__(self, weights: Weights, inner_act: str | None, hard_gate: bool) -> None:
        super().__init__()
        self.reduce_weight, self.reduce_bias, self.expand_weight, self.expand_bias = (
            None if t is None else nn.Buffer(t.detach().clone(memory_format=torch.contiguous_format)) for t in weights
        )
        self.inner_act = inner_act
        self.hard_gate = hard_gate

    def extra_repr(self) -> str:
        return f"inner_act={self.inner_act}, hard_gate={self.hard_gate}"

    def forward(self, x: Tensor, residual: Tensor | None = None, act: str | None = None, scale: float = 1.0) -> Tensor:
        """`act(x * gate * scale + residual)`."""
        if torch.jit.is_scripting():
            own = self.reduce_weight, self.reduce_bias, self.expand_weight, self.expand_bias
            return _squeeze_excite(x, own, self.inner_act, self.hard_gate, scale, residual, act)  # type: ignore[arg-type]
        else:
            held = self._buffers
            weights = held["reduce_weight"], held.get("reduce_bias"), held["expand_weight"], held.get("expand_bias")
            return run(
                squeeze_excite, _squeeze_excite, x, weights, self.inner_act, self.hard_gate, scale, residual, act
            )

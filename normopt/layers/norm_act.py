"""A norm and its activation on one bundled kernel."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normopt import moved, ops
from normopt.layers.inference import ForInference
from normopt.ops.activations import activate, finish

__getattr__ = moved.names_from(__name__)


def _buffer(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else nn.Buffer(tensor.detach().clone())


class FusedBatchNormAct(ForInference):
    """Runs `normopt.ops.batch_norm_act` on fixed statistics."""

    def __init__(
        self, mean: Tensor, var: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, act: str | None
    ) -> None:
        super().__init__()
        self.running_mean, self.running_var = (nn.Buffer(t.detach().clone()) for t in (mean, var))
        self.weight, self.bias = _buffer(weight), _buffer(bias)
        self.eps = eps
        self.act = act

    def extra_repr(self) -> str:
        return f"{len(self.running_mean)}, eps={self.eps}, act={self.act}"

    def forward(self, x: Tensor, residual: Tensor | None = None, act: str | None = None) -> Tensor:
        """`act(batch_norm(x) + residual)`. The activation defaults to the layer's own."""
        if act is None:
            act = self.act
        if torch.jit.is_scripting():
            y = F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
            return finish(y, residual, act)
        else:
            return ops.batch_norm_act(
                x, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps, residual=residual, act=act
            )


class FusedGroupNormAct(ForInference):
    """Runs `normopt.ops.group_norm_act`."""

    def __init__(self, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float, act: str | None) -> None:
        super().__init__()
        self.weight, self.bias = _buffer(weight), _buffer(bias)
        self.num_groups = groups
        self.eps = eps
        self.act = act

    def extra_repr(self) -> str:
        return f"{self.num_groups}, eps={self.eps}, act={self.act}"

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return activate(F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps), self.act)
        else:
            return ops.group_norm_act(x, self.num_groups, self.weight, self.bias, self.eps, act=self.act)

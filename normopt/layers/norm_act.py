"""A norm and its activation on one bundled kernel."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normopt import ops
from normopt.layers.inference import ForInference
from normopt.ops.activations import activate, finish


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


class ConcatBatchNormAct(nn.Module):
    """Runs `normopt.ops.concat_batch_norm_act` on a list of tensors, with another layer's statistics."""

    def __init__(self, norm: FusedBatchNormAct) -> None:
        super().__init__()
        self.norm = norm

    def state_dict(self, *args: Any, **options: Any) -> Any:
        """With copies, since safetensors refuses a tensor that is there under two names."""
        state = super().state_dict(*args, **options)
        for key in () if options.get("keep_vars") else self.norm.state_dict(prefix=f"{options.get('prefix', '')}norm."):
            state[key] = state[key].clone()
        return state

    def forward(self, pieces: list[Tensor]) -> Tensor:
        if torch.jit.is_scripting():
            return self.norm(torch.cat(pieces, 1))
        else:
            norm = self.norm
            return ops.concat_batch_norm_act(
                pieces, norm.running_mean, norm.running_var, norm.weight, norm.bias, norm.eps, act=norm.act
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

"""The activations that a layer can carry, in a form that TorchScript compiles."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normopt.ops.backend import run
from normopt.ops.native import activation as native


def activate(x: Tensor, name: str | None) -> Tensor:
    if name is None:
        return x
    if name == "relu":
        return F.relu(x)
    if name == "relu6":
        return F.relu6(x)
    if name == "silu":
        return F.silu(x)
    if name == "gelu":
        return F.gelu(x)
    if name == "hardswish":
        return F.hardswish(x)
    raise ValueError("unknown activation " + name)


def finish(y: Tensor, residual: Tensor | None, act: str | None) -> Tensor:
    return activate(y if residual is None else y + residual, act)


class NativeActivation(nn.Module):
    """Runs on a bundled kernel."""

    def __init__(self, act: str) -> None:
        super().__init__()
        self.act = act

    def extra_repr(self) -> str:
        return self.act

    def forward(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return activate(x, self.act)
        else:
            return run(native.activate, activate, x, self.act)

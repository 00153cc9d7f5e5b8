"""The activations that a layer can carry, in a form that TorchScript compiles."""

import torch.nn.functional as F
from torch import Tensor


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

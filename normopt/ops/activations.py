"""The activations that a kernel can apply. A new one also needs its formula in each `activations` file of kernels/."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Activation:
    function: Callable[[Tensor], Tensor]
    # The torch functions that compute it, each with the arguments after the input for which it does.
    spellings: dict[str, dict[str, Any]]


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


# In the order of `Activation` in kernels/cpu/kernels.h.
TABLE = {
    "relu": Activation(F.relu, {"relu": {}}),
    "relu6": Activation(F.relu6, {"relu6": {}, "hardtanh": {"min_val": 0, "max_val": 6}}),
    "silu": Activation(F.silu, {"silu": {}}),
    "gelu": Activation(F.gelu, {"gelu": {"approximate": "none"}}),
    "hardswish": Activation(F.hardswish, {"hardswish": {}}),
    "gelu_tanh": Activation(gelu_tanh, {"gelu": {"approximate": "tanh"}}),
}
ACTIVATIONS = {name: activation.function for name, activation in TABLE.items()}
_DEFAULTS = {"approximate": "none"}


def activate(x: Tensor, name: str | None) -> Tensor:
    """The table as TorchScript can compile it."""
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
    if name == "gelu_tanh":
        return gelu_tanh(x)
    raise ValueError("unknown activation " + name)


def finish(y: Tensor, residual: Tensor | None, act: str | None) -> Tensor:
    return activate(y if residual is None else y + residual, act)


def recognize(function: str, argument: Callable[[int, str, Any], Any]) -> str | None:
    """The activation that a torch function computes. `argument` takes a position, a keyword and a default."""
    for name, activation in TABLE.items():
        wanted = activation.spellings.get(function)
        given = {key: argument(n, key, _DEFAULTS.get(key)) for n, key in enumerate(wanted or (), 1)}
        if wanted is not None and all(given[key] == wanted[key] for key in wanted):
            return name
    return None

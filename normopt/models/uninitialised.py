"""Build an architecture without drawing the random weights that stored ones are about to replace."""

from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

# What torch's, timm's and torchvision's initialisers are made of, besides the functions of `nn.init`.
_FILLS = {"uniform_", "normal_", "erfinv_", "mul_", "add_", "div_", "clamp_"}


class Uninitialised(TorchFunctionMode):
    """Leaves each weight matrix as it was allocated. Buffers and other tensors, which may not be stored, are made."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        filled = args[0] if args else kwargs.get("tensor")
        fills = getattr(func, "__name__", None) in _FILLS or getattr(func, "__module__", None) == nn.init.__name__
        return filled if fills and type(filled) is nn.Parameter and filled.dim() > 1 else func(*args, **kwargs)

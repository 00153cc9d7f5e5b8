"""A replacement for a layer whose weights other code reads."""

from typing import Any

from torch import Tensor, nn


class Untied(nn.Module):
    """Computes with `layer`, while `weight`, `bias` and every other attribute still come from the original."""

    def __init__(self, layer: nn.Module, original: nn.Module) -> None:
        super().__init__()
        self.layer = layer
        self.original = original

    def forward(self, x: Tensor) -> Tensor:
        return self.layer(x)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or "original" not in vars(self).get("_modules", ()):
                raise
            return getattr(self._modules["original"], name)

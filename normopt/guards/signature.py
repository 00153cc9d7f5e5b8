"""What in a call's arguments can choose a path through a model's code, short of the data in tensors."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn

from normopt.graph.reads import Description, Reader
from normopt.graph.watch import Watch


class Arguments(Reader):
    """The shapes of tensors are kept apart, as they matter only to code that reads them.

    Without `values`, numbers and texts count by their types alone.
    """

    def __init__(self, values: bool) -> None:
        super().__init__(Watch())
        self.shapes: list[Any] = []
        self._values = values
        self._tensors: dict[int, int] = {}

    def read(self, x: Any, name: Any = "") -> Description:
        if isinstance(x, Tensor):
            self.shapes.append(x.shape)
            kind = Tensor if type(x).__module__.startswith("torch.") else type(x)  # as a tracer's stand-in is
            rows = x.layout is torch.strided and (x.dim() < 2 or x.stride(-1) == 1)
            return kind, x.dtype, x.device, x.dim(), rows, self._tensors.setdefault(id(x), len(self._tensors))
        if type(x) in (int, float, str, bytes) and not self._values:
            return type(x)
        return x if isinstance(x, nn.Module) else super().read(x, name)


def modes(tensors: list[Tensor]) -> Hashable:
    switches = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch._C._is_any_autocast_enabled()
    return *switches, *(x.requires_grad for x in tensors)

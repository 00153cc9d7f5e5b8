"""Adaptive pooling with uneven windows, from operators that ONNX and XLA have."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class GatherPool2d(nn.Module):
    """Pools over exactly torch's windows, one axis after the other, at any input size.

    A fixed kernel and stride, the usual substitute, covers other windows and changes the result.
    """

    def __init__(self, output_size: tuple[int | None, int | None], maximum: bool) -> None:
        super().__init__()
        self.output_size = output_size
        self.maximum = maximum

    def extra_repr(self) -> str:
        return f"output_size={self.output_size}, maximum={self.maximum}"

    def forward(self, x: Tensor) -> Tensor:
        height, width = self.output_size
        if torch.jit.is_tracing():  # TorchScript has the operator, and a trace would freeze the indices
            pool = F.adaptive_max_pool2d if self.maximum else F.adaptive_avg_pool2d
            return pool(x, self.output_size)  # type: ignore[arg-type]
        return self._pool(self._pool(x, x.dim() - 1, width), x.dim() - 2, height)

    def _pool(self, x: Tensor, axis: int, count: int | None) -> Tensor:
        size = x.shape[axis]
        if count is None or count == size:
            return x
        windows = [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        longest = max(map(len, windows))
        # A short window repeats its last element: a maximum does not mind, and a sum masks it.
        index = [window[min(k, len(window) - 1)] for window in windows for k in range(longest)]
        gathered = x.index_select(axis, torch.tensor(index, device=x.device)).unflatten(axis, (count, longest))
        if self.maximum:
            return gathered.amax(axis + 1)
        trailing = (1,) * (x.dim() - 1 - axis)
        inside = torch.tensor([[k < len(window) for k in range(longest)] for window in windows], device=x.device)
        lengths = torch.tensor([len(window) for window in windows], device=x.device, dtype=x.dtype)
        shares = gathered / lengths.view(count, 1, *trailing)  # before the sum, which could overflow in fp16
        return torch.where(inside.view(count, longest, *trailing), shares, 0).sum(axis + 1)

"""The buffers of a plan on a GPU. They come from torch's allocator, which a capture turns into fixed addresses."""

from collections.abc import Collection

import torch
from torch import Tensor

from normopt.compiler.sizes import all_closed, closed
from normopt.compiler.views import Buffer, View


class Memory:
    """A buffer is made when it is first written."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._blocks: dict[Buffer, Tensor] = {}

    def start(self, view: View) -> Tensor:
        """Something that starts at the view's first element, for a kernel that has the strides."""
        return self.tensor(View(view.buffer, view.offset, (), (), view.dtype))

    def tensor(self, view: View) -> Tensor:
        block = view.buffer.data if view.buffer.data is not None else self._blocks.get(view.buffer)
        if block is None:
            block = self._blocks[view.buffer] = torch.empty(
                closed(view.buffer.size), dtype=torch.uint8, device=self.device
            )
        return view.over(block, _strides(view))

    def put(self, view: View, x: Tensor) -> None:
        """`x` is new, so it becomes the buffer where it has the view's layout."""
        is_new = view.buffer not in self._blocks and closed(view.buffer.size) <= x.untyped_storage().nbytes()
        if is_new and View.strided(view.buffer, int(x.storage_offset()), x.shape, x.stride(), x.dtype) == view:
            self._blocks[view.buffer] = x.as_strided([closed(view.buffer.size) // x.itemsize], [1], 0)
        else:
            self.tensor(view).copy_(x)

    def free(self, buffers: Collection[Buffer]) -> None:
        for buffer in buffers:
            self._blocks.pop(buffer, None)


def _strides(view: View) -> list[int]:
    """torch tells a tensor's layout by the strides of its axes of size 1 too, which a View does not keep."""
    shape, strides = all_closed(view.shape), list(all_closed(view.strides))
    whole = max((size * stride for size, stride in zip(shape, strides, strict=True)), default=0) or 1
    for axis in reversed(range(len(strides))):
        if shape[axis] == 1:
            after = shape[axis + 1] * strides[axis + 1] if axis + 1 < len(strides) else 1
            strides[axis] = after if axis else whole
    return strides

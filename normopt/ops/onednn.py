"""Convolution on a weight that is packed for oneDNN. This is the only place that uses torch's private operators."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normopt.kernels import Unsupported
from normopt.ops import seals
from normopt.ops.activations import TABLE, activate
from normopt.ops.backend import Engine
from normopt.ops.native.guards import check_inference
from normopt.ops.padding import pad_same

_EPILOGUES: dict[str | None, tuple[str, list[float], str]] = {None: ("none", [], "")}
_EPILOGUES |= {name: (act.onednn[0], [], act.onednn[1]) for name, act in TABLE.items() if act.onednn}


@functools.cache
def onednn_works() -> bool:
    """Whether this torch has the private operators, with the signatures and results that are expected here."""
    x = torch.linspace(-1, 1, 200, dtype=torch.float32, device="cpu").view(1, 8, 5, 5)
    weight = torch.linspace(-1, 2, 576, dtype=torch.float32, device="cpu").view(8, 8, 3, 3)
    x = x.contiguous(memory_format=torch.channels_last)
    geometry = [1, 1], [1, 1], [1, 1], 1
    try:
        packed = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, list(x.shape))
        y = torch.ops.mkldnn._convolution_pointwise.default(x, packed, None, *geometry, *_EPILOGUES["silu"])
    except (AttributeError, RuntimeError):
        return False
    return torch.allclose(y, F.silu(F.conv2d(x, weight, padding=1)), atol=1e-4)


class OneDnnConvolver(Engine):
    """Keeps a weight packed for each of the last few input shapes, until it sees a change as `Convolver` does.

    oneDNN chooses the layout by shape, and given another it reorders on every call, more slowly than from scratch.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._packs: dict[tuple[Any, ...], Tensor] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return OneDnnConvolver, (self.capacity,)  # oneDNN's tensors cannot be copied

    def run(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        geometry: tuple[Any, ...],
        residual: Tensor | None,
        act: str | None,
    ) -> Tensor:
        """`act(conv2d(x) + residual)`."""
        stride, padding, dilation, groups = geometry
        check_inference(x, weight, bias, residual)
        if not _servable(x, weight, bias, residual) or x.shape[1] != weight.shape[1] * groups:
            raise Unsupported("oneDNN takes batches of plain float32 images on the CPU")
        if padding is None:
            x, padding = pad_same(x, list(weight.shape[2:]), list(stride), list(dilation))
        key = seals.contents(weight), x.shape, *padding, *stride, *dilation, torch.get_num_threads()
        if (packed := self._packs.get(key)) is None:
            reorder = torch.ops.mkldnn._reorder_convolution_weight
            packed = reorder(weight.detach(), padding, stride, dilation, groups, list(x.shape))
            # A new dict, as other threads may read the old.
            self._packs = dict([*self._packs.items(), (key, packed)][-self.capacity :])
        fused = residual is None and act in _EPILOGUES
        y = torch.ops.mkldnn._convolution_pointwise.default(
            x, packed, bias, padding, stride, dilation, groups, *_EPILOGUES[act if fused else None]
        )
        if residual is not None:
            y = y.add_(residual) if residual.shape == y.shape else y + residual
        return y if fused else y.relu_() if act == "relu" else activate(y, act)


def _servable(x: Tensor, weight: Tensor, *others: Tensor | None) -> bool:
    if type(x) is not Tensor:
        return False
    tensors = [tensor for tensor in (x, weight, *others) if tensor is not None]
    return (
        all(tensor.is_cpu and tensor.dtype is torch.float32 for tensor in tensors)
        and x.dim() == 4
        and x.numel() * weight.numel() > 0
        and seals.is_plain(weight)
        and onednn_works()
    )

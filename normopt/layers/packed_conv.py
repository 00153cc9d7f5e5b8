"""A convolution whose weight is packed for oneDNN once, instead of on every call.

This is the only place that uses torch's private oneDNN operators.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normopt.layers.activation import activate
from normopt.layers.same_conv import pad_same

# Each activation as oneDNN's post-op: its name, scalars and algorithm.
_EPILOGUES: dict[str | None, tuple[str, list[float], str]] = {
    None: ("none", [], ""),
    "relu": ("relu", [], ""),
    "relu6": ("hardtanh", [0.0, 6.0], ""),
    "silu": ("swish", [], ""),
    "gelu": ("gelu", [], "none"),
    "hardswish": ("hardswish", [], ""),
}


@functools.cache
def onednn_works() -> bool:
    """Whether this torch has the private operators, with the signatures and results that are expected here."""
    x = torch.linspace(-1, 1, 200, dtype=torch.float32, device="cpu").view(1, 8, 5, 5)
    weight = torch.linspace(-1, 2, 288, dtype=torch.float32, device="cpu").view(4, 8, 3, 3)
    try:
        packed = torch.ops.mkldnn._reorder_convolution_weight(weight, [1, 1], [1, 1], [1, 1], 1, list(x.shape))
        y = torch.ops.mkldnn._convolution_pointwise(x, packed, None, [1, 1], [1, 1], [1, 1], 1, "relu", [], "")
    except (AttributeError, RuntimeError):
        return False
    return torch.allclose(y, F.conv2d(x, weight, padding=1).relu(), atol=1e-4)


class _Packs:
    """A weight packed for each of the last few input shapes.

    oneDNN chooses the layout by shape, and given another it reorders on every call, more slowly than from scratch.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.entries: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _Packs, (self.capacity,)  # oneDNN's tensors cannot be copied

    def add(self, key: tuple[Any, ...], packed: Tensor, weight: Tensor) -> None:
        """Holding the weight keeps its address, which is in the key, from being reused."""
        entries = [*self.entries.items(), (key, (packed, weight.detach()))]
        self.entries = dict(entries[-self.capacity :])  # a new dict, as other threads may be reading the old one


class PackedConv2d(nn.Conv2d):
    """An `nn.Conv2d` followed by an optional activation, which returns channels_last tensors.

    `weight` stays the source of truth. It is packed at the first call with each shape, and again after any change
    that torch counts, which an edit through `.data` is not. With gradients, autocast, tracing, another device or
    another dtype, the layer runs as a plain convolution.
    """

    def __init__(self, source: nn.Conv2d, same_pad: bool, act: str | None, shapes: int) -> None:
        geometry = {name: getattr(source, name) for name in ("kernel_size", "stride", "padding", "dilation", "groups")}
        super().__init__(source.in_channels, source.out_channels, **geometry, device="meta")
        self.weight, self.bias = source.weight, source.bias
        self.same_pad = same_pad
        self.act = act
        self._packs = _Packs(shapes)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, same_pad={self.same_pad}, act={self.act}"

    def forward(self, x: Tensor) -> Tensor:
        padding: list[int] = list(self.padding)  # type: ignore[arg-type]
        if self.same_pad:
            x, padding = pad_same(x, list(self.kernel_size), list(self.stride), list(self.dilation))
        if not torch.jit.is_scripting():
            fused = self._run_packed(x, padding)
            if fused is not None:
                return fused
        y = F.conv2d(x, self.weight, self.bias, self.stride, padding, self.dilation, self.groups)
        return activate(y, self.act)

    @torch.jit.unused
    def _run_packed(self, x: Tensor, padding: list[int]) -> Tensor | None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch.overrides.has_torch_function_unary(x):
            return None
        weight, bias = self._parameters["weight"], self._parameters["bias"]
        assert weight is not None
        if (
            not (x.is_cpu and weight.is_cpu and x.dtype is weight.dtype is torch.float32)
            or x.dim() != 4
            or x.shape[1] != self.in_channels
            or x.numel() == 0
            or weight.is_inference()  # it has no version counter to show a change
            or type(x) is not Tensor
            or torch.is_autocast_enabled("cpu")
            or (torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in (x, weight, bias)))
            or not onednn_works()
        ):
            return None
        key = weight.data_ptr(), weight._version, x.shape, torch.get_num_threads()
        if entry := self._packs.entries.get(key):
            packed = entry[0]
        else:
            packed = torch.ops.mkldnn._reorder_convolution_weight(
                weight.detach(), padding, self.stride, self.dilation, self.groups, list(x.shape)
            )
            self._packs.add(key, packed, weight)
        return torch.ops.mkldnn._convolution_pointwise.default(
            x, packed, bias, padding, self.stride, self.dilation, self.groups, *_EPILOGUES[self.act]
        )

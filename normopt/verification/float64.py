"""Run a model in float64 without the time and memory that torch takes for it."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from normopt.graph import code
from normopt.graph.modules import cast, duplicate, user_hooks

_LARGE = 1 << 16  # elements
_UNFOLDED = 1 << 23  # bytes
_CONVOLUTIONS = [kind._conv_forward for kind in (nn.Conv1d, nn.Conv2d, nn.Conv3d)]
_WAYS_TO_A_WEIGHT = {"weight", "data", "parameters", "named_parameters", "_parameters", "state_dict", "getattr"}


class _Widening(dict[str, Any]):
    """A module's parameters, each of which becomes float64 as it is read."""

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        return None if parameter is None else nn.Parameter(parameter.double(), requires_grad=False)

    def items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        return ((name, self[name]) for name in self)


class _Depthwise(nn.Conv2d):
    """In float64 torch convolves one group after another. This takes one tap after another, for all of them."""

    def _conv_forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding: Any = self.padding
        padded = F.pad(x, [padding[1], padding[1], padding[0], padding[0]])
        for size, stride, dilation in zip(weight.shape[2:], self.stride, self.dilation, strict=True):
            padded = padded.unfold(-2, (size - 1) * dilation + 1, stride)[..., ::dilation]
        y = padded.new_zeros(padded.shape[:-2])
        for row in range(weight.shape[2]):
            for column in range(weight.shape[3]):
                y.addcmul_(padded[..., row, column], weight[:, :, row, column, None])
        return y if bias is None else y.add_(bias[:, None, None])


def _in_tiles(layer: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In float64 torch unfolds the whole input first: 81 times its size for a 9x9 filter. This unfolds a tile."""
    rank = weight.dim() - 2
    is_plain = type(x) is Tensor and x.is_cpu and x.dim() == rank + 2 and not isinstance(layer.padding, str)
    if not is_plain or x.nbytes * weight[0, 0].numel() <= _UNFOLDED * layer.groups or torch.is_grad_enabled():
        return type(layer)._conv_forward(layer, x, weight, bias)
    mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
    x = F.pad(x, [n for n in reversed(layer.padding) for _ in range(2)], mode) if any(layer.padding) else x
    reach = [(size - 1) * gap + 1 for size, gap in zip(weight.shape[2:], layer.dilation, strict=True)]
    sizes = [(n - taps) // step + 1 for n, taps, step in zip(x.shape[2:], reach, layer.stride, strict=True)]
    tile = list(sizes)
    while max(tile) > 1 and math.prod(tile) * weight[0].numel() * x.itemsize > _UNFOLDED:
        tile[tile.index(max(tile))] = -(-max(tile) // 2)
    y, convolve = x.new_empty(len(x), len(weight), *sizes), getattr(F, f"conv{rank}d")
    for item, *corner in itertools.product(range(len(x)), *map(range, [0] * rank, sizes, tile)):
        source, target = x[item : item + 1], y[item : item + 1]
        for axis, (start, size, step, taps) in enumerate(zip(corner, tile, layer.stride, reach, strict=True), 2):
            target = target.narrow(axis, start, count := min(size, y.shape[axis] - start))
            source = source.narrow(axis, start * step, (count - 1) * step + taps)
        target.copy_(convolve(source, weight, bias, layer.stride, 0, layer.dilation, layer.groups))
    return y


def in_float64(model: nn.Module) -> nn.Module:
    """A copy for inference."""
    twin = _widened(model)
    if any("forward" in vars(module) for module in twin.modules()):  # as by guards, which would notice a patch
        return twin
    for module in twin.modules():
        if getattr(type(module), "_conv_forward", None) in _CONVOLUTIONS and "_conv_forward" not in vars(module):
            vars(module)["_conv_forward"] = functools.partial(_in_tiles, module)
    return twin


def _widened(model: nn.Module) -> nn.Module:
    """Where no code can write to the large weights, it shares them with `model`."""
    if not all(map(_leaves_weights_alone, model.modules())):
        return cast(duplicate(model), torch.float64)
    twin = duplicate(model, share_tensors=True)
    large = {}
    for module in twin.modules():
        if type(module) is nn.Conv2d and _is_plain_depthwise(module):
            module.__class__ = _Depthwise
        elif isinstance(module, nn.Conv2d | nn.Linear) and any(p.numel() >= _LARGE for p in module.parameters(False)):
            large[module], module._parameters = module._parameters, {}
    twin, holders = duplicate(nn.ModuleList([twin, nn.ModuleList(large)]))
    cast(twin, torch.float64)
    for module, parameters in zip(holders.children(), large.values(), strict=True):
        module._parameters = _Widening(parameters)
    return twin


def _leaves_weights_alone(module: nn.Module) -> bool:
    """Whether it is a library's layer, or its code never mentions a weight."""
    if user_hooks(module) or "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule | fx.GraphModule):
        return False
    own = code.own_methods(module).values()
    return not any(names & _WAYS_TO_A_WEIGHT for method in own for names in code.names_used(method))


def _is_plain_depthwise(conv: nn.Conv2d) -> bool:
    depthwise = conv.groups == conv.in_channels == conv.out_channels > 1
    return depthwise and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)

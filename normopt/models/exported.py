"""Give a module from torch.export its layers back. The passes work on layers, and it has only ATen operators."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx, nn

from normopt.graph.modules import duplicate

_aten = torch.ops.aten


def _convolution(kind: Any) -> Callable[..., nn.Module]:
    def make(weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, dilation: Any, groups: int) -> nn.Module:
        axes = weight.dim() - 2
        sizes = [x if isinstance(x, str) else tuple(x) * (axes // len(x)) for x in (stride, padding, dilation)]
        return kind(weight.shape[1] * groups, len(weight), weight.shape[2:], *sizes, groups, bias is not None)

    return make


def _linear(weight: Tensor, bias: Tensor | None) -> nn.Module | None:
    return nn.Linear(weight.shape[1], len(weight), bias is not None) if weight.dim() == 2 else None


def _batch_norm(rank: int, running_mean: Tensor | None, training: bool, eps: float, **tensors: Any) -> nn.Module | None:
    if training or running_mean is None or (tensors["weight"] is None) != (tensors["bias"] is None):
        return None
    kind = {4: nn.BatchNorm2d, 5: nn.BatchNorm3d}.get(rank, nn.BatchNorm1d)
    return kind(len(running_mean), eps, affine=tensors["weight"] is not None)


_LAYERS: dict[Any, Any] = {
    **{op: _convolution(nn.Conv1d) for op in (_aten.conv1d.default, _aten.conv1d.padding)},
    **{op: _convolution(nn.Conv2d) for op in (_aten.conv2d.default, _aten.conv2d.padding)},
    **{op: _convolution(nn.Conv3d) for op in (_aten.conv3d.default, _aten.conv3d.padding)},
    _aten.linear.default: _linear,
    _aten.batch_norm.default: _batch_norm,
}


def is_exported(model: nn.Module) -> bool:
    return isinstance(model, fx.GraphModule) and any(
        isinstance(node.target, torch._ops.OpOverload) for node in model.graph.nodes
    )


def with_layers(model: nn.Module) -> nn.Module:
    """A copy in which each such operator is a layer again, where its tensors are those of one. The keys stay."""
    twin: Any = duplicate(model)
    if not is_exported(twin):
        return twin
    for node in [node for node in twin.graph.nodes if node.op == "call_function" and node.target in _LAYERS]:
        names = [argument.name for argument in node.target._schema.arguments]
        given = {argument.name: argument.default_value for argument in node.target._schema.arguments}
        given |= dict(zip(names, node.args, strict=False)) | node.kwargs
        x = given.pop(names[0])
        nodes = {name: value for name, value in given.items() if isinstance(value, fx.Node)}
        paths = {str(value.target).rpartition(".")[0] for value in nodes.values()}
        own = all(value.op == "get_attr" and str(value.target).endswith(f".{name}") for name, value in nodes.items())
        if not own or len(paths) != 1 or type(old := twin.get_submodule(path := paths.pop())) is not nn.Module:
            continue
        given |= {name: getattr(old, name) for name in nodes}
        if node.target is _aten.batch_norm.default:
            given["rank"] = node.meta["val"].dim()
        with torch.device("meta"):
            layer = _LAYERS[node.target](**given)
        if layer is None or layer.state_dict().keys() != old.state_dict().keys():
            continue
        layer.load_state_dict(old.state_dict(keep_vars=True), assign=True)
        twin.set_submodule(path, layer.eval())
        node.op, node.target, node.args, node.kwargs = "call_module", path, (x,), {}
    for node in twin.graph.find_nodes(op="get_attr"):
        if not node.users:
            twin.graph.erase_node(node)
    twin.recompile()
    return twin

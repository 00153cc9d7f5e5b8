"""Stand-ins for the ops of a captured program that torch's ONNX exporter refuses, or is slow on."""

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from normopt.formats.onnx import resizing
from normopt.ops.activations import ACTIVATIONS

_aten = torch.ops.aten
# The exporter makes these out of place too, but with a dynamic batch it spends most of its time on that.
_OUT_OF_PLACE = {
    **{
        getattr(_aten, f"{name}_").default: getattr(_aten, name).default
        for name in (*ACTIVATIONS, "hardtanh", "hardsigmoid", "leaky_relu", "mish", "sigmoid")
        if hasattr(_aten, name)
    },
    _aten.add_.Tensor: _aten.add.Tensor,
    _aten.mul_.Tensor: _aten.mul.Tensor,
}
# Schemas cannot tell which ops return new memory: dropout's promises that, and returns its input in eval mode.
_FRESH = {_aten.conv2d.default, _aten.linear.default, _aten.batch_norm.default, *_OUT_OF_PLACE.values()}


@contextlib.contextmanager
def stand_ins(module: torch.fx.GraphModule) -> Iterator[None]:
    """In force for the length of the block. The exporter traces the graph again, so any function will do."""
    before = {}
    for node in module.graph.nodes:
        if other := _stand_in(node):
            before[node], node.target = node.target, other
    module.recompile()
    try:
        yield
    finally:
        for node, target in before.items():
            node.target = target
        module.recompile()


def _stand_in(node: Any) -> Callable[..., Any] | None:
    if node.target in _OUT_OF_PLACE and _writes_unseen(node):
        return _OUT_OF_PLACE[node.target]
    if node.target is _aten.scaled_dot_product_attention.default and node.meta["val"].dim() != 4:
        return _attention_in_4d
    if node.target in _POOLS and _is_beyond_the_exporter(node):
        return _POOLS[node.target]
    if node.target is _aten.roll.default and len(node.args) > 2 and node.args[2] and _is_open(node):
        return _roll
    if node.target is _aten.chunk.default and not isinstance(node.args[0].meta["val"].shape[(*node.args, 0)[2]], int):
        return lambda x, chunks, axis=0: _chunk(x, chunks, axis, len(node.meta["val"]))
    if resize := resizing.stand_in(node):
        return lambda *args: resize(*args)  # a graph's code calls its targets by their names
    return None


def _is_open(node: Any) -> bool:
    sizes = [node.meta["val"].shape[axis] for axis in node.args[2]]
    return not all(isinstance(number, int) for number in (*node.args[1], *sizes))


def _roll(x: Tensor, shifts: list[Any], axes: list[int]) -> Tensor:
    """The exporter settles the direction, and the number of whole turns, when it writes the file."""
    for shift, axis in zip(shifts, axes, strict=True):
        size = x.shape[axis]
        rows = torch.arange(size) + -shift % size
        x = x.index_select(axis, torch.where(rows < size, rows, rows - size))
    return x


def _chunk(x: Tensor, chunks: int, axis: int, count: int) -> list[Tensor]:
    """The exporter's sequence of open length cannot be tidied."""
    each = (x.shape[axis] + chunks - 1) // chunks
    return [_aten.slice.Tensor(x, axis, n * each, (n + 1) * each if n + 1 < count else None) for n in range(count)]


def _writes_unseen(node: Any) -> bool:
    """Whether the written tensor has memory of its own and no other reader, and the write casts nothing."""
    dtypes = {value.dtype for x in node.all_input_nodes if isinstance(value := x.meta.get("val"), Tensor)}
    return node.args[0].target in _FRESH and len(node.args[0].users) == 1 and len(dtypes) == 1


def _attention_in_4d(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """The exporter takes (batch, heads, tokens, channels) only. Windowed attention has more axes."""
    outer = query.shape[:-3] or (1,)

    def merged(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        x = x[(None,) * (len(outer) + 3 - x.dim())]
        return x.expand(*outer, *x.shape[-3:]).flatten(0, -4)

    options = {name: merged(option) for name, option in kwargs.items()}
    result = _aten.scaled_dot_product_attention.default(*map(merged, (query, key, value, *args)), **options)
    return result.reshape(*query.shape[:-1], value.shape[-1])


def _is_beyond_the_exporter(node: Any) -> bool:
    """It has no adaptive max pooling, and averages over fixed axes only."""
    sizes = node.args[0].meta["val"].shape[-len(node.args[1]) :]
    takes_indices = any(user.args[1:] == (1,) and user.target is operator.getitem and user.users for user in node.users)
    return not takes_indices and (_POOLS[node.target] is _max_pool or not all(isinstance(n, int) for n in sizes))


def _windows(x: Tensor, axis: int, count: int) -> tuple[Tensor, Tensor]:
    """`x` with `axis` split into (window, place in it), and which places are inside. Short windows repeat their end."""
    size = x.shape[axis]
    edges = torch.arange(count + 1, device=x.device) * size
    starts, ends = edges[:-1, None] // count, (edges[1:, None] + count - 1) // count
    places = starts + torch.arange((size + count - 1) // count + 1, device=x.device)
    trailing: Any = (None,) * (x.dim() - 1 - axis)
    before: Any = (slice(None),) * axis
    inside = (places < ends)[(..., *trailing)]
    return x[(*before, torch.minimum(places, ends - 1))], inside


def _average_pool(x: Tensor, counts: list[int]) -> Tensor:
    """The exporter's adaptive pooling has a fixed kernel, which is right for one size only."""
    if all(isinstance(count, int) and count == 1 for count in counts):
        return x.mean(list(range(-len(counts), 0)), keepdim=True)
    for axis, count in enumerate(counts, x.dim() - len(counts)):
        gathered, inside = _windows(x, axis, count)
        x = torch.where(inside, gathered / inside.to(x.dtype).sum(1, keepdim=True), 0).sum(axis + 1)
    return x


def _max_pool(x: Tensor, counts: list[int]) -> tuple[Tensor, None]:
    axes = list(zip(x.shape[-len(counts) :], counts, strict=True))
    if all(isinstance(size, int) and isinstance(count, int) and size % count == 0 for size, count in axes):
        return getattr(torch, f"max_pool{len(axes)}d")(x, [size // count for size, count in axes]), None
    for axis, count in enumerate(counts, x.dim() - len(counts)):
        x = _windows(x, axis, count)[0].amax(axis + 1)
    return x, None


_POOLS = {
    getattr(_aten, f"adaptive_{kind}_pool{rank}d").default: pool
    for rank in (1, 2, 3)
    for kind, pool in (("avg", _average_pool), ("max", _max_pool))
}

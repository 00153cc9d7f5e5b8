"""Operators as simpler ones: those that no kernel takes, and those whose own decomposition would fix an open size.

Each takes ATen's arguments, as tensors and numbers, and may return NotImplemented.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normopt.compiler.tracing.numbers import example_of, is_open, quotient
from normopt.compiler.tracing.tensors import Traced

aten = torch.ops.aten
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}


def _decomposes(*operators: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        DECOMPOSITIONS.update(dict.fromkeys(operators, function))
        return function

    return register


def _broadcast(*shapes: Sequence[Any]) -> list[Any]:
    """torch's own would ask whether each size is 1. What is expanded to this shape is checked then."""
    along = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return [max(sizes, key=lambda size: (example_of(size) != 1, is_open(size))) for sizes in along][::-1]


@_decomposes(aten.broadcast_tensors.default)
def _broadcast_tensors(tensors: list[Tensor]) -> list[Tensor]:
    return [x.expand(_broadcast(*(y.shape for y in tensors))) for x in tensors]


@_decomposes(aten.linear.default)
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.dim() != 2 or (bias is not None and bias.dim() != 1):
        return NotImplemented
    rows = x.reshape(-1, x.shape[-1])
    y = torch.mm(rows, weight.t()) if bias is None else torch.addmm(bias, rows, weight.t())
    return y.view(*x.shape[:-1], weight.shape[0])


@_decomposes(aten.matmul.default)
def _matmul(a: Tensor, b: Tensor) -> Any:
    if a.dim() == 1 or b.dim() == 1:
        y = _matmul(a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b)
        y = y.squeeze(-2) if a.dim() == 1 else y
        return y.squeeze(-1) if b.dim() == 1 else y
    if b.dim() == 2:
        return _linear(a, b.t())
    batch = _broadcast(a.shape[:-2], b.shape[:-2])
    a, b = (x.expand(*batch, *x.shape[-2:]).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b))
    return torch.bmm(a, b).view(*batch, a.shape[-2], b.shape[-1])


@_decomposes(aten.adaptive_avg_pool2d.default)
def _adaptive_pool(x: Tensor, size: list[Any]) -> Tensor:
    if all(isinstance(side, int) and side == 1 for side in size):
        return x.mean((-2, -1), keepdim=True)
    return aten._adaptive_avg_pool2d(x, size)  # type: ignore[no-any-return]


def _resize(operator: Any) -> Callable[..., Any]:
    def resize(x: Tensor, size: Any, *arguments: Any) -> Any:
        *corners, scales = arguments
        size = size or [torch.sym_int(side * scale) for side, scale in zip(x.shape[2:], scales, strict=True)]
        return operator.default(x, size, *corners, *(scales or ()))

    return resize


_RESIZES = aten.upsample_nearest2d, aten._upsample_nearest_exact2d, aten.upsample_bilinear2d, aten.upsample_bicubic2d
DECOMPOSITIONS |= {x.vec: _resize(x) for x in (*_RESIZES, aten._upsample_bilinear2d_aa, aten._upsample_bicubic2d_aa)}


@_decomposes(aten.instance_norm.default)
def _instance_norm(
    x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, own: bool, _: Any, eps: float, *__: Any
) -> Any:
    if not own and mean is not None and variance is not None:
        return torch.batch_norm(x, weight, bias, mean, variance, False, 0.0, eps, False)
    if not own or mean is not None or variance is not None:
        return NotImplemented
    return torch.group_norm(x, x.shape[1], weight, bias, eps)


@_decomposes(aten.group_norm.default)
def _group_norm(x: Any, groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any) -> Any:
    """To tell the layout of an image in channels_last, torch's own would ask whether each size is 1."""
    if not isinstance(x, Traced) or x.view_.order() != [0, 2, 3, 1] or x.shape[1] % groups:
        return NotImplemented
    if any(vector is not None and vector.shape != x.shape[1:2] for vector in (weight, bias)):
        return NotImplemented
    x = aten.contiguous(x, memory_format=torch.channels_last)
    weight, bias = (None if vector is None else vector.contiguous() for vector in (weight, bias))
    return aten.native_group_norm(x, weight, bias, *x.shape[:2], x.shape[2] * x.shape[3], groups, eps)[0]


@_decomposes(aten.to.dtype_layout, aten.to.dtype)
def _to(x: Any, *args: Any, memory_format: Any = None, **keywords: Any) -> Any:
    """torch's own would ask whether the batch is 1, which makes no difference to its answer."""
    is_batch = isinstance(x, Traced) and x.dim() == 4 and is_open(x.shape[0]) and x.view_.covers()
    if memory_format is None or not is_batch or x.view_.order() != [0, 2, 3, 1]:
        return NotImplemented
    first = x[:1]
    y = (aten.to.dtype if args else aten.to.dtype_layout)(first, *args, memory_format=memory_format, **keywords)
    return x if y is first else aten._to_copy(x, dtype=y.dtype, device=y.device, memory_format=memory_format)


def _global_pool(reduce: Any, x: Any = None, kernel_size: Any = None, *others: Any, **keywords: Any) -> Any:
    sides = list(kernel_size) if isinstance(kernel_size, Sequence) else [kernel_size] * 2
    if not isinstance(x, Traced) or x.dim() != 4 or not x.is_floating_point() or not any(map(is_open, sides)):
        return NotImplemented
    # With one window, the stride makes no difference. `F.max_pool2d` hands on its defaults.
    stride = others[0] if others else keywords.get("stride")
    plain = {"padding": 0, "dilation": 1, "ceil_mode": False, "return_indices": False, "stride": stride}
    if others[1:] or stride not in (None, 1) or not all(plain.get(name, ...) == y for name, y in keywords.items()):
        return NotImplemented
    return reduce(x, (2, 3), True) if sides == list(x.shape[2:]) else NotImplemented


# torch's functions that fix a size before any operator is called, as in `F.avg_pool2d(x, x.shape[2:])`.
SHORTCUTS: dict[Any, Callable[..., Any]] = {
    F.avg_pool2d: functools.partial(_global_pool, torch.mean),
    F.max_pool2d: functools.partial(_global_pool, torch.amax),
}


@_decomposes(aten.mv.default)
def _matrix_times_vector(a: Tensor, b: Tensor) -> Any:
    return _matmul(a, b) if (a.dim(), b.dim()) == (2, 1) else NotImplemented


@_decomposes(aten.norm.ScalarOpt_dim)
def _norm(x: Tensor, order: Any, dim: list[int], keepdim: bool = False) -> Any:
    return torch.linalg.vector_norm(x, 2 if order is None else order, dim or None, keepdim)


@_decomposes(aten.aminmax.default)
def _aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    return x.amin(() if dim is None else dim, keepdim), x.amax(() if dim is None else dim, keepdim)


@_decomposes(aten.index_put_.default)
def _index_put(x: Tensor, indices: list[Any], value: Tensor, accumulate: bool = False) -> Any:
    """As in `x[x > 1] = 0`."""
    mask = indices[0] if len(indices) == 1 and not accumulate and not value.dim() and value.dtype == x.dtype else None
    if mask is None or mask.dtype is not torch.bool or mask.shape != x.shape[: mask.dim()]:
        return NotImplemented
    return x.masked_fill_(mask[(..., *[None] * (x.dim() - mask.dim()))], value)


@_decomposes(aten.repeat.default)
def _repeat(x: Tensor, repeats: list[Any]) -> Tensor:
    shape = [*[1] * (len(repeats) - x.dim()), *x.shape]
    x = x.view([size for side in shape for size in (1, side)])
    x = x.expand([size for pair in zip(repeats, shape, strict=True) for size in pair])
    return x.clone(memory_format=torch.contiguous_format).view(
        [n * side for n, side in zip(repeats, shape, strict=True)]
    )


@_decomposes(aten.repeat_interleave.self_int)
def _repeat_interleave(x: Tensor, repeats: Any, dim: int | None = None, *, output_size: Any = None) -> Any:
    if output_size is not None:
        return NotImplemented
    x, dim = (x.reshape(-1), 0) if dim is None else (x, dim % x.dim())
    before, after = x.shape[: dim + 1], x.shape[dim + 1 :]
    x = x.unsqueeze(dim + 1).expand(*before, repeats, *after).clone(memory_format=torch.contiguous_format)
    return x.view(*before[:-1], before[-1] * repeats, *after)


@_decomposes(aten.meshgrid.default, aten.meshgrid.indexing)
def _meshgrid(tensors: list[Tensor], *, indexing: str = "ij") -> Any:
    if indexing not in ("ij", "xy") or any(x.dim() != 1 or x.dtype != tensors[0].dtype for x in tensors):
        return NotImplemented
    shape = [x.shape[0] for x in tensors]
    grids = [x.view(-1, *[1] * (len(shape) - 1 - n)).expand(shape) for n, x in enumerate(tensors)]
    return [x.transpose(0, 1) for x in grids] if indexing == "xy" and len(shape) > 1 else grids


@_decomposes(aten.pad.default)
def _pad(x: Tensor, pad: list[Any], mode: str = "constant", value: Any = None) -> Any:
    """torch's circular padding copies within one buffer."""
    if mode != "circular" or value or x.dim() - len(pad) // 2 not in (1, 2) or not pad or min(pad) < 0:
        return NotImplemented
    for axis, before, after in zip(itertools.count(-1, -1), pad[::2], pad[1::2]):
        size = x.shape[axis]
        ends = x.split([size - before, before], axis)[1], x.split([after, size - after], axis)[0]
        x = torch.cat([ends[0], x, ends[1]], axis)
    return x.contiguous()


@_decomposes(aten.glu.default)
def _glu(x: Tensor, dim: int = -1) -> Any:
    if x.dtype is not torch.float32:
        return NotImplemented
    values, gates = x.split([x.shape[dim] // 2] * 2, dim)
    return values * gates.sigmoid()


@_decomposes(aten.one_hot.default)
def _one_hot(x: Tensor, classes: Any = -1) -> Any:
    if classes == -1 or x.dtype is not torch.int64:
        return NotImplemented
    every = torch.arange(classes, device=x.device)
    # Looking a class up finds out whether there is one.
    return (every.index_select(0, x.reshape(-1)).view(*x.shape, 1) == every).long()


@_decomposes(aten.index.Tensor)
def _index(x: Tensor, indices: list[Tensor | None]) -> Any:
    """A mask becomes the indices at which it is set. The tracer refuses that for one that depends on the input."""
    plain: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            plain.append(index)
        elif index.dim() and index.shape == x.shape[len(plain) : len(plain) + index.dim()]:
            plain += index.nonzero().unbind(1)
        else:
            raise IndexError("the mask does not have the shape of what it indexes")
    is_same = len(plain) == len(indices) and all(a is b for a, b in zip(plain, indices, strict=True))
    return NotImplemented if is_same else aten.index(x, plain)


def _blocks(x: Tensor, kernel: Sequence[int], dilation: Sequence[int], stride: Sequence[int]) -> Tensor:
    """A view of images as [..., rows of a block, its columns, blocks down, blocks across]."""
    for size, gap, step in zip(kernel, dilation, stride, strict=True):
        x = x.unfold(-2, (size - 1) * gap + 1, step)[..., ::gap]
    return x.movedim((-2, -1), (-4, -3))


@_decomposes(aten.im2col.default)
def _im2col(x: Tensor, kernel: list[int], dilation: list[int], padding: list[int], stride: list[int]) -> Tensor:
    x = aten.constant_pad_nd(x, [padding[1], padding[1], padding[0], padding[0]]) if any(padding) else x
    y = _blocks(x, kernel, dilation, stride).clone(memory_format=torch.contiguous_format)
    return y.view(*y.shape[:-5], math.prod(y.shape[-5:-2]), y.shape[-2] * y.shape[-1])


@_decomposes(aten.col2im.default)
def _col2im(
    x: Tensor, size: list[Any], kernel: list[int], dilation: list[int], padding: list[int], stride: list[int]
) -> Any:
    if x.dtype is not torch.float32:
        return NotImplemented
    sides = [side + 2 * margin for side, margin in zip(size, padding, strict=True)]
    y = x.new_zeros(*x.shape[:-2], x.shape[-2] // math.prod(kernel), *sides)
    places = _blocks(y, kernel, dilation, stride)
    x = x.unflatten(-1, places.shape[-2:]).unflatten(-3, places.shape[-5:-2])
    # As many taps at once as cannot meet in a pixel.
    down, across = ((step - 1) // gap + 1 for step, gap in zip(stride, dilation, strict=True))
    for row, column in itertools.product(range(0, kernel[0], down), range(0, kernel[1], across)):
        taps = ..., slice(row, row + down), slice(column, column + across), slice(None), slice(None)
        places[taps].add_(x[taps])
    inside = y.narrow(-2, padding[0], size[0]).narrow(-1, padding[1], size[1])
    return inside.clone(memory_format=torch.contiguous_format)


# On sequences, as on images of one row.


@_decomposes(aten.max_pool1d.default)
def _max_pool_1d(
    x: Tensor, kernel: Any, stride: Any = (), padding: Any = (0,), dilation: Any = (1,), *ceil: Any
) -> Any:
    geometry = [1, *kernel], [1, *(stride or kernel)], [0, *padding], [1, *dilation]
    return aten.max_pool2d(x.unsqueeze(-2), *geometry, *ceil).squeeze(-2)


def _on_a_row(operator: Any, widen: Callable[[list[Any]], list[Any]], scales: int = 0) -> Callable[..., Any]:
    def decomposed(x: Tensor, sizes: list[Any], *arguments: Any) -> Any:
        if x.dim() != 3 or x.dtype is not torch.float32:
            return NotImplemented
        flags, scale = arguments[:scales], arguments[scales:]
        return operator(x.unsqueeze(2), widen(sizes), *flags, *([None, *scale] if scale else ())).squeeze(2)

    return decomposed


DECOMPOSITIONS |= {
    aten.upsample_nearest1d.default: _on_a_row(aten.upsample_nearest2d.default, lambda size: [1, *size]),
    aten.upsample_linear1d.default: _on_a_row(aten.upsample_bilinear2d.default, lambda size: [1, *size], 1),
    aten.reflection_pad1d.default: _on_a_row(aten.reflection_pad2d, lambda pad: [*pad, 0, 0]),
    aten.replication_pad1d.default: _on_a_row(aten.replication_pad2d, lambda pad: [*pad, 0, 0]),
    **{x.vec: _resize(x) for x in (aten.upsample_nearest1d, aten.upsample_linear1d)},
}


def _as_tensor(number: Any) -> Any:
    """An open size, or the quotient of two, as a tensor of no dimensions."""
    if isinstance(number, torch.SymInt):
        return torch.arange(number, number + 1, device="cpu").view(())  # type: ignore[call-overload]
    if not isinstance(number, torch.SymFloat):
        return number
    top, bottom = map(_as_tensor, quotient(number))
    return torch.div(top, bottom) ** number.node.exponent


def _with_open_number(overload: Any) -> Callable[..., Any]:
    """As in `x / (height * width)`."""

    def decomposed(x: Any, number: Any, *args: Any, **keywords: Any) -> Any:
        tensors = [y for y in (x, number) if isinstance(y, Tensor)]
        # With other dtypes, a tensor would not be promoted as a number is.
        if len(tensors) != 1 or tensors[0].dtype not in (torch.float32, torch.int64):
            return NotImplemented
        if args or not (is_open(x) or is_open(number)):
            return NotImplemented
        return overload(_as_tensor(x), _as_tensor(number), **keywords)

    return decomposed


for _name in "add", "sub", "rsub", "mul", "div", "remainder", "eq", "ne", "lt", "le", "gt", "ge":
    for _packet in filter(None, (getattr(aten, _name), getattr(aten, f"{_name}_", None))):
        DECOMPOSITIONS |= dict.fromkeys((_packet.Tensor, _packet.Scalar), _with_open_number(_packet.Tensor))
DECOMPOSITIONS |= {x: _with_open_number(x) for x in (aten.floor_divide.default, aten.div.Tensor_mode)}
DECOMPOSITIONS[aten.floor_divide.Scalar] = DECOMPOSITIONS[aten.floor_divide.default]

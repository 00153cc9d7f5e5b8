"""Operators as simpler ones: those that no kernel takes, and those whose own decomposition would fix an open size.

Each takes ATen's arguments, as tensors and numbers, and may return NotImplemented.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normopt.compiler.modes import without_modes
from normopt.compiler.tracing.numbers import example_of, is_open, quotient
from normopt.compiler.tracing.tensors import Traced

aten = torch.ops.aten
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {}
_MOST_DIFFERENCES = 1 << 24  # that `cdist` may hold at once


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


@_decomposes(aten.adaptive_avg_pool2d.default, aten.adaptive_avg_pool3d.default)
def _adaptive_pool(x: Tensor, size: list[Any]) -> Any:
    if all(isinstance(side, int) and side == 1 for side in size):
        return x.mean(tuple(range(-len(size), 0)), keepdim=True)
    return (aten._adaptive_avg_pool2d if len(size) == 2 else aten._adaptive_avg_pool3d)(x, size)


def _resize(operator: Any) -> Callable[..., Any]:
    def resize(x: Tensor, size: Any, *arguments: Any) -> Any:
        *corners, scales = arguments
        size = size or [torch.sym_int(side * scale) for side, scale in zip(x.shape[2:], scales, strict=True)]
        return operator.default(x, size, *corners, *(scales or ()))

    return resize


_RESIZES = [aten.upsample_nearest2d, aten._upsample_nearest_exact2d, aten.upsample_bilinear2d, aten.upsample_bicubic2d]
_RESIZES += aten.upsample_nearest3d, aten._upsample_nearest_exact3d, aten.upsample_trilinear3d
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


@_decomposes(aten.mv.default)
def _matrix_times_vector(a: Tensor, b: Tensor) -> Any:
    return _matmul(a, b) if (a.dim(), b.dim()) == (2, 1) else NotImplemented


@_decomposes(aten.norm.ScalarOpt_dim)
def _norm(x: Tensor, order: Any, dim: list[int], keepdim: bool = False) -> Any:
    return torch.linalg.vector_norm(x, 2 if order is None else order, dim or None, keepdim)


@_decomposes(aten.aminmax.default)
def _aminmax(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Any:
    return x.amin(() if dim is None else dim, keepdim), x.amax(() if dim is None else dim, keepdim)


@_decomposes(aten.median.dim)
def _median(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    """The lower of the two in the middle; or the first NaN."""
    if x.dtype is not torch.float32 or not x.dim():
        return NotImplemented
    middle = [y.narrow(dim, (x.shape[dim] - 1) // 2, 1) for y in x.sort(dim=dim, stable=True)]
    largest = x.max(dim, True)
    found = [torch.where(largest[0].isnan(), *pair) for pair in zip(largest, middle, strict=True)]
    return tuple(y if keepdim else y.squeeze(dim) for y in found)


@_decomposes(aten.median.default)
def _median_of_all(x: Tensor) -> Any:
    return _median(x.reshape(-1), 0)[0] if x.dtype is torch.float32 and x.numel() else NotImplemented


@_decomposes(aten.cdist.default)
def _distances(a: Tensor, b: Tensor, p: float = 2.0, mode: int | None = None) -> Any:
    """For more than 25 rows torch multiplies matrices, which is less exact. A program does where it must."""
    if min(a.dim(), b.dim()) < 2 or not a.dtype is b.dtype is torch.float32 or p < 0 or a.shape[-1] != b.shape[-1]:
        return NotImplemented
    rows = sorted((a.shape[-2], b.shape[-2]), key=is_open)
    differences = math.prod(map(example_of, (*_broadcast(a.shape[:-2], b.shape[:-2]), *rows, a.shape[-1])))
    is_small = differences <= _MOST_DIFFERENCES
    if p == 2 and (mode == 1 or (not mode and any((not is_small or not is_open(n)) and n > 25 for n in rows))):
        squares = a.square().sum(-1, True) + b.square().sum(-1).unsqueeze(-2)
        return squares.add(a @ b.mT, alpha=-2).clamp_min(0).sqrt()
    return torch.linalg.vector_norm(a.unsqueeze(-2) - b.unsqueeze(-3), p, -1) if is_small else NotImplemented


@_decomposes(aten.count_nonzero.dim_IntList, aten.count_nonzero.default)
def _count_nonzero(x: Tensor, dim: Any = None) -> Tensor:
    return (x != 0).sum(dim)


@_decomposes(aten._is_all_true.default)
def _is_all_true(x: Tensor) -> Tensor:
    return x.reshape(-1).all()


@_decomposes(aten.nansum.default)
def _nansum(x: Tensor, *args: Any, **keywords: Any) -> Tensor:
    return x.masked_fill(x.isnan(), 0).sum(*args, **keywords)


@_decomposes(aten.linalg_cross.default)
def _cross(a: Tensor, b: Tensor, *, dim: int = -1) -> Any:
    if a.dim() != b.dim() or a.dtype != b.dtype or not a.shape[dim] == b.shape[dim] == 3:
        return NotImplemented
    u, v = a.unbind(dim), b.unbind(dim)
    return torch.stack([u[n - 2] * v[n - 1] - u[n - 1] * v[n - 2] for n in range(3)], dim)


@_decomposes(aten.rot90.default)
def _rot90(x: Tensor, turns: int = 1, dims: Sequence[int] = (0, 1)) -> Any:
    if len(dims) != 2 or turns % 4 == 0 or dims[0] % x.dim() == dims[1] % x.dim():
        return NotImplemented
    return x.flip(*dims) if turns % 4 == 2 else x.flip(dims[turns % 4 == 1]).transpose(*dims)


@_decomposes(aten.eye.default, aten.eye.m)
def _eye(rows: Any, columns: Any = None, *, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    down, across = (torch.arange(size, device=device) for size in (rows, rows if columns is None else columns))
    return (down[:, None] == across).to(dtype or torch.get_default_dtype())


@_decomposes(aten.gru_cell.default)
def _gru_cell(x: Tensor, hidden: Tensor, on_input: Tensor, on_state: Tensor, *biases: Any) -> Any:
    if not x.dim() == hidden.dim() == 2 or x.shape[0] != hidden.shape[0]:
        return NotImplemented
    input_bias, state_bias = (*biases, None, None)[:2]
    a, b = F.linear(x, on_input, input_bias).chunk(3, 1), F.linear(hidden, on_state, state_bias).chunk(3, 1)
    fresh = (a[2] + (a[0] + b[0]).sigmoid() * b[2]).tanh()
    return fresh + (a[1] + b[1]).sigmoid() * (hidden - fresh)


@_decomposes(aten.lstm_cell.default)
def _lstm_cell(x: Tensor, state: list[Tensor], on_input: Tensor, on_state: Tensor, *biases: Any) -> Any:
    if len(state) != 2 or x.dim() != 2 or any(y.shape != (x.shape[0], on_state.shape[1]) for y in state):
        return NotImplemented
    input_bias, state_bias = (*biases, None, None)[:2]
    gates = (F.linear(x, on_input, input_bias) + F.linear(state[0], on_state, state_bias)).chunk(4, 1)
    cell = gates[1].sigmoid() * state[1] + gates[0].sigmoid() * gates[2].tanh()
    return gates[3].sigmoid() * cell.tanh(), cell


@_decomposes(aten.take_along_dim.default)
def _take_along_dim(x: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    """torch's own would ask whether each size is 1."""
    if dim is None or x.dim() != indices.dim() or indices.dtype is not torch.int64:
        return NotImplemented
    axis = range(x.dim())[dim]
    others = _broadcast(*([*y.shape[:axis], *y.shape[axis + 1 :]] for y in (x, indices)))
    x, indices = (y.expand(*others[:axis], -1, *others[axis:]) for y in (x, indices))
    return x.gather(dim, torch.where(indices < 0, indices + x.shape[dim], indices) if _take_wraps() else indices)


@functools.cache
def _take_wraps() -> bool:
    """Whether this torch's `take_along_dim` takes a negative index."""
    with without_modes(), contextlib.suppress(RuntimeError, IndexError):
        return bool(torch.ones(1, device="cpu").take_along_dim(torch.tensor([-1], device="cpu"), 0))
    return False


@_decomposes(aten.index_put_.default)
def _index_put(x: Tensor, indices: list[Any], value: Tensor, accumulate: bool = False) -> Any:
    """As in `x[x > 1] = 0`, or `image[mask] = colour`."""
    *skipped, mask = indices
    if mask is None or mask.dtype is not torch.bool or any(index is not None for index in skipped):
        return NotImplemented
    rest = x.dim() - len(skipped) - mask.dim()
    if mask.shape != x.shape[len(skipped) : x.dim() - rest] or rest < 0 or value.dtype != x.dtype:
        return NotImplemented
    if accumulate or value.dim() > rest:
        return NotImplemented if isinstance(mask, Traced) else aten.index_put_(x, _plain(x, indices), value, accumulate)
    mask = mask[(..., *[None] * rest)]
    return x.copy_(torch.where(mask, value, x)) if value.dim() else x.masked_fill_(mask, value)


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


def _plain(x: Tensor, indices: list[Tensor | None]) -> list[Tensor | None]:
    """A mask becomes the indices at which it is set. The tracer refuses that for one that depends on the input."""
    plain: list[Tensor | None] = []
    for index in indices:
        if index is None or index.dtype not in (torch.bool, torch.uint8):
            plain.append(index)
        elif index.dim() and index.shape == x.shape[len(plain) : len(plain) + index.dim()]:
            plain += index.nonzero().unbind(1)
        else:
            raise IndexError("the mask does not have the shape of what it indexes")
    return plain


@_decomposes(aten.index.Tensor)
def _index(x: Tensor, indices: list[Tensor | None]) -> Any:
    plain = _plain(x, indices)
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


def as_tensor(number: Any) -> Any:
    """An open size, or the quotient of two, as a tensor of no dimensions."""
    if isinstance(number, torch.SymInt):
        return torch.arange(number, number + 1, device="cpu").view(())  # type: ignore[call-overload]
    if not isinstance(number, torch.SymFloat):
        return number
    top, bottom = map(as_tensor, quotient(number))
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
        return overload(as_tensor(x), as_tensor(number), **keywords)

    return decomposed


for _name in "add", "sub", "rsub", "mul", "div", "remainder", "eq", "ne", "lt", "le", "gt", "ge":
    for _packet in filter(None, (getattr(aten, _name), getattr(aten, f"{_name}_", None))):
        DECOMPOSITIONS |= dict.fromkeys((_packet.Tensor, _packet.Scalar), _with_open_number(_packet.Tensor))
DECOMPOSITIONS |= {x: _with_open_number(x) for x in (aten.floor_divide.default, aten.div.Tensor_mode)}
DECOMPOSITIONS[aten.floor_divide.Scalar] = DECOMPOSITIONS[aten.floor_divide.default]

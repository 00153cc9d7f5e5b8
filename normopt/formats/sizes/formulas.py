"""Shapes of results that hold at every size, where torch's own hold only near the example's."""

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

RECURRENT = [getattr(torch.ops.aten, name).input for name in ("lstm", "gru", "rnn_tanh", "rnn_relu")]
_NO_END = 2**62


@dataclass(frozen=True, eq=False)
class Shaped:
    """A tensor as it was when an operator saw it."""

    shape: tuple[Any, ...]
    dtype: torch.dtype


def described(tree: Any) -> Any:
    return tree_map_only(Tensor, lambda x: Shaped(tuple(x.shape), x.dtype), tree)


def sliced(
    varies: Callable[[Any], bool], x: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Tensor:
    """`x[:300]` has min(size, 300) rows. torch says the one or the other. `varies` tells if a test can go both ways."""
    size = x.shape[dim]

    def least(a: Any, b: Any) -> Any:
        if not varies(a <= b):
            return a if a <= b else b
        return torch.sym_min(a, b) if varies(a >= b) else b if a >= b else a

    def position(index: Any) -> Any:
        return -least(-index - size, 0) if index < 0 else least(index, size)

    first = 0 if start is None else position(start)
    last = size if end is None or (isinstance(end, int) and end > _NO_END) else position(end)
    shape, strides = list(x.shape), list(x.stride())
    shape[dim] = (step - 1 - least(first - last, 0)) // step
    offset = x.storage_offset() + first * strides[dim]
    strides[dim] *= step
    return x.as_strided(shape, strides, offset)


def viewed(holds: Callable[[Any], bool], x: Tensor, shape: list[Any]) -> Tensor | None:
    """For a contiguous tensor. torch matches the axes up one by one, which takes long on sizes that are formulas."""
    step = 1
    for size, stride in zip(x.shape[::-1], x.stride()[::-1], strict=True):
        if not (holds(size == 1) or holds(stride == step)):
            return None
        step = step * size
    old, new = list(x.shape), []
    for size in shape:  # what both sides have cancels out
        twin = next((n for n, other in enumerate(old) if _formula(other) == _formula(size)), None)
        new.append(size) if twin is None else old.pop(twin)
    missing = [n for n, size in enumerate(shape) if isinstance(size, int) and size == -1]
    if len(missing) > 1 or any(holds(size <= 0) for n, size in enumerate(shape) if n not in missing):
        return None
    total, known = math.prod(old), math.prod(size for size in new if not (isinstance(size, int) and size == -1))
    if not (total % known == 0 if missing else total == known) or not all(n > 0 for n in shape if _formula(n) != -1):
        return None
    shape = [total // known if n in missing else size for n, size in enumerate(shape)]
    strides = list(itertools.accumulate(shape[:0:-1], operator.mul, initial=1))[::-1]
    return x.as_strided(shape, strides[: len(shape)], x.storage_offset())


def _formula(size: Any) -> Any:
    return size.node.expr if isinstance(size, torch.SymInt) else size


def recurrent(x: Tensor, state: Any, _weights: Any, _biases: bool, _layers: int, *options: Any) -> tuple[Tensor, ...]:
    *_, both_ways, _ = options
    states = list(state) if isinstance(state, list | tuple) else [state]
    output = x.new_empty(*x.shape[:2], states[0].shape[2] * (2 if both_ways else 1))
    return output, *(part.new_empty(part.shape) for part in states)


def _pooled(size: Any, kernel: int, before: int, after: int, stride: int, dilation: int, ceil_mode: bool) -> Any:
    """With `ceil_mode`, a last window that would start in the padding is left out."""
    reach = before + after - dilation * (kernel - 1) - 1
    return (size + (min(reach + stride - 1, before - 1) if ceil_mode else reach)) // stride + 1


def _linspace(plain: Callable[..., Tensor], *args: Any, **options: Any) -> Tensor:
    given = dict(zip(("start", "end", "steps"), args, strict=False)) | options
    if not isinstance(given.get("steps"), torch.SymInt):
        return plain(*args, **options)
    start, end, steps = (given.pop(name) for name in ("start", "end", "steps"))
    dtype = given.pop("dtype", None) or torch.get_default_dtype()
    places = torch.arange(steps, **given).double()
    return (start + places * (end - start) / torch.sym_max(steps - 1, 1)).to(dtype)


@contextlib.contextmanager
def by_formula(target: Any) -> Iterator[None]:
    """For a recurrent operator that stays whole. torch would run its steps to find its shapes, and so fix their number.

    For an LSTM, torch 2.9 would also give the final states an axis too many.
    """
    keys = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd
    with contextlib.ExitStack() as stack:
        stack.callback(target._dispatch_cache.clear)
        stack.enter_context(mock.patch.dict(target.py_kernels, dict.fromkeys(keys, recurrent)))
        stack.enter_context(mock.patch.dict(torch._decomp.decomposition_table, {target: recurrent}))
        target._dispatch_cache.clear()
        yield


@contextlib.contextmanager
def general_shapes() -> Iterator[None]:
    """In force while torch traces."""
    from torch import _meta_registrations

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(_meta_registrations, "pooling_output_shape_pad_lr", _pooled))
        stack.enter_context(mock.patch.object(torch, "linspace", functools.partial(_linspace, torch.linspace)))
        for target in RECURRENT:
            stack.enter_context(by_formula(target))
        yield

"""Shapes of results that hold at every size, where torch's own hold only near the example's."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

RECURRENT = torch.ops.aten.lstm.input, torch.ops.aten.gru.input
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
        return torch.sym_min(a, b) if varies(a <= b) and varies(a >= b) else b if _mostly_above(a, b) else a

    def _mostly_above(a: Any, b: Any) -> Any:
        return a >= b if varies(a <= b) else not a <= b

    def position(index: Any) -> Any:
        return -least(-index - size, 0) if index < 0 else least(index, size)

    first = 0 if start is None else position(start)
    last = size if end is None or (isinstance(end, int) and end > _NO_END) else position(end)
    shape, strides = list(x.shape), list(x.stride())
    shape[dim] = (step - 1 - least(first - last, 0)) // step
    offset = x.storage_offset() + first * strides[dim]
    strides[dim] *= step
    return x.as_strided(shape, strides, offset)


def recurrent(x: Tensor, state: Any, _weights: Any, _biases: bool, _layers: int, *options: Any) -> tuple[Tensor, ...]:
    *_, both_ways, _ = options
    states = list(state) if isinstance(state, list | tuple) else [state]
    output = x.new_empty(*x.shape[:2], states[0].shape[2] * (2 if both_ways else 1))
    return output, *(part.new_empty(part.shape) for part in states)


@contextlib.contextmanager
def whole_recurrences() -> Iterator[None]:
    """torch finds the shape of an LSTM's result by running its steps, which fixes their number."""
    keys = torch._C.DispatchKey.CompositeImplicitAutograd, torch._C.DispatchKey.Autograd
    with contextlib.ExitStack() as stack:
        for operator in RECURRENT:
            stack.callback(operator._dispatch_cache.clear)
            stack.enter_context(mock.patch.dict(operator.py_kernels, dict.fromkeys(keys, recurrent)))
            operator._dispatch_cache.clear()
        yield

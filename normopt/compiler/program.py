"""Write steps as a program: the plain data that docs/native-file.md describes, and the tensors that it names."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from normopt.compiler.sizes import Axes, Int, Size, closed
from normopt.compiler.steps.base import Operand, Step
from normopt.compiler.steps.callback import Callback
from normopt.compiler.steps.convolution import Filter
from normopt.compiler.views import Buffer, View, dense_strides
from normopt.ops import seals


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


class Program:
    """`table` names each of `constants`, which are flat, and of `filters`, and numbers the `callbacks`."""

    def __init__(self, axes: Axes, steps: Sequence[Step]) -> None:
        self.constants: dict[str, Tensor] = {}
        self.filters: dict[str, Filter] = {}
        self.callbacks: list[Callback] = []
        self._axes, self._names = axes, dict[Hashable, Any]()
        self._sizes: list[list[Any]] = []
        self._buffers: dict[str, dict[str, Any]] = {}
        tests = [(self._operation(*test[:3]), test.text()) for test in axes.conditions()]
        ends = {"inputs": self._data(steps[0].writes), "outputs": self._data(steps[-1].reads)}
        calls = [self._data(step.call()) for step in steps[1:-1]]
        for buffer, old in _reused(steps).items():
            self._buffers[self._names[buffer]]["reuses"] = self._names[old]
        filters = {name: _described(name, filter) for name, filter in self.filters.items()}
        self.table: dict[str, Any] = {
            "axes": list(axes.sizes),
            "sizes": self._sizes,
            "conditions": list(map(list, tests)),
        }
        self.table |= {"buffers": self._buffers, "filters": filters, **ends, "steps": calls}

    def _data(self, x: Any) -> Any:
        match x:
            case None | bool() | int() | float() | str():
                return x
            case Size():
                return self._size(x)
            case Operand(view, shape, strides):
                return [self._memory(view.buffer), dtype_name(view.dtype), *self._data([view.offset, shape, strides])]
            case View():
                return self._data(Operand(x, x.shape, x.tensor_strides()))
            case Tensor():
                return self._data(Operand(View.constant(x), x.shape, dense_strides(x.shape)))
            case Filter():
                key = x.key(), seals.address(x.weight)
                self.filters.setdefault(name := self._names.setdefault(key, f"f{len(self.filters)}"), x)
                return name
            case Callback():
                self.callbacks.append(x)
                return len(self.callbacks) - 1
            case dict():
                return {name: self._data(item) for name, item in x.items() if item is not None}
        return [item if type(item) is int else self._data(item) for item in x]

    def _memory(self, buffer: Buffer) -> str:
        if buffer.data is not None:
            key = seals.address(buffer.data), buffer.size, buffer.data.dtype
            name: str = self._names.setdefault(key, f"c{len(self.constants)}")
            self.constants.setdefault(name, buffer.data.as_strided([closed(buffer.size) // buffer.data.itemsize], [1]))
            return name
        if buffer not in self._names:
            self._names[buffer] = f"b{len(self._buffers)}"
            self._buffers[self._names[buffer]] = {"bytes": self._data(buffer.size)}
        return self._names[buffer]

    def _operation(self, name: str, a: Any, b: Any) -> Any:
        key = name, self._data(a), self._data(b)
        if key not in self._names:
            self._names[key] = f"s{len(self._sizes)}"
            self._sizes.append([self._names[key], *key])
        return self._names[key]

    def _size(self, x: Size) -> Any:
        def term(atoms: Sequence[int], factor: Int) -> Any:
            parts = [self._axes.atoms[n] for n in reversed(atoms)]
            factors = [self._operation(a.name, *a.arguments) if a.arguments else a.name for a in parts]
            return functools.reduce(
                functools.partial(self._operation, "mul"), factors + [factor] * (factor != 1 or not atoms)
            )

        if x not in self._names:
            self._names[x] = functools.reduce(
                functools.partial(self._operation, "add"), [term(*t) for t in x.terms.items()]
            )
        return self._names[x]


def _described(name: str, filter: Filter) -> dict[str, Any]:
    weight = filter.weight
    geometry = {"groups": filter.groups, "stride": list(filter.stride), "dilation": list(filter.dilation)}
    geometry |= {"transposed": True} if filter.transposed else {}
    return {"weight": name, "dtype": dtype_name(weight.dtype), "shape": list(weight.movedim(1, -1).shape), **geometry}


def plain_weight(filter: Filter) -> Tensor:
    """In the order that a program's filter has."""
    return filter.weight.movedim(1, -1).contiguous()


def _reused(steps: Sequence[Step]) -> dict[Buffer, Buffer]:
    """The results that can take the memory of an input that dies with them, and is still in the cache."""
    first: dict[Buffer, Step] = {}
    last: dict[Buffer, Step] = {}
    for step in steps:
        for view in (*step.reads, *step.writes):
            first.setdefault(view.buffer, step)
            last[view.buffer] = step
    found = {}
    for step in steps:
        for x in step.overwritable():
            y = step.writes[0]
            alone = [view.buffer for view in step.reads].count(x.buffer) == 1
            alike = x._replace(buffer=y.buffer) == y and x.buffer.size == y.buffer.size and y.covers()
            is_own = x.buffer.data is None and first[x.buffer] is not steps[0] and last[y.buffer] is not steps[-1]
            if alone and alike and is_own and x.buffer is not y.buffer and last[x.buffer] is step is first[y.buffer]:
                found[y.buffer] = x.buffer
                break
    return found

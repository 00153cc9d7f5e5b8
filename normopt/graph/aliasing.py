"""Find the tensors whose layout can change a result.

`y.flatten(1)` is a view in one layout and a copy in another. That shows if one side is written, and the other read.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from normopt.graph import kinds
from normopt.graph.dataflow import Op, Trace, Value
from normopt.graph.interceptor import Interceptor

_aten = torch.ops.aten
_SCRIPTED_RESHAPES = _aten.view.default, _aten._unsafe_view.default, _aten._reshape_alias.default, _aten.clone.default
_LAYING_OUT = {"contiguous", "linear", "matmul", "bmm", "layer_norm", "softmax"}


class Separating(Interceptor):
    """Has `y.contiguous()` give a view where it would give `y` itself, so that the trace tells the two apart."""

    def call(self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def apart(*given: Any, **options: Any) -> Any:
            result = function(*given, **options)
            return result[...] if given and result is given[0] else result

        return super().call(name, apart if _may_copy(name, kwargs) else function, args, kwargs)


def _may_copy(name: str, kwargs: dict[str, Any]) -> bool:
    return name in kinds.RESHAPES or (name != "clone" and "like" not in name and "memory_format" in kwargs)


def is_reshape(op: Op) -> bool:
    """Whether its input's layout decides if the result shares that input's memory."""
    return bool(op.outputs) and (_may_copy(op.name, op.kwargs) or op.function in _SCRIPTED_RESHAPES)


def _lays_out(op: Op) -> bool:
    """Whether its result is laid out alike, whatever the layout of its inputs."""
    return op.name in _LAYING_OUT or (op.name == "cat" and len(op.outputs[0].shape) < 4)


def layout_bound(trace: Trace) -> set[Value]:
    """The values that must keep their layout: those where it shows, and those that they take theirs from."""
    ops = [op for op in trace.ops if op.name in kinds.STRIDED] + _written_through(trace)
    bound = with_sources([*asked_about(trace), *(op.inputs[0] for op in ops)])
    if any(value.home for value in bound):  # what this call stores is what the next finds
        bound |= with_sources(value for value in _values(trace) if value.stored)
    return bound


def asked_about(trace: Trace) -> list[Value]:
    return [value for value in _values(trace) if value.shows_layout]


def with_sources(values: Iterable[Value], stop: Callable[[Op], bool] = _lays_out) -> set[Value]:
    found, pending = set(), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            if value.earlier:
                pending.append(value.earlier)
            elif value.producer and not stop(value.producer):
                pending += value.producer.activations
    return found


def sharing(trace: Trace) -> tuple[list[int], list[bool]]:
    """All that can be seen of which tensors share their memory: by the caller, and through writes."""
    memories = [value.memory for value in trace.inputs + trace.outputs]
    pairs = [(op.inputs[0], op.outputs[0]) for op in _written_through(trace)]
    return list(map(memories.index, memories)), [a.memory is b.memory for a, b in pairs if a is not b]


def _values(trace: Trace) -> set[Value]:
    return {value for op in trace.ops for value in (*op.activations, *op.outputs)} | {*trace.inputs, *trace.outputs}


def _written_through(trace: Trace) -> list[Op]:
    """The reshapes across which a write could be seen."""
    lines = {value: _ancestry(value) for value in _values(trace)}
    families: dict[Value, list[Value]] = defaultdict(list)
    for value, line in lines.items():
        families[line[-1]].append(value)
    found = []
    for op in filter(is_reshape, trace.ops):
        result = op.outputs[0]
        family = families[lines[result][-1]]
        inside = [value for value in family if result in lines[value]]
        outside = family if result is op.inputs[0] else [value for value in family if result not in lines[value]]
        if _sees(inside, outside, op.time) or _sees(outside, inside, op.time):
            found.append(op)
    return found


def _ancestry(value: Value) -> list[Value]:
    """This value, the one whose memory it has or could have, and so on."""
    line = [value]
    while True:
        value = line[-1]
        inputs = value.producer.inputs if value.producer else []
        shared = inputs[:1] if value.producer and is_reshape(value.producer) else []
        shared += [source for source in inputs if source.memory is value.memory]
        if not (parent := value.earlier or next(iter(shared), None)):
            return line
        line.append(parent)


def _sees(readers: list[Value], written: list[Value], since: int) -> bool:
    times = [value.producer.time for value in written if value.producer and value.earlier]
    first = min((time for time in times if time > since), default=math.inf)
    last = max((op.time for value in readers for op in value.readers), default=0)
    return first < math.inf and (first < last or any(value.seen_by for value in readers))

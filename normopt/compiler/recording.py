"""One call as a flat list of operators, for a planner."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normopt import trees
from normopt.compiler.sizes import Axes, Int
from normopt.compiler.views import Buffer, View
from normopt.ops.reference import is_round

_PLAIN = "add", "sub", "mul", "div", "clone", "cat", "stack", "constant_pad_nd"


class Unplannable(Exception):
    """The call must go on running its Python code; the message says why."""


class Kernel(NamedTuple):
    """What a layer handed to `ops.backend.run`."""

    kernel: Any
    reference: Callable[..., Any]


class Op(NamedTuple):
    """Among its arguments, what depends on the input is a View. What does not was computed then, and is a Tensor."""

    function: Any  # an ATen operator, or a Kernel
    args: tuple[Any, ...]
    keywords: dict[str, Any]
    outputs: list[View]
    written: list[View]  # the arguments that it changes
    place: str | None = None  # in the model's code


@dataclass(frozen=True)
class Recording:
    inputs: list[View]
    ops: list[Op]
    outputs: list[View | Tensor]
    strides: Sequence[Sequence[Int]]  # of each output; a View forgets those of an axis of size 1
    assemble: Callable[[list[Tensor]], Any]  # the call's result, around such outputs
    made: Collection[Any]  # the storages of its constants that are not the model's, and so have no other owner
    axes: Axes = field(default_factory=lambda: Axes({}))  # that its sizes depend on, and the conditions on those


def feeding_layers(recording: Recording) -> set[Buffer]:
    """The buffers whose values reach no result but through a convolution with weights that are not round."""
    seen, exposed = set[Buffer](), {x.buffer for x in arguments_of(View, recording.outputs)}
    for op in reversed(recording.ops):
        name, read = getattr(op.function, "_opname", ""), {x.buffer for x in arguments_of(View, (op.args, op.keywords))}
        is_layer = name == "convolution" and isinstance(op.args[1], Tensor) and not is_round(op.args[1])
        is_plain = name in _PLAIN and not op.keywords.get("rounding_mode") and op.outputs[0].buffer not in exposed
        exposed |= set() if is_layer or is_plain else read
        seen |= read
    return seen - exposed


def assembler(output: Any) -> Callable[[list[Tensor]], Any]:
    if isinstance(output, Tensor):
        return lambda results: results[0]
    outline, firsts = trees.map_tensors(lambda _: torch.empty(0), output), dict[int, int]()
    places = [firsts.setdefault(id(x), n) for n, x in enumerate(trees.tensors(output))]  # one tensor stays one

    def assemble(results: list[Tensor]) -> Any:
        remaining = map(results.__getitem__, places)
        return trees.map_tensors(lambda _: next(remaining), outline)

    return assemble


def map_arguments(function: Callable[[Any], Any], kind: Any, x: Any) -> Any:
    """An operator's arguments, with `function` of each that is of this kind."""
    if isinstance(x, kind):
        return function(x)
    if isinstance(x, dict):
        return {name: map_arguments(function, kind, item) for name, item in x.items()}
    if isinstance(x, tuple | list):
        items = [item if type(item) is int else map_arguments(function, kind, item) for item in x]
        return getattr(x, "_make", type(x))(items)
    return x


def arguments_of(kind: Any, x: Any) -> list[Any]:
    if isinstance(x, kind):
        return [x]
    items = x.values() if isinstance(x, dict) else x if isinstance(x, tuple | list) else ()
    return [found for item in items if type(item) is not int for found in arguments_of(kind, item)]

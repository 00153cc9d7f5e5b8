"""Write an fx graph from a recorded call, for a `forward` that torch.fx cannot trace.

The graph holds the one path that was recorded, and asserts the options that it was recorded with.
"""

import inspect
import operator
from typing import Any

import torch
from torch import fx, nn

from normopt.graph.aliasing import is_reshape
from normopt.graph.dataflow import Frame, Memory, Op, Value

_CASTS = ("to", "type", "type_as", "float")  # left out where they did nothing, as their dtype would be fixed
_OPTIONS = (bool, int, float, str, type(None))


class Transcript:
    """Has the members of a `Locator`. `module` is a shell of the frame's, and gains the computed constants."""

    def __init__(self, module: nn.Module, frame: Frame) -> None:
        if frame.reads_sizes or frame.reads_device:
            raise ValueError("a size or the device would become a constant")
        if ... in (frame.result if isinstance(frame.result, tuple | list) else [frame.result]):
            raise ValueError("it returns more than tensors")
        self.graph = fx.Graph()
        self._module, self._paths = module, {child: path for path, child in frame.module.named_modules()}
        self._nodes: dict[Value, fx.Node] = {}
        self._constants: set[Memory] = set()  # of those that the original makes anew on each call
        self._take_arguments(frame)
        self.nodes = [self._step(step) for step in frame.steps]
        if any(value.memory in self._constants for value in frame.outputs):
            raise ValueError("its caller could write to a constant")
        self.graph.output(self._argument(frame.result))
        self.varying = self.tensors = {node for value, node in self._nodes.items() if not value.constant} | {
            *self.nodes
        }

    def _take_arguments(self, frame: Frame) -> None:
        signature = inspect.signature(frame.module.forward)
        given = signature.bind(*frame.args, **frame.kwargs)
        given.apply_defaults()
        stars = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
        nodes = [
            self.graph.placeholder(stars.get(parameter.kind, "") + name, default_value=parameter.default)  # type: ignore[call-overload]
            for name, parameter in signature.parameters.items()
        ]
        for node, (name, x) in zip(nodes, given.arguments.items(), strict=True):
            if isinstance(x, Value):
                if self._nodes.setdefault(x, node) is not node:
                    raise ValueError("one tensor is given twice")
            elif isinstance(x, _OPTIONS) or x in ((), {}):
                test = self.graph.call_function(operator.is_ if x is None else operator.eq, (node, x))
                self.graph.call_function(torch._assert, (test, f"this module was converted for {name}={x!r}"))
            else:
                raise ValueError("an argument is a container or an object")

    def _argument(self, tree: Any) -> Any:
        def leaf(x: Any) -> Any:
            if isinstance(x, Value):
                return self._constant(x) if x.constant else self._node(x)
            if isinstance(x, (*_OPTIONS, slice, torch.Size, torch.memory_format)) or x is ...:
                return x
            raise ValueError(f"a {type(x).__name__} would become a constant")

        return _map(leaf, tree)

    def _constant(self, value: Value) -> fx.Node:
        if value.home and value.home[0] in self._paths and not value.computed:
            return self.graph.get_attr(f"{self._paths[value.home[0]]}.{value.home[1]}".lstrip("."))
        if value.data is None:
            raise ValueError("a constant was not kept")
        self._constants.add(value.memory)
        name = next(f"constant_{n}" for n in range(1, 1 << 30) if not hasattr(self._module, f"constant_{n}"))
        self._module.register_buffer(name, value.data.detach().clone())
        return self.graph.get_attr(name)

    def _step(self, step: Op | Frame) -> fx.Node:
        if isinstance(step, Op) and step.outputs == step.inputs[:1]:
            if is_reshape(step) and any(time > step.time for time in step.inputs[0].memory.writes):
                raise ValueError("in another layout this is a copy, and it is not known which of the two is written")
            if step.name in _CASTS:
                return self._node(step.inputs[0])
        args, kwargs = self._argument(step.args), self._argument(step.kwargs)
        if isinstance(step, Frame) and step.returns_tensor:
            node = self.graph.call_module(self._paths[step.module], args, kwargs)
        elif isinstance(step, Frame) or not _gives_one_tensor_at_most(step) or step.name in ("hidden", "set"):
            raise ValueError("a step gives more than a tensor, or cannot be called again")
        elif getattr(torch.Tensor, name := step.function.__name__, None) is step.function:
            node = self.graph.call_method(name, args, kwargs)
        elif name == "__get__":
            node = self.graph.call_function(getattr, (*args, step.function.__self__.__name__))
        else:
            node = self.graph.call_function(step.function, args, kwargs)
        if isinstance(step.result, Value):
            self._nodes[step.result] = node
        return node

    def _node(self, value: Value) -> fx.Node:
        """A tensor is the same object after a write, also after one that returned nothing or went through a view."""
        return self._node(value.earlier) if value not in self._nodes and value.earlier else self._nodes[value]


def _gives_one_tensor_at_most(op: Op) -> bool:
    """Besides those that it writes to."""
    return bool(op.outputs) and all(
        value is op.result or (value.earlier and value.producer is op) for value in op.outputs
    )


def _map(function: Any, tree: Any) -> Any:
    if type(tree) is dict:
        return {key: _map(function, x) for key, x in tree.items()}
    return type(tree)(_map(function, x) for x in tree) if type(tree) in (tuple, list) else function(tree)

"""Turn a graph that takes its weights and sizes as inputs into modules that hold the first, and ask for the second."""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from normopt.compiler.tracing.tracer import trace
from normopt.replay.replayer import PLANNED_CALL, Planner, Replayer

_MOST_INSTANCES = 16  # that one weight keeps alive
_clock = itertools.count()


def example_of(node: Any) -> Any:
    """What Dynamo knows of its value: a fake tensor, or a symbolic number."""
    return node.meta.get("example_value") if isinstance(node, fx.Node) else None


def is_weight(node: fx.Node) -> bool:
    """Dynamo marks each tensor that it reaches through a module."""
    is_marked = "_dynamo_static_input_type" in node.meta.get("tensor_dict", ())
    return is_marked or isinstance(example_of(node), nn.Parameter)


def _is_boxed(node: fx.Node) -> bool:
    """Whether it is a Python or NumPy number that Dynamo has put in a tensor, as an eps is with `dynamic=True`."""
    return bool(getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)) and not example_of(node).dim()


class CompiledGraph(nn.Module):
    """The graph with one set of weights and numbers. Its replayer notices any write to those."""

    def __init__(self, programs: "Programs", args: Sequence[Any]) -> None:
        super().__init__()
        self.function, self.places, self.sizes = programs.function, programs.tensors, programs.sizes
        self.constants = [None if n in self.places or n in self.sizes else x for n, x in enumerate(args)]

    def forward(self, *tensors: Tensor) -> Any:
        args: list[Any] = list(self.constants)
        for place, x in zip(self.places, tensors, strict=True):
            args[place] = x
        for place, (holder, axis) in self.sizes.items():
            args[place] = args[holder].shape[axis]
        return self.function(*args)


@dataclass
class _Served:
    instance: CompiledGraph
    replayer: Replayer
    wait: int  # the calls that torch's graph is still to serve
    used: int = field(default_factory=_clock.__next__)  # when last


class _Instances(dict[Hashable, _Served]):
    """An attribute of a weight, so that it goes with the model, which Dynamo's cache outlives. A copy is empty."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()  # which `torch.load` allows


class Programs:
    """Stands for `function`, which takes the inputs of `graph`, where no gradient is recorded."""

    def __init__(self, graph: fx.Graph, function: Callable[..., Any], planner: Callable[[], Planner]) -> None:
        self.function, self._planner, self._wait = function, planner, 0
        nodes = dict(enumerate(graph.find_nodes(op="placeholder")))
        values = {n: example_of(node) for n, node in nodes.items()}
        self._boxed = [n for n, node in nodes.items() if _is_boxed(node)]
        given = [n for n, x in values.items() if isinstance(x, Tensor) and n not in self._boxed]
        self._weights = [n for n in given if is_weight(nodes[n])]
        self._holder = max(self._weights, key=lambda n: values[n].dim())
        self.tensors = [n for n in given if n not in self._weights]
        axes = {str(size): (n, axis) for n in self.tensors for axis, size in enumerate(values[n].shape)}
        self.sizes = {n: axes[str(x)] for n, x in values.items() if isinstance(x, torch.SymInt) and str(x) in axes}
        others = [n for n in nodes if n not in (*given, *self._boxed, *self.sizes)]
        self._numbers = [n for n in others if isinstance(values[n], torch.SymInt | torch.SymFloat | torch.SymBool)]
        self._by_identity = self._weights + [n for n in others if n not in self._numbers]

    def __call__(self, *args: Any) -> Any:
        served, tensors = self._served(args), tuple([args[n] for n in self.tensors])
        if served.wait:
            served.wait -= 1
            return self.function(*args)
        return served.replayer.serve(served.instance, "forward", served.instance.forward, tensors, {})

    def _served(self, args: Sequence[Any]) -> _Served:
        """Only the first is compiled at once: there may be other weights or numbers on every call."""
        numbers = [args[n] for n in self._numbers] + [args[n].item() for n in self._boxed]
        key = self, tuple(map(id, map(args.__getitem__, self._by_identity))), repr(numbers)
        if type(instances := vars(args[self._holder]).get("_normopt")) is not _Instances:
            instances = vars(args[self._holder])["_normopt"] = _Instances()
        if (served := instances.get(key)) is None:
            served = instances[key] = _Served(CompiledGraph(self, args), Replayer(self._planner), self._wait)
            self._wait = PLANNED_CALL - 1
            for old, _ in sorted(instances.items(), key=lambda item: item[1].used)[:-_MOST_INSTANCES]:
                instances.pop(old, None)
        served.used = next(_clock)
        return served

    def is_pure(self, args: Sequence[Any]) -> bool:
        """Whether it only computes new tensors. The tracer stops short of a write to an input, or a random number."""
        tensors, instance = [args[n].detach() for n in self.tensors], CompiledGraph(self, args)
        try:
            recording = trace(lambda given: instance.forward(*given), tensors, [{}] * len(tensors))
        except Exception:
            return False
        buffers = [getattr(x, "buffer", None) for x in (*recording.inputs, *recording.outputs)]
        return None not in buffers and len(set(buffers)) == len(buffers)

"""A model in training mode as a function without effects, and that as plain data."""

import contextlib
import copy
import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from normopt import trees
from normopt.formats.jax import capturing
from normopt.formats.jax.graph import Graph, Node, TrainingProgram, Value
from normopt.formats.jax.training import autograd, noise
from normopt.graph.calls import Inputs, invoke

_PREFIX = "model.model."  # of a name, under the adapter and the step


def _by_path(model: nn.Module) -> dict[str, Tensor]:
    kinds = nn.Module.named_parameters, nn.Module.named_buffers  # not a wrapper's own
    return {path: x for named in kinds for path, x in named(model, remove_duplicate=False)}


def _paths(model: nn.Module) -> dict[str, str]:
    """Where each tensor of the state_dict is. Wrappers such as `checkpoint_wrapper` leave their own name out of it."""
    tensors = _by_path(model)
    places = {id(x): path for path, x in tensors.items()}
    kept = model.state_dict(keep_vars=True)
    paths = {name: name if name in tensors else places.get(id(x)) for name, x in kept.items()}
    listed = {id(tensors[path]) for path in paths.values() if path}
    hidden = {path: path for path, x in tensors.items() if isinstance(x, nn.Parameter) and id(x) not in listed}
    return {name: path for name, path in paths.items() if path} | hidden


def state_of(model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The parameters and the buffers of the state_dict. A shared tensor is there under each of its names."""
    tensors, learnt = _by_path(model), set(map(id, model.parameters()))
    state = {name: tensors[path] for name, path in _paths(model).items()}
    parameters = {name: x for name, x in state.items() if id(x) in learnt}
    return parameters, {name: x for name, x in state.items() if name not in parameters}


class _Statistics(TorchFunctionMode):
    """Spells the two updates of running statistics that torch.export cannot hold."""

    def __init__(self, counters: Collection[Tensor | None]) -> None:
        super().__init__()
        self._counters = counters
        self._count: Tensor | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is Tensor.__float__ and any(args[0] is counter for counter in self._counters):
            self._count = args[0]  # with momentum=None, BatchNorm is about to divide 1 by it
            return 1.0
        if func is F.batch_norm and self._count is not None:
            count, self._count = self._count, None
            x, *running = args
            latest = [torch.zeros_like(statistic) for statistic in running]
            y = func(x, latest[0], latest[1], **kwargs)
            for statistic, value in zip(running, latest, strict=True):
                statistic.add_((value - statistic) / count)
            return y
        if func is F.instance_norm and kwargs["use_input_stats"] and kwargs["running_mean"] is not None:
            variance, mean = torch.var_mean(args[0].detach(), list(range(2, args[0].dim())))
            for name, value in (("running_mean", mean), ("running_var", variance)):
                kwargs[name].lerp_(value.mean(0), kwargs["momentum"])
            kwargs = kwargs | {"running_mean": None, "running_var": None}
        return func(*args, **kwargs)


@contextlib.contextmanager
def _on_copied_buffers(model: nn.Module) -> Iterator[None]:
    before = [(module._buffers, dict(module._buffers)) for module in model.modules()]
    copies = {id(x): x.clone() for x in model.buffers()}
    for table, own in before:
        table.update({name: copies[id(x)] for name, x in own.items() if x is not None})
    try:
        yield
    finally:
        for table, own in before:
            table.clear()
            table.update(own)


class Step(nn.Module):
    """Takes the tensors of the model's arguments. Returns those of its output, and then the new buffers."""

    def __init__(self, model: nn.Module, example: Inputs, drawing: Callable[[], Any]) -> None:
        super().__init__()
        self.model, self.drawing = model, drawing
        self.template = trees.map_tensors(lambda _: ..., example)
        self.names, paths = list(state_of(model)[1]), _paths(model)
        self.paths = [paths[name] for name in self.names]

    def train(self, mode: bool = True) -> "Step":
        """The model stays in training mode, although exporters call `eval`."""
        return self

    def forward(self, *tensors: Tensor) -> dict[str, Any]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(_on_copied_buffers(self.model))
            if torch.compiler.is_exporting():
                norms = (m for m in self.model.modules() if getattr(m, "momentum", 0) is None)
                stack.enter_context(autograd.marking(self.model))
                stack.enter_context(_Statistics([getattr(norm, "num_batches_tracked", None) for norm in norms]))
                tensors = tuple(map(autograd.tracked, tensors))
            else:
                stack.enter_context(self.drawing())
            supply = iter(tensors)
            output = invoke(self.model, *trees.map_leaves(lambda x: next(supply) if x is ... else x, self.template))
            buffers = _by_path(self.model)
            # The copy shows each output to `marking`.
            return {"output": [y.clone() for y in trees.tensors(output)], "buffers": [buffers[p] for p in self.paths]}


def describe(
    exported: ExportedProgram, model: nn.Module, outputs: Any, known: Collection[str]
) -> tuple[TrainingProgram, dict[str, Tensor]]:
    """The step of `model`, whose output has the containers of `outputs`; and the tensors outside its state_dict."""
    exported = exported._update(copy.deepcopy(exported.graph_module), copy.deepcopy(exported.graph_signature))
    # The model's own have been marked. These are from within torch's functions, such as gumbel_softmax.
    for node in exported.graph.find_nodes(op="call_function", target=torch.ops.aten.detach.default):
        node.target = autograd.marks.stop_gradient.default
    exported.graph_module.recompile()
    program, weights = capturing.describe(exported, known, decompositions=noise.decompositions(), keeps=_draws)
    graph = autograd.with_backward_graphs(_keyed(program.graph))
    parameters, buffers = state_of(model)
    names: dict[int, list[str]] = {}
    for name, x in (parameters | buffers).items():
        names.setdefault(id(x), []).append(name)
    stored = {f"{_PREFIX}{path}": names[id(x)] for path, x in _by_path(model).items() if id(x) in names}
    step = TrainingProgram(
        dataclasses.replace(program, graph=graph, outputs=outputs),
        {name: capturing.kind_of(x) for name, x in parameters.items()},
        {name: capturing.kind_of(x) for name, x in buffers.items()},
        {weight: stored[weight] for weight in weights if weight in stored},
        frozenset(name for name, x in parameters.items() if not x.requires_grad),
    )
    return step, {weight: x for weight, x in weights.items() if weight not in stored}


def _draws(name: str, args: Any, kwargs: Any) -> bool:
    rate = args[4] if len(args) > 4 else kwargs.get("dropout_p")
    return name == "normopt_noise.uniform" or (name == "scaled_dot_product_attention" and bool(rate))


def _keyed(graph: Graph) -> Graph:
    """With the key as its last input. The draws are numbered in the order in which torch makes them."""
    numbers, key = itertools.count(), Value("(key)")

    def keyed(node: Node) -> Node:
        if not _draws(node.operator, node.args, node.kwargs):
            return node
        name = "uniform" if node.operator == "normopt_noise.uniform" else "attention_with_dropout"
        return dataclasses.replace(node, operator=name, args=(key, next(numbers), *node.args))

    return Graph([*graph.inputs, key.name], list(map(keyed, graph.nodes)), graph.outputs)

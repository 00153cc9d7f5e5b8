"""Put into a captured graph what autograd would do differently from differentiating it. torch.export drops all that."""

import contextlib
import dataclasses
import functools
import sys
import threading
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.autograd import function
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint

from normopt import trees
from normopt.errors import ExportError, summary
from normopt.formats.jax.graph import Graph, Node, Value
from normopt.graph.places import place

# Marks for the lowering. They only ever see fake tensors.
_library = torch.library.Library("normopt_autograd", "DEF")
_library.define("stop_gradient(Tensor x) -> Tensor")
_library.define("cotangent(Tensor y) -> Tensor")
_library.define("custom_gradient(Tensor[] outputs, Tensor[] cotangents, Tensor[] inputs, Tensor[] grads) -> Tensor[]")
_library.impl("stop_gradient", torch.empty_like, "Meta")
_library.impl("cotangent", torch.empty_like, "Meta")
_library.impl("custom_gradient", lambda outputs, *_: list(map(torch.empty_like, outputs)), "Meta")
marks = torch.ops.normopt_autograd


def _here() -> str:
    return place(traceback.walk_stack(sys._getframe(1))) or "the model"


def _unseen_write(where: str) -> ExportError:
    return ExportError(
        f"{where} writes in place to a parameter or an activation, unseen by autograd; compute a new tensor there, "
        "as in x + (y - x).detach(), or move that write into the training loop"
    )


def tracked(x: Tensor) -> Tensor:
    """A copy that requires a gradient, if it can have one."""
    if not (x.is_floating_point() or x.is_complex()):
        return x.clone()
    x = x.clone()
    with torch._C.DisableTorchFunction():
        x.requires_grad_()
    return x.clone()  # a leaf could not be written to


class _Context(function.FunctionCtx):
    to_save: Any = ()
    non_differentiable: Any = ()
    needs_input_grad: tuple[bool, ...]

    @property
    def saved_tensors(self) -> Any:
        return trees.map_tensors(Tensor.clone, tuple(self.to_save))


class _Marking(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.records = True  # the grad mode that the model's code has set; a Function's `forward` cannot ask for it
        self.stops: dict[int, list[tuple[Tensor, Tensor, str]]] = {}  # by the id of the first, which is the source

    def stopped(self, x: Tensor) -> Tensor:
        if not x.requires_grad:
            return x
        with _grad_mode(False):
            y = marks.stop_gradient(x)
        self.stops.setdefault(id(x), []).append((x, y, _here()))
        return y

    def require_unwritten(self, tensors: Any) -> None:
        """A detached tensor shares its source's memory, but the mark makes a copy."""
        for x in tensors:
            for _, y, where in self.stops.get(id(x), ()):
                if y._version:
                    raise _unseen_write(where)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch._C._set_grad_enabled:
            self.records = args[0]
            with torch._C.DisableTorchFunction():
                return func(*args, **kwargs)
        self.require_unwritten(trees.tensors((args, kwargs)))
        data: Any = Tensor.data
        requires_grad: Any = Tensor.requires_grad
        if func in (Tensor.detach, torch.detach, data.__get__):
            return self.stopped(args[0]) if args[0].requires_grad else torch.ops.aten.alias(args[0])
        if func == data.__set__:
            if args[0].requires_grad or isinstance(args[0], nn.Parameter):
                raise _unseen_write(_here())
            args[0].copy_(self.stopped(args[1]))
            return None
        if func is Tensor.detach_:
            return args[0].copy_(self.stopped(args[0]))
        if func is Tensor.register_hook:
            raise ExportError(f"{_here()} puts a hook on a gradient; use a torch.autograd.Function there")
        if not torch.is_grad_enabled() and func not in (marks.custom_gradient, requires_grad.__get__):
            args, kwargs = trees.map_tensors(self.stopped, (args, kwargs))
        return func(*args, **kwargs)


@contextlib.contextmanager
def _grad_mode(enabled: bool) -> Iterator[None]:
    """Unseen by the exporter, which would cut the graph in parts there."""
    before = torch.is_grad_enabled()
    with torch._C.DisableTorchFunction():
        torch._C._set_grad_enabled(enabled)
    try:
        yield
    finally:
        with torch._C.DisableTorchFunction():
            torch._C._set_grad_enabled(before)


def _with_backward(kind: Any, forward: Any, args: Any) -> Any:
    """A custom Function's `backward` is captured right after its `forward`, on a stand-in for the gradient."""
    context, name = _Context(), f"{kind.__name__} ({_here()})"
    context.needs_input_grad = tuple(isinstance(x, Tensor) and x.requires_grad for x in args)
    if _takes_context(kind):
        result = forward(context, *args)
    else:
        kind.setup_context(context, args, result := forward(*args))
    results = result if isinstance(result, tuple) else (result,)
    seeds = [marks.cotangent(y) if isinstance(y, Tensor) else None for y in results]
    try:
        grads = kind.backward(context, *trees.map_tensors(Tensor.clone, seeds))
    except Exception as error:
        raise ExportError(
            f"the backward of {name} cannot be captured ({summary(error)}); write it with plain tensor operations"
        ) from None
    given = zip(args, grads if isinstance(grads, tuple) else (grads,), context.needs_input_grad, strict=False)
    pairs = [(x, grad.sum_to_size(x.shape)) for x, grad, wanted in given if wanted and grad is not None]
    inputs, grads = [x for x, _ in pairs], [grad for _, grad in pairs]
    tensors = [y for y in results if isinstance(y, Tensor)]
    joined = iter(marks.custom_gradient(tensors, trees.tensors(seeds), inputs, grads))

    def output(y: Any) -> Any:
        if not isinstance(y, Tensor):
            return y
        return marks.stop_gradient(next(joined)) if any(y is x for x in context.non_differentiable) else next(joined)

    return tuple(map(output, results)) if isinstance(result, tuple) else output(result)


def _takes_context(kind: Any) -> bool:
    return kind.setup_context is function._SingleLevelFunction.setup_context


def _marked_forward(mode: _Marking, kind: Any, forward: Any, *given: Any) -> Any:
    args, outside = given[1:] if _takes_context(kind) else given, mode.records
    try:
        if kind is checkpoint.CheckpointFunction:
            with _grad_mode(outside):
                return args[0](*args[2:])
        mode.records = False
        if kind.__module__.startswith((checkpoint.__name__, "torch._higher_order_ops")):
            return forward(*given)
        if outside and any(isinstance(x, Tensor) and x.requires_grad for x in args):
            return _with_backward(kind, forward, args)
        return trees.map_tensors(Tensor.detach, forward(*given))
    finally:
        mode.records = outside


@contextlib.contextmanager
def marking(model: nn.Module) -> Iterator[None]:
    """Around a forward pass under torch.export. Tensors require gradients as they would in training."""
    thread, mode = threading.get_ident(), _Marking()
    versions = {name: (x, x._version) for name, x in model.named_parameters()}

    def forward_of(kind: Any) -> Any:
        forward = next(vars(base)["forward"] for base in kind.__mro__ if "forward" in vars(base)).__get__(None, kind)
        marked = functools.wraps(forward)(functools.partial(_marked_forward, mode, kind, forward))
        return marked if threading.get_ident() == thread else forward

    # `apply` may have been bound to a name long ago, but it looks `forward` up on each call.
    with mock.patch.object(function.FunctionMeta, "forward", property(forward_of), create=True), _grad_mode(True), mode:
        yield
    mode.require_unwritten(model.parameters())
    for name, x in model.named_parameters():
        if name not in versions or x is not versions[name][0] or x._version != versions[name][1]:
            raise ExportError(f"forward changes the parameter {name}; make it a buffer, or change it in your loop")


def with_backward_graphs(graph: Graph) -> Graph:
    """Gives each `custom_gradient` its backward pass, as a graph from the cotangents and the values that it reads."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.operator == "normopt_autograd.custom_gradient":
            outputs, cotangents, inputs, grads = node.args
            seeds = [value.name for value in cotangents]
            inner, body = set(seeds), []
            for earlier in nodes:
                if inner.intersection(_read(earlier)):
                    inner.add(earlier.name)
                    body.append(earlier)
            read = [name for part in body for name in _read(part)] + [value.name for value in grads]
            free = [name for name in dict.fromkeys(read) if name not in inner]
            backward = Graph([*seeds, *free], body, grads)
            node = dataclasses.replace(node, args=(outputs, inputs, backward, list(map(Value, free))))
        nodes.append(node)
    return dataclasses.replace(graph, nodes=nodes)


def _read(argument: Any) -> list[str]:
    if isinstance(argument, Node):
        return _read([*argument.args, *argument.kwargs.values()])
    if isinstance(argument, list | tuple):
        return [name for part in argument for name in _read(part)]
    return [argument.name] if isinstance(argument, Value) else []

"""Take backward passes without starting autograd's engine, where that would break torch-xla.

The engine makes one thread for each device that exists at a process's first backward pass, and never another. XLA's
devices exist only once they are used, so an earlier pass on the CPU leaves every later one on XLA without a thread.
"""

import contextlib
import graphlib
import importlib.util
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle

Edge = tuple[Any, int]  # a node of the backward graph, and which of its gradients


class _Thread(threading.local):
    first_hook: int | None = None  # the id of the next hook when `own_backward` began; None outside it
    task: int | None = None  # the id of the pass that is being walked


_thread, _lock, _patches = _Thread(), threading.Lock(), contextlib.ExitStack()
_users = 0  # the blocks that are open, in all threads
_tasks = itertools.count(2**40)  # far from the engine's


@contextlib.contextmanager
def own_backward() -> Iterator[None]:
    """Goes around each forward and backward pass that normopt takes in the user's process.

    Within it, `backward` and `torch.autograd.grad` are used as ever. Register any module's hook before it.
    """
    if importlib.util.find_spec("torch_xla") is None:
        yield
        return
    global _users
    with _lock:
        if not _users:
            walker = _Walker()
            _patches.enter_context(mock.patch.object(torch.autograd.Variable, "_execution_engine", walker))
            _patches.enter_context(mock.patch.object(torch._C, "_current_graph_task_id", walker.task_id))
        _users += 1
    outer = _thread.first_hook
    _thread.first_hook = RemovableHandle.next_id if outer is None else outer
    try:
        yield
    finally:
        _thread.first_hook = outer
        with _lock:
            _users -= 1
            if not _users:
                _patches.close()


class _Walker:
    """Stands in for the engine in the threads that ask for it, and calls the graph's nodes in turn."""

    def __init__(self) -> None:
        self.engine: Any = torch.autograd.Variable._execution_engine
        self._engines_task_id = torch._C._current_graph_task_id

    def __getattr__(self, name: str) -> Any:
        return getattr(self.engine, name)

    def task_id(self) -> int:
        """Without one, a checkpoint would run its layers again, and move their buffers, for each saved tensor."""
        return self._engines_task_id() if _thread.task is None else _thread.task

    def run_backward(self, outputs: Sequence[Tensor], *args: Any, **keywords: Any) -> Any:
        # Only the engine can reach a hook on a gradient.
        walks = _thread.first_hook == RemovableHandle.next_id and not _has_hooked_leaf(outputs)
        outer, _thread.task = _thread.task, next(_tasks) if walks else None
        try:
            return (_walk if walks else self.engine.run_backward)(outputs, *args, **keywords)
        finally:
            _thread.task = outer


def _has_hooked_leaf(outputs: Sequence[Tensor]) -> bool:
    leaves = (getattr(node, "variable", None) for node in _sources(list(map(_edge, outputs))))
    return any(x._backward_hooks or x._post_accumulate_grad_hooks for x in leaves if isinstance(x, Tensor))


def _edge(x: Any) -> Edge:
    return tuple(get_gradient_edge(x) if isinstance(x, Tensor) else x)[:2]  # type: ignore[return-value]


def _walk(
    outputs: Sequence[Tensor],
    gradients: Sequence[Tensor | None],
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Tensor],
    allow_unreachable: bool,
    accumulate_grad: bool,
) -> tuple[Tensor | None, ...]:
    roots, wanted = [_edge(y) for y in outputs], [_edge(x) for x in inputs]
    kept, sums = set(wanted), dict[Edge, Tensor]()
    with torch.set_grad_enabled(create_graph):
        for edge, gradient in zip(roots, gradients, strict=True):
            _add(sums, edge, gradient)
        for node in _order(roots, {node for node, _ in wanted}, accumulate_grad):
            edges = [(node, place) for place in range(len(node._input_metadata))]
            given = [sums.get(edge) if edge in kept else sums.pop(edge, None) for edge in edges]
            for edge, gradient in _apply(node, given):
                _add(sums, edge, gradient)
    found = tuple(map(sums.get, wanted))
    if not allow_unreachable and any(gradient is None for gradient in found):
        raise RuntimeError("One of the differentiated tensors was not used in the graph.")
    return found


def _sources(roots: list[Edge]) -> dict[Any, list[Any]]:
    """Each node of the graph, and those that it passes gradients to."""
    sources: dict[Any, list[Any]] = {}
    pending = [node for node, _ in roots]
    while pending:
        if (node := pending.pop()) not in sources:
            sources[node] = [source for source, _ in node.next_functions if source is not None]
            pending += sources[node]
    return sources


def _order(roots: list[Edge], targets: set[Any], accumulates: bool) -> list[Any]:
    """The nodes to call, from the outputs back. If there are `targets`, only those that lead to one."""
    sources, called = _sources(roots), dict[Any, None]()
    for node in graphlib.TopologicalSorter(sources).static_order():
        leads = any(source in targets or source in called for source in sources[node])
        if leads or not targets or (accumulates and node in targets):
            called[node] = None
    return list(reversed(called))


def _apply(node: Any, given: list[Any]) -> Iterator[tuple[Edge, Tensor | None]]:
    if not isinstance(node, BackwardCFunction):
        found = node(*given)
        return zip(node.next_functions, found if isinstance(found, tuple) else [found], strict=False)
    # A Function in Python takes zeros for no gradient, and answers for each argument, tensor or not.
    pairs = zip(given, node._input_metadata, strict=True)  # type: ignore[attr-defined]
    found = node.apply(*(_zeros(kind) if x is None else x for x, kind in pairs))
    answers = zip(found if isinstance(found, tuple) else [found], node.needs_input_grad, strict=False)  # type: ignore[attr-defined]
    edges = [edge for edge in node.next_functions if edge[0] is not None]  # type: ignore[attr-defined]
    return zip(edges, [gradient for gradient, needed in answers if needed], strict=True)


def _zeros(kind: Any) -> Tensor:
    return torch.zeros(kind.shape, dtype=kind.dtype, device=kind.device)


def _add(sums: dict[Edge, Tensor], edge: Edge, gradient: Tensor | None) -> None:
    """A node leaves it to the engine to undo broadcasting and promotion."""
    if edge[0] is not None and gradient is not None:
        kind = edge[0]._input_metadata[edge[1]]
        gradient = gradient if list(gradient.shape) == list(kind.shape) else gradient.sum_to_size(kind.shape)
        gradient = gradient.to(kind.dtype)
        sums[edge] = sums[edge] + gradient if edge in sums else gradient

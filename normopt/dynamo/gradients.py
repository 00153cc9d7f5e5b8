"""Serve a caller who has forgotten `no_grad` with a program, and one who wants gradients with torch's own."""

import functools
from typing import Any

import torch
from torch import Tensor, fx

from normopt.dynamo.inputs import Programs, example_of
from normopt.host.progress import log
from normopt.ops import backend


class Recomputing:
    """Runs the program until a backward pass comes. That one, and each call after it, runs torch's graph."""

    def __init__(self, module: fx.GraphModule, programs: Programs) -> None:
        self.function, self.programs = module.forward, programs
        outputs: Any = module.graph.output_node().args[0]
        self.wanted = [n for n, node in enumerate(outputs) if getattr(example_of(node), "requires_grad", False)]
        self.runs_programs: bool | None = None

    def __call__(self, *args: Any) -> Any:
        if self.runs_programs is False or _is_observed():
            return self.function(*args)
        if self.runs_programs is None:
            self.runs_programs = self._may_recompute(args)
            return self(*args)
        if not self.wanted:
            with torch.no_grad():
                return self.programs(*args)
        # The caller may write to an input before the backward pass.
        return _Recomputed.apply(self, *[x.clone() if n in self.programs.tensors else x for n, x in enumerate(args)])

    def _may_recompute(self, args: tuple[Any, ...]) -> bool:
        """Not with two outputs that have gradients: autograd would not know that one comes from the other."""
        if not self.programs.is_pure(args):
            return False
        has_leaves = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args)
        if len(self.wanted) > has_leaves:
            _advise_no_grad()
        return len(self.wanted) <= has_leaves


@functools.cache
def _advise_no_grad() -> None:
    log.warning("normopt: a graph runs on torch's operators, to record gradients. For inference, use torch.no_grad().")


def _is_observed() -> bool:
    """Checkpointing, for one, counts the tensors that a call saves."""
    has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)  # type: ignore[attr-defined]
    return bool(has_hooks or backend.obstacle() or torch._C._is_any_autocast_enabled())


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: Recomputing, *args: Any) -> tuple[Any, ...]:
        ctx.graph, ctx.numbers = graph, [None if isinstance(x, Tensor) else x for x in args]
        ctx.save_for_backward(*[x if isinstance(x, Tensor) else None for x in args])
        # Autograd allows no write to an output that is a view.
        outputs = [y.clone() if n in graph.wanted else y for n, y in enumerate(graph.programs(*args))]
        others = (y for n, y in enumerate(outputs) if n not in graph.wanted and isinstance(y, Tensor))
        ctx.mark_non_differentiable(*others)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Any, ...]:
        ctx.graph.runs_programs, [place], needed = False, ctx.graph.wanted, ctx.needs_input_grad[1:]
        with torch.enable_grad(), torch.autocast("cpu", enabled=False):
            # Views end this inner pass before it reaches a tensor's hooks or its history.
            args = [
                number if x is None else x.view_as(x) for x, number in zip(ctx.saved_tensors, ctx.numbers, strict=True)
            ]
            output = ctx.graph.function(*args)[place]
        leaves = [x for x, is_needed in zip(args, needed, strict=True) if is_needed]
        twice = torch.is_grad_enabled()
        found = iter(torch.autograd.grad(output, leaves, gradients[place], create_graph=twice, allow_unused=True))
        return None, *[next(found) if is_needed else None for is_needed in needed]

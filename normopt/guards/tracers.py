"""Decide on a call while one of torch's tracers or modes is watching, without being seen."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch._subclasses import FakeTensor
from torch.overrides import _pop_mode_temporarily
from torch.utils._python_dispatch import _disable_current_modes

from normopt import trees
from normopt.ops.observers import observer

T = TypeVar("T")
compiler_listens = (
    torch._C._dynamo.eval_frame.get_eval_frame_callback
)  # as in a function that torch.compile has skipped


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        set_tracing = torch._C._set_tracing_state  # type: ignore[attr-defined]
        stack.callback(set_tracing, torch._C._get_tracing_state())
        set_tracing(None)
        stack.enter_context(_disable_current_modes())
        stack.enter_context(torch._C._DisableFuncTorch())
        for _ in range(torch._C._len_torch_function_stack()):
            stack.enter_context(_pop_mode_temporarily())
        yield


def decide(route: Callable[..., T], module: Any, method: str, args: Any, keywords: Any) -> T:
    if not observer():
        return route(module, method, args, keywords, False)
    hollow = any(isinstance(x, FakeTensor) for x in trees.tensors((args, keywords)))
    if hollow or torch.compiler.is_exporting() or torch._C._are_functorch_transforms_active():
        return route(module, method, args, keywords, True)
    with unobserved():
        return route(module, method, args, keywords, False)


def concrete(shapes: tuple[Any, ...]) -> tuple[Any, ...]:
    """With the example's sizes in place of symbolic ones. `int` would fix them in the traced program."""
    return tuple(tuple(n.node.hint if isinstance(n, torch.SymInt) else n for n in shape) for shape in shapes)


def compile_again_unless(holds: Callable[[], bool]) -> None:
    """Make this one of the guards of the graph that Dynamo is making, if it is."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource
    from torch._guards import TracingContext

    def add(builder: Any, guard: Any) -> None:
        add_guard, arguments = builder.guard_manager.root.add_lambda_guard, (lambda _: holds(), ["normopt's guards"])
        add_guard(*arguments, *[None] * ("arg2" in add_guard.__doc__))  # a later torch takes a stack too

    if TracingContext.try_get() is not None and not torch.compiler.is_exporting():
        install_guard(GlobalStateSource().make_guard(add))

"""What the recorder and the tracer share of torch's dispatch modes."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OperatorMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would import its compiler, which takes seconds


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    functions = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    operators = [torch._C._pop_torch_dispatch_stack(None) for _ in range(torch._C._len_torch_dispatch_stack())]
    try:
        yield
    finally:
        for mode in reversed(operators):
            torch._C._push_on_torch_dispatch_stack(mode)
        for mode in reversed(functions):
            torch.overrides._push_mode(mode)


@functools.cache
def is_composite(operator: Any) -> bool:
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return operator.namespace == "aten" and has("CompositeImplicitAutograd") and not has("CPU")

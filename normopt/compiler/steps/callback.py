"""The steps that run in Python. No rewrite changes their views."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from normopt.compiler.recording import Kernel, Op, arguments_of, map_arguments
from normopt.compiler.steps.base import Memory, Step
from normopt.compiler.views import View
from normopt.kernels import Unsupported
from normopt.ops import backend


@dataclass(frozen=True, eq=False)
class Boundary(Step):
    """Stands for the caller, who writes the inputs and reads the outputs."""

    reads: list[View] = ()  # type: ignore[assignment]
    writes: list[View] = ()  # type: ignore[assignment]

    def mapped(self, function: Any) -> None:
        return None


@dataclass(frozen=True, eq=False)
class Callback(Step):
    """An operator that has no kernel, and runs as it was recorded."""

    op: Op

    @functools.cached_property
    def reads(self) -> list[View]:
        return arguments_of(View, (self.op.args, self.op.keywords))

    @functools.cached_property
    def writes(self) -> list[View]:
        return [*self.op.outputs, *self.op.written]

    def mapped(self, function: Any) -> None:
        return None

    @property
    def mixes(self) -> bool:
        return isinstance(function := self.op.function, Kernel) or function._opname in ("convolution", "addmm")

    @property
    def may_raise(self) -> bool:
        """For some values, as for an index out of range or a division of integers by zero."""
        return any(view.dtype in (torch.int32, torch.int64) for view in self.reads)

    @property
    def function(self) -> Callable[..., Any]:
        function = self.op.function
        return functools.partial(backend.run, *function) if isinstance(function, Kernel) else function

    def call(self, memory: Memory) -> Callable[[], None]:
        function, changed = self.function, {view.buffer for view in self.op.written}
        args, keywords = map_arguments(memory.tensor, View, (self.op.args, self.op.keywords))
        places = [None if view.buffer in changed else memory.tensor(view) for view in self.op.outputs]

        def run() -> None:
            try:
                results = function(*args, **keywords)
            except Exception as error:  # as for an index out of range, which the model's code may catch
                raise Unsupported("an operator raises for these values") from error
            for place, result in zip(places, arguments_of(Tensor, results), strict=True):
                if place is not None:
                    place.copy_(result)

        return run

    def __str__(self) -> str:
        function = self.op.function
        return f"{super().__str__()}: {function.reference.__name__ if isinstance(function, Kernel) else function}"

"""The steps that run in Python. No rewrite changes their views."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from normopt.compiler.recording import Kernel, Op, arguments_of, map_arguments
from normopt.compiler.sizes import Size, evaluated
from normopt.compiler.steps.base import Call, Step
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
    def function(self) -> Callable[..., Any]:
        function = self.op.function
        return functools.partial(backend.run, *function) if isinstance(function, Kernel) else function

    @functools.cached_property
    def operands(self) -> list[View]:
        return [*self.reads, *self.op.outputs]

    def call(self) -> Call:
        return {"kernel": "host", "id": self, "views": self.operands}

    def run(self, tensors: list[Tensor], sizes: Mapping[str, int]) -> None:
        """On the tensors of its `operands`."""
        remaining, changed = iter(tensors), {view.buffer for view in self.op.written}
        given = map_arguments(lambda _: next(remaining), View, (self.op.args, self.op.keywords))
        args, keywords = map_arguments(lambda size: evaluated(size, sizes), Size, given) if sizes else given
        try:
            results = self.function(*args, **keywords)
        except Exception as error:  # as for an index out of range, which the model's code may catch
            raise Unsupported("an operator raises for these values") from error
        for view, place, result in zip(self.op.outputs, remaining, arguments_of(Tensor, results), strict=True):
            if place.shape != result.shape:
                raise Unsupported("an operator gives another shape than was expected")
            if view.buffer not in changed:
                place.copy_(result)

    def __str__(self) -> str:
        function = self.op.function
        return f"{super().__str__()}: {function.reference.__name__ if isinstance(function, Kernel) else function}"

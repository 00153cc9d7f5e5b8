"""Compile a call with as many of its axes open as its code and the kernels allow."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from normopt.compiler.graph import Graph
from normopt.compiler.lowering import Lowering
from normopt.compiler.program import Program
from normopt.compiler.recording import Recording
from normopt.compiler.rewrites import REWRITES
from normopt.compiler.steps.base import Step
from normopt.compiler.steps.callback import Callback
from normopt.compiler.tracing.tracer import trace
from normopt.compiler.views import View

Names = Sequence[Mapping[int, str]]  # the open axes of each input, by position
Fold = Callable[[Recording], Recording]


class Compiled(NamedTuple):
    recording: Recording
    steps: list[Step]  # between the two that stand for the caller
    outputs: list[View | Tensor]

    def program(self) -> Program:
        return Program(self.recording.axes, self.steps)

    def callbacks(self) -> list[Callback]:
        return [step for step in self.steps if isinstance(step, Callback)]

    def repeats_itself(self) -> bool:
        """Whether it calls torch for something that would be a constant at a fixed size."""
        varying = {view.buffer for view in self.recording.inputs}
        for step in self.steps[1:-1]:
            if any(view.buffer in varying for view in step.reads):
                varying.update(view.buffer for view in step.writes)
            elif isinstance(step, Callback):
                return True
        return False


def compiled(
    recording: Recording, winograd: bool = True, exact_masks: bool = True, fold: Fold | None = None
) -> Compiled:
    recording = fold(recording) if fold else recording
    lowered = Lowering(recording, winograd, exact_masks)
    graph = Graph(lowered.steps)
    for rewrite in REWRITES:
        rewrite(graph)
    return Compiled(recording, graph.steps(), lowered.outputs)


def attempts(
    call: Callable[[list[Tensor]], Any], inputs: list[Tensor], choices: Iterable[Names], **options: Any
) -> Iterator[Compiled | Exception]:
    """For each choice of axes in turn. Code may fail on an open size, as when it looks that up in a dict."""
    for names in choices:
        try:
            yield compiled(trace(call, inputs, names), **options)
        except Exception as error:
            yield error

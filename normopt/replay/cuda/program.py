"""A plan's steps as launches, for a capture to record."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from normopt.compiler.recording import Op, Recording, arguments_of, map_arguments
from normopt.compiler.sizes import all_closed
from normopt.compiler.steps.base import Step
from normopt.compiler.steps.callback import Callback
from normopt.compiler.views import Buffer, View
from normopt.ops.trials import TORCH
from normopt.replay.cuda import contenders
from normopt.replay.cuda.lowering import lower
from normopt.replay.cuda.memory import Memory
from normopt.replay.cuda.steps import Fused


class Program:
    """Its first run holds the trials. Without kernels, it is the operators as they were recorded."""

    def __init__(self, recording: Recording, device: torch.device, with_kernels: bool) -> None:
        self._steps, self._outputs = lower(recording, device, with_kernels)
        self._winners: dict[Step, str] = {}
        self._recording, self._device = recording, device
        self._trials: dict[Hashable, str] = {}
        returned = {view.buffer for view in arguments_of(View, self._outputs)}
        self._read = returned | {view.buffer for step in self._steps for view in step.reads}
        last = {view.buffer: step for step in self._steps for view in (*step.reads, *step.writes)}
        self._dying: dict[Step, list[Buffer]] = defaultdict(list)
        for buffer in last.keys() - returned:
            self._dying[last[buffer]].append(buffer)

    @torch.no_grad()
    def __call__(self, inputs: list[Tensor]) -> list[Tensor]:
        memory = Memory(self._device)
        for view, x in zip(self._recording.inputs, inputs, strict=True):
            memory.put(view, x)
        for step in self._steps:
            if isinstance(step, Callback):
                self._call_torch(step.function, step.op, memory)
            else:
                assert isinstance(step, Fused)
                contenders.contenders(step)[self._winner(step, memory)](memory)
            memory.free(self._dying[step])
        outputs = zip(self._outputs, self._recording.strides, strict=True)
        return [
            memory.tensor(x).as_strided(all_closed(x.shape), all_closed(strides)) if isinstance(x, View) else x
            for x, strides in outputs
        ]

    def summary(self) -> list[tuple[str, str]]:
        """Each step's kind, and the contender that runs it."""
        return [
            (type(step.producer or step.epilogue).__name__, self._winners[step])
            if isinstance(step, Fused)
            else ("Operator", TORCH)
            for step in self._steps
        ]

    def _winner(self, step: Fused, memory: Memory) -> str:
        if step not in self._winners:
            if (form := contenders.form_of(step)) not in self._trials:
                self._trials[form] = contenders.choose(step, memory)
            self._winners[step] = self._trials[form]
        return self._winners[step]

    def _call_torch(self, function: Callable[..., Any], op: Op, memory: Memory) -> None:
        args, keywords = map_arguments(memory.tensor, View, (op.args, op.keywords))
        wanted = self._read - {view.buffer for view in op.written}
        for view, result in zip(op.outputs, arguments_of(Tensor, function(*args, **keywords)), strict=True):
            if view.buffer in wanted:
                memory.put(view, result)

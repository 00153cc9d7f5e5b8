"""Plans for the CPU: lower a recording, rewrite its steps, and run them as native programs over an arena."""

import itertools
import time
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from normopt.compiler.graph import Graph
from normopt.compiler.lowering import Lowering
from normopt.compiler.recording import Recording
from normopt.compiler.rewrites import REWRITES
from normopt.compiler.steps.base import Step
from normopt.compiler.views import Buffer, View
from normopt.ops import backend, native, seals
from normopt.ops.native import memory
from normopt.replay import arena


class CpuPlanner:
    spelt_out = frozenset([native.batch_norm_act, native.concat_batch_norm_act, native.adaptive_avg_pool2d])
    bakes_weights = True

    def __init__(self, winograd: bool = True) -> None:
        self.winograd = winograd
        # A model's plans share one workspace, and one more for each further thread that calls at the same time.
        self.idle: list[_Workspace] = []
        memory.keepers.add(self)

    def release(self) -> None:
        self.idle.clear()

    def takes(self, x: Tensor) -> bool:
        return x.is_cpu

    def setting(self, x: Tensor) -> None:
        return None

    def why_not_now(self) -> None:
        return None

    def plan(self, recording: Recording, call: Callable[[list[Tensor]], Any], inputs: list[Tensor]) -> "CpuPlan":
        return CpuPlan(backend.chosen_kernels(), recording, self.idle)


class CpuPlan:
    def __init__(self, kernels: Any, recording: Recording, idle: list["_Workspace"]) -> None:
        lowered = Lowering(kernels, recording)
        graph = Graph(lowered.steps)
        for rewrite in REWRITES:
            rewrite(graph)
        steps = graph.steps()
        self.offsets, self.size = arena.place(steps)
        self.steps = steps[1:-1]
        self.tolerance = max(step.tolerance for step in steps)
        self.kernels, self.threads = kernels, torch.get_num_threads()
        self.inputs, self.outputs = recording.inputs, list(zip(lowered.outputs, recording.strides, strict=True))
        self._assemble, self._idle = recording.assemble, idle

    def __call__(self, inputs: list[Tensor], seconds: list[float] | None = None) -> Any:
        """If `seconds` is given, each step's time is added to it."""
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = _Workspace()
        try:
            return self._assemble((workspace.programs.get(self) or workspace.bind(self)).run(inputs, seconds))
        finally:
            self._idle.append(workspace)


class _Workspace:
    def __init__(self) -> None:
        self.programs: weakref.WeakKeyDictionary[CpuPlan, _Program] = weakref.WeakKeyDictionary()
        self._arena: Tensor | None = None

    def bind(self, plan: CpuPlan) -> "_Program":
        with torch.inference_mode(False), torch.no_grad():
            size = max(other.size for other in (plan, *self.programs))
            if self._arena is None or not size <= len(self._arena) <= 2 * size:
                self.programs.clear()
                self._arena = None
                self._arena = memory.allocate(plan.kernels, memory.contiguous(size // 4)).view(torch.uint8)
            return self.programs.setdefault(plan, _Program(plan, places(self._arena, plan.offsets)))


def places(block: Tensor, offsets: dict[Buffer, int]) -> dict[Buffer, Tensor]:
    return {buffer: block[offset : offset + buffer.size] for buffer, offset in offsets.items()}


class _Program:
    """A plan with every address filled in."""

    def __init__(self, plan: CpuPlan, buffers: dict[Buffer, Tensor]) -> None:
        self.kernels: ModuleType = plan.kernels
        self.threads = plan.threads
        self._buffers = buffers
        self._kept: list[Any] = [plan.steps]
        self._inputs = [self.tensor(view) for view in plan.inputs]
        # Outputs that share memory go on doing so, so each buffer is copied once, and whole.
        views = [x for x, _ in plan.outputs if isinstance(x, View)]
        self._sources = {(x.buffer, x.dtype): buffers[x.buffer].view(x.dtype) for x in views}
        self._outputs = plan.outputs
        self._parts: list[tuple[Any, int]] = []  # a native program and its number of steps, or a Python function and 0
        for native_calls, calls in itertools.groupby(map(self._call, plan.steps), lambda call: type(call) is tuple):
            run = tuple(calls)
            self._parts += [(self.kernels.program(run), len(run))] if native_calls else [(call, 0) for call in run]

    def _call(self, step: Step) -> Any:
        return step.call(self)

    def address(self, x: View | Tensor | None) -> int:
        if isinstance(x, View):
            return seals.address(self._start(x.buffer)) + x.offset * x.dtype.itemsize
        self._kept.append(x)
        return 0 if x is None else seals.address(x)

    def _start(self, buffer: Buffer) -> Tensor:
        return self._buffers[buffer] if buffer.data is None else buffer.data

    def tensor(self, view: View) -> Tensor:
        return view.over(self._start(view.buffer))

    def run(self, inputs: list[Tensor], seconds: list[float] | None) -> list[Tensor]:
        for place, x in zip(self._inputs, inputs, strict=True):
            place.copy_(x)
        for part, steps in self._parts:
            if seconds is not None:
                seconds += self._timed(part, steps)
            elif steps:
                self.kernels.execute(part, self.threads, 0)
            else:
                part()
        return self._results()

    def _timed(self, part: Any, steps: int) -> list[float]:
        times, start = torch.zeros(steps, dtype=torch.float64, device="cpu"), time.perf_counter()
        self.kernels.execute(part, self.threads, times.data_ptr()) if steps else part()
        return times.tolist() or [time.perf_counter() - start]

    def _results(self) -> list[Tensor]:
        copies = {key: memory.copy(self.kernels, source) for key, source in self._sources.items()}
        return [
            copies[x.buffer, x.dtype].as_strided(x.shape, strides, x.offset) if isinstance(x, View) else x.clone()
            for x, strides in self._outputs
        ]

"""Measure how much of a call runs in the kernels, and who spends the rest."""

import collections
from dataclasses import dataclass
from time import perf_counter
from types import FrameType
from typing import Any

from torch import nn

from normopt import trees
from normopt.compiler.recording import Kernel
from normopt.compiler.steps.callback import Callback
from normopt.graph.calls import Inputs, invoke
from normopt.graph.profiling import profiled
from normopt.ops import backend
from normopt.replay.cpu import CpuPlan
from normopt.replay.trial import warm

_MODULE, _PLAN, _CALLBACK = nn.Module._call_impl.__code__, CpuPlan.__call__.__code__, Callback.run.__code__
_MOST_NAMED = 4
_WHOLE = "(model)"


@dataclass(frozen=True)
class Coverage:
    """Shares of the time of one call at the example's shape, the largest first. What is left starts the programs."""

    compiled: float
    python: dict[str, float]  # by the path of each module whose own code runs
    callbacks: dict[str, float]  # by each operator for which a program calls torch

    def text(self) -> str:
        parts = [f"{self.compiled:.0%} of a call's time"]
        for lead, shares in ("Python runs", self.python), ("torch runs", self.callbacks):
            names = [f"{name} ({f'{x:.0%}' if x >= 0.01 else 'under 1%'})" for name, x in shares.items()]
            more = f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
            parts += [f"{lead} {', '.join(names[:_MOST_NAMED])}{more}"] * bool(names)
        return "; ".join(parts if len(parts) > 1 else [*parts, "the rest starts the program"])


class _Clock:
    """Listens to Python's calls, and charges the time between two to whoever is innermost."""

    def __init__(self, model: nn.Module) -> None:
        self._paths = {module: path or _WHOLE for path, module in model.named_modules()}
        self._kernels = backend.chosen_kernels()
        self._payers: list[tuple[str, str]] = [("python", _WHOLE)]
        self._since = perf_counter()
        self.seconds: dict[tuple[str, str], float] = collections.defaultdict(float)
        self.planned: set[tuple[str, str]] = set()

    def _payer(self, frame: FrameType) -> tuple[str, str]:
        own = frame.f_locals["self"]
        if frame.f_code is _MODULE:
            return ("python", self._paths[own]) if own in self._paths else self._payers[-1]
        if frame.f_code is _PLAN:
            self.planned.add(self._payers[-1])
            return "start", ""
        function = own.op.function
        return "callback", function.reference.__name__ if isinstance(function, Kernel) else function._opname

    def event(self, frame: FrameType, event: str, function: Any) -> None:
        self.seconds[self._payers[-1]] += perf_counter() - self._since
        if event.startswith("c_"):
            if getattr(function, "__self__", None) is self._kernels and function.__name__ != "digest":
                self._payers.append(("kernel", "")) if event == "c_call" else self._payers.pop()
        elif (code := frame.f_code) is _MODULE or code is _PLAN or code is _CALLBACK:
            self._payers.append(self._payer(frame)) if event == "call" else self._payers.pop()
        self._since = perf_counter()  # the listener's own time is nobody's


def measure(model: nn.Module, example: Inputs) -> Coverage:
    """Of a model that is being replayed. It is called several times."""
    warm(model, lambda: invoke(model, *trees.fresh(example)))
    clocks = []
    for _ in range(2):  # the first call of a plan reads its weights again
        inputs = trees.fresh(example)
        clocks.append(clock := _Clock(model))
        with profiled(clock.event):
            invoke(model, *inputs)
    clock = min(clocks, key=lambda clock: sum(clock.seconds.values()))
    total = sum(clock.seconds.values())
    ranked = sorted((item for item in clock.seconds.items() if item[0] not in clock.planned), key=lambda x: -x[1])

    def shares(kind: str) -> dict[str, float]:
        return {name: round(seconds / total, 4) for (own, name), seconds in ranked if own == kind}

    return Coverage(shares("kernel").get("", 0.0), shares("python"), shares("callback"))

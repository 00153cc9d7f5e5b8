"""The original model as a judge: in float64 for the truth, and in the working dtype for its own rounding."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from normopt import trees
from normopt.errors import InputError, summary
from normopt.graph.calls import Inputs, invoke
from normopt.graph.modules import cast, duplicate, float_dtype
from normopt.verification.captures import Capture, capturing, watchable
from normopt.verification.compare import (
    LOOSEST_DEFAULT,
    NOT_A_TENSOR,
    Expected,
    dtype_name,
    is_wide,
    named_numbers,
    relative_error,
)
from normopt.verification.detections import align, detection_groups
from normopt.verification.distribution import sample_runs
from normopt.verification.float64 import in_float64
from normopt.verification.imprecision import describe_loss, finding_overflow
from normopt.verification.running import Call, Run, observe, run, run_once

_REROUNDINGS = 8


class Reference:
    def __init__(self, original: Callable[..., Any], dtype: torch.dtype, widen: bool = True) -> None:
        """Without `widen`, its run in `dtype` counts as the truth. That is quick, and allows for no rounding."""
        self.original: Any = original
        self.dtype = dtype
        self.notices: list[str] = []
        self.writes_state = False  # whether a run has changed the original, if only by filling a cache
        self.remembers = False  # whether a call has been seen to change the next one's answer
        self._loss: str | None = None
        self._inner: tuple[Inputs, list[Capture], list[Capture]] | None = None
        self._exact_dtype = torch.float64 if isinstance(original, nn.Module) else dtype
        self.rounded: Any = original
        if float_dtype(original) not in (None, dtype):
            self.rounded = cast(duplicate(original), dtype)  # type: ignore[type-var]
        if not widen:
            self.exact, self._exact_dtype = self.rounded, dtype

    @functools.cached_property
    def exact(self) -> Any:
        """Made at the first need, which stored probes never have."""
        is_widened = isinstance(self.original, nn.Module) and float_dtype(self.original) != torch.float64
        return in_float64(self.original) if is_widened else self.original

    def note(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)

    def run_exact(self, inputs: Inputs, call: Call) -> Any:
        """`call(model, *inputs)` on the most precise form of the original that runs."""
        while True:
            try:
                return run(self.exact, inputs, self._exact_dtype, call)
            except Exception as error:
                if self.exact is self.original:
                    raise
                self.exact, self._exact_dtype = self.original, float_dtype(self.original) or self.dtype
                self.note(
                    f"The original does not run in float64 ({summary(error)}), "
                    f"so its {dtype_name(self._exact_dtype)} result is the reference."
                )

    def run_rounded(self, inputs: Inputs, call: Call) -> Any:
        return self._observe(inputs, call).output

    def _observe(self, inputs: Inputs, call: Call) -> Run:
        try:
            return observe(self.rounded, inputs, self.dtype, call)
        except Exception as error:
            shapes = ", ".join(str(list(x.shape)) for x in trees.tensors(inputs))
            raise InputError(
                f"The original model fails on {dtype_name(self.dtype)} inputs of shape {shapes}: {summary(error)}"
            ) from error

    def inner_tensors(self, inputs: Inputs) -> tuple[list[Capture], list[Capture]]:
        """Samples of what each module returns: the exact ones, and those in the working dtype."""
        kept, self._inner = self._inner, None
        if kept and kept[0] is inputs:
            return kept[1:]
        outputs = capturing(watchable(self.exact), self.dtype)
        return self.run_exact(inputs, outputs), self.run_rounded(inputs, outputs)

    def _sampling(self, call: Call, samples: list[Capture]) -> Call:
        """`call`, which also leaves in `samples` those of its last run."""

        def sampled(model: nn.Module, *inputs: Any) -> Any:
            outputs: list[Any] = []
            run = capturing(watchable(model), self.dtype, call=lambda *given: outputs.append(call(*given)))
            samples[:] = run(model, *inputs)
            return outputs.pop()

        return sampled

    def expect(self, inputs: Inputs, call: Call = invoke, inner: bool = False) -> Expected:
        """With `inner`, the same two runs also serve the next `inner_tensors`, if that is for the probe's inputs."""
        inputs = trees.fresh(inputs, self.dtype)  # rounded first, so that both runs see the same numbers
        inner = inner and self.exact is not self.rounded and not any(map(_minds_hooks, self.original.modules()))
        samples: tuple[list[Capture], list[Capture]] = [], []
        exact_call, rounded_call = (self._sampling(call, own) if inner else call for own in samples)
        ran = self._observe(inputs, rounded_call)
        self.writes_state |= ran.wrote
        rounded = named_numbers(ran.output)
        exact = rounded if self.exact is self.rounded else named_numbers(self.run_exact(inputs, exact_call))
        self._inner = (inputs, *samples) if inner else self._inner
        truth, own = align(exact, rounded)
        if not all(name in truth and x.shape == truth[name].shape for name, x in own.items()):
            exact = truth = own = rounded  # the precision changed a choice, such as which boxes are kept
        rounding = {name: min(relative_error(x, truth[name]), 1.0) for name, x in own.items()}
        worst = max(rounding.values(), default=0.0)
        overflow, cause = self._explain(inputs, call, worst) if is_wide(self.dtype, worst) else (False, None)
        if overflows := overflow and worst > LOOSEST_DEFAULT:
            rounding = {name: error if error <= LOOSEST_DEFAULT else 0.0 for name, error in rounding.items()}
        tensors = {name for name, leaf in trees.leaves(ran.output) if isinstance(leaf, torch.Tensor)}
        detections = tuple(detection_groups(rounded))
        lined_up = {} if exact is rounded or overflows else rounded

        def runs() -> dict[str, torch.Tensor]:
            return sample_runs(lambda seed: run_once(self.rounded, inputs, self.dtype, call, seed).output)

        return Expected(
            inputs,
            {name: exact[name].cpu() for name in rounded},
            rounding,
            {name: dtype_name(x.dtype) if name in tensors else NOT_A_TENSOR for name, x in rounded.items()},
            trees.outline(ran.output),
            self.dtype,
            {
                name: x.cpu()
                for name, x in lined_up.items()
                if x.is_floating_point() and not name.startswith(detections)
            },
            functools.cache(runs) if ran.drew else None,
            cause,
            overflows,
            call,
            rerounded=None if ran.drew or not lined_up else functools.cache(lambda: self._rerounded(inputs, call)),
        )

    def _rerounded(self, inputs: Inputs, call: Call) -> list[dict[str, torch.Tensor]]:
        """The outputs with each weight nudged by less than its last bit before it is rounded, as a rewrite does."""
        if not isinstance(self.original, nn.Module):
            return []
        twin, generator, runs = duplicate(self.rounded), torch.Generator().manual_seed(0), []
        exact = dict((*self.original.named_parameters(), *self.original.named_buffers()))
        own = (*twin.named_parameters(), *twin.named_buffers())
        pairs = [(exact[name], y) for name, y in own if name in exact and y.is_floating_point()]
        for _ in range(_REROUNDINGS if pairs else 0):
            with torch.no_grad(), contextlib.suppress(RuntimeError, ValueError, AssertionError):
                for x, y in pairs:
                    nudge = (torch.rand(x.shape, generator=generator) - 0.5) * torch.finfo(y.dtype).eps
                    y.copy_(x.cpu().double() * (1 + nudge.double()))
                runs.append(named_numbers(run(twin, inputs, self.dtype, call)))
        return runs

    def _explain(self, inputs: Inputs, call: Call, error: float) -> tuple[bool, str | None]:
        """Whether the original overflows, and the cause of its large error. Runs that repeat an answer are spared."""
        if self.exact is self.rounded:
            return False, None
        may_overflow = self.dtype == torch.float16 or error > LOOSEST_DEFAULT
        if may_overflow and (place := self.run_rounded(inputs, finding_overflow(call))):
            return True, f"overflows {dtype_name(self.dtype)} at {place}"
        if self._loss is None:
            outputs = capturing(watchable(self.original), self.dtype, call=call)
            self._loss = describe_loss(self.run_rounded(inputs, outputs), self.run_exact(inputs, outputs), error)
        return False, self._loss


def _minds_hooks(module: nn.Module) -> bool:
    """torch's encoder leaves its fast path for them, and so may a `forward` that has been patched."""
    return isinstance(module, nn.TransformerEncoderLayer) or "forward" in vars(module)

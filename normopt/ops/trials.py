"""Decide, for one layer and one form of input, which kernel may stand in for torch's operators on a GPU, if any."""

import functools
import importlib
import math
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from normopt.errors import is_out_of_memory, summary
from normopt.host import launches
from normopt.kernels import Unsupported, require_cuda
from normopt.ops import cudnn
from normopt.ops.backend import obstacle
from normopt.ops.native.gradients import any_requires_grad
from normopt.ops.reference import conv_act

# Arguments for a kernel and its reference, from the layer's input, its residual and what else varies from call to call.
Arguments = Callable[[Tensor, Tensor | None, Any], tuple[Any, ...]]

TORCH, TRITON, CUDNN = "torch", "Triton", "cuDNN"
NOTHING_TO_FUSE = "nothing follows the convolution"
# A model that meets new sizes all the time, such as a detector, would otherwise never be done with trials.
MOST_TRIALS = 16
_LEAST_SPEEDUP = 1.02


@dataclass
class Trial:
    """Kernels go by their maker's name."""

    right: list[str] = field(default_factory=list)
    problems: dict[str, str] = field(default_factory=dict)  # why each of the others is not
    timed: bool = False
    launched: str = TORCH  # the fastest when Python launches it
    captured: str = TORCH  # the fastest in a CUDA graph of the user's own, where only the device's time counts

    def strike(self, maker: str, problem: str) -> None:
        self.right = [other for other in self.right if other != maker]
        self.problems[maker] = problem
        self.launched, self.captured = (TORCH if won == maker else won for won in (self.launched, self.captured))


def rounds_to_tf32(device: torch.device, convolution: bool) -> bool:
    """Whether torch's float32 convolutions may, or else its matrix products."""
    backends: Any = torch.backends
    switch = backends.cudnn.conv if convolution else backends.cuda.matmul
    return device.type == "cuda" and switch.fp32_precision == "tf32"


def allowed_error(dtype: torch.dtype, own: float, tf32: bool) -> float:
    """For a kernel, as a share of the result's scale. `own` is the error of torch's operators in that dtype."""
    return max(torch.finfo(dtype).eps, 1e-3 if tf32 else 2e-5, 2 * own if own < 0.05 else 0)


@functools.cache
def kernel_of(maker: str, name: str) -> Callable[..., Tensor]:
    if maker == CUDNN:
        return getattr(cudnn, name)
    require_cuda()
    return getattr(importlib.import_module("normopt.ops.triton"), name)


def _form(x: Tensor) -> tuple[Any, ...]:
    """All that decides which compiled kernel runs, and how long it takes."""
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16


def _is_captured(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


class Switch:
    """Runs `reference`, or a kernel of the same name where a trial on this very form of input has gone its way."""

    def __init__(self, reference: Callable[..., Tensor], device_type: str, makers: tuple[str, ...] = (TRITON,)) -> None:
        self.reference = reference
        self.device_type = device_type
        self.makers = tuple(maker for maker in makers if maker != CUDNN or self.reference is conv_act)
        self.trials: dict[Hashable, Trial] = {}
        self.forced: str | None = None  # a maker whose kernel runs wherever it is right, for checking a whole model

    def __reduce__(self) -> tuple[Any, ...]:
        """Without the trials, since a copy may land on another machine."""
        return Switch, (self.reference, self.device_type, self.makers), {"forced": self.forced}

    def serves(self, layer: torch.nn.Module, x: Tensor, residual: Tensor | None = None) -> bool:
        """Whether this is eager inference on plain tensors on the GPU. Trials cover nothing else."""
        if obstacle() or type(x) is not Tensor or (residual is not None and type(residual) is not Tensor):
            return False
        if not (x.is_cuda if self.device_type == "cuda" else x.is_cpu) or x.is_nested or x.layout is not torch.strided:
            return False
        recorded = torch.is_grad_enabled() and any_requires_grad(x, residual, *layer._parameters.values())
        return not recorded and not torch.is_autocast_enabled(self.device_type)

    def run(self, arguments: Arguments, x: Tensor, residual: Tensor | None, settings: Hashable) -> Tensor:
        key = _form(x), None if residual is None else _form(residual), settings
        trial = self.trials.get(key)
        if trial is None or not (trial.timed or self.forced):
            if _is_captured(x) or (trial is None and len(self.trials) >= MOST_TRIALS):  # a trial would break a capture
                return self.reference(*arguments(x, residual, settings))
            trial = self.trials[key] = self._try(trial, arguments, x, residual, settings)
        if self.forced:
            maker = self.forced if self.forced in trial.right else TORCH
        elif (maker := trial.launched) != trial.captured and _is_captured(x):
            maker = trial.captured
        if maker != TORCH:
            try:
                return kernel_of(maker, self.reference.__name__)(*arguments(x, residual, settings))
            except Unsupported:
                pass  # a parameter has been replaced since
            except Exception as error:  # a launch that fails has written nothing that is kept
                if not is_out_of_memory(error):  # which may pass
                    trial.strike(maker, self._failed(maker, summary(error)))
        return self.reference(*arguments(x, residual, settings))

    def _try(
        self, trial: Trial | None, arguments: Arguments, x: Tensor, residual: Tensor | None, settings: Any
    ) -> Trial:
        """On noise, because a warm-up input of zeros would show nothing."""
        try:
            generator = torch.Generator(x.device).manual_seed(0)
            noise = arguments(_noise(x, generator), None if residual is None else _noise(residual, generator), settings)
            trial = trial or self._check(noise)
            if not self.forced:
                self._time(trial, noise)
        except Exception as error:  # memory, or an input that torch refuses too and is about to say so itself
            for maker in trial.right if trial else ():
                self._failed(maker, summary(error))
            return Trial(problems=dict.fromkeys(self.makers, summary(error)), timed=True)
        return trial

    def _check(self, noise: tuple[Any, ...]) -> Trial:
        trial, standard = Trial(), _Standard(self.reference, noise)
        for maker in self.makers:
            try:
                kernel = kernel_of(maker, self.reference.__name__)
                problem = standard.error_of(kernel)
                problem = self._failed(maker, problem) if problem else standard.nan_lost_by(kernel)
            except Unsupported as reason:
                problem = str(reason)
            except Exception as error:  # Triton, its compilers, cuDNN and the driver each have their own kinds
                problem = self._failed(maker, summary(error))
            trial.strike(maker, problem) if problem else trial.right.append(maker)
        return trial

    def _time(self, trial: Trial, noise: tuple[Any, ...]) -> None:
        trial.timed = True
        if kernels := {
            maker: kernel_of(maker, self.reference.__name__) for maker in trial.right if maker in self.makers
        }:
            calls = {name: functools.partial(f, *noise) for name, f in {TORCH: self.reference, **kernels}.items()}
            costs = launches.time_launches(calls, noise[0].device)
            handicap = dict.fromkeys(kernels, _LEAST_SPEEDUP)
            trial.launched = min(costs, key=lambda name: costs[name].launched * handicap.get(name, 1))
            trial.captured = min(costs, key=lambda name: costs[name].device * handicap.get(name, 1))

    def _failed(self, maker: str, problem: str) -> str:
        name = self.reference.__name__
        warnings.warn(f"The {maker} kernel {name} failed ({problem}), so that layer does without it.", stacklevel=1)
        return problem


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    """Random values with the strides and the alignment of `like`."""
    start = like.data_ptr() % 16 // like.element_size()
    span = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    memory = torch.randn(start + span, generator=generator, dtype=like.dtype, device=like.device)
    return memory.as_strided(like.shape, like.stride(), start)


class _Standard:
    """What torch's operators give in float32, and how far from that a kernel may be."""

    def __init__(self, reference: Callable[..., Tensor], arguments: tuple[Any, ...]) -> None:
        self.arguments, x = arguments, arguments[0]
        self.expected = reference(*(a.float() if isinstance(a, Tensor) else a for a in arguments))
        self.scale = self.expected.abs().max().item() or 1.0
        tf32 = reference is conv_act and rounds_to_tf32(x.device, convolution=True)
        self.allowed = allowed_error(x.dtype, self._error(reference(*arguments)), tf32)

    def _error(self, actual: Tensor) -> float:
        if actual.shape != self.expected.shape or actual.dtype != self.arguments[0].dtype:
            return math.inf
        return (actual - self.expected).abs_().max().item() / self.scale

    def error_of(self, kernel: Callable[..., Tensor]) -> str | None:
        if (error := self._error(kernel(*self.arguments))) <= self.allowed:
            return None
        return f"its result is off by {error:.1e} of its scale, and {self.allowed:.1e} is allowed"

    def nan_lost_by(self, kernel: Callable[..., Tensor]) -> str | None:
        """A ReLU that is a plain `max` would answer a broken input with numbers."""
        x, *rest = self.arguments
        return None if kernel(torch.full_like(x, math.nan), *rest).isnan().any() else "it turns a NaN into a number"

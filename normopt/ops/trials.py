"""Decide, for one layer and one form of input, whether a Triton kernel may stand in for torch's operators."""

import functools
import importlib
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from normopt.errors import summary
from normopt.host import timing
from normopt.kernels import Unsupported, require_cuda
from normopt.ops.backend import obstacle
from normopt.ops.native.gradients import any_requires_grad

# Arguments for a kernel and its reference, from the layer's input, residual and activation.
Arguments = Callable[[Tensor, Tensor | None, str | None], tuple[Any, ...]]

# A model that meets new sizes all the time, such as a detector, would otherwise never be done with trials.
MOST_TRIALS = 16
_LEAST_SPEEDUP = 1.02


@dataclass
class Trial:
    problem: str | None = None  # why the kernel is not right
    speedup: float | None = None  # over torch's operators; None until it is timed

    @property
    def won(self) -> bool:
        return self.problem is None and self.speedup is not None and self.speedup >= _LEAST_SPEEDUP


@functools.cache
def _kernel(name: str) -> Callable[..., Tensor]:
    require_cuda()
    return getattr(importlib.import_module("normopt.ops.triton"), name)


def _form(x: Tensor) -> tuple[Any, ...]:
    """All that decides which compiled kernel runs, and how long it takes."""
    return x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % 16


class Switch:
    """Runs `reference`, or the kernel of the same name where a trial on this very form of input has gone its way."""

    def __init__(self, reference: Callable[..., Tensor], device_type: str) -> None:
        self.reference = reference
        self.device_type = device_type
        self.trials: dict[tuple[Any, ...], Trial] = {}
        self.regardless_of_speed = False  # for checking a whole model with every kernel that it may come to use

    def __reduce__(self) -> tuple[Any, ...]:
        return Switch, (self.reference, self.device_type)  # a copy may land on another machine

    def serves(self, layer: torch.nn.Module, x: Tensor, residual: Tensor | None = None) -> bool:
        """Whether this is eager inference on plain tensors on the GPU. Trials cover nothing else."""
        if obstacle() or type(x) is not Tensor or (residual is not None and type(residual) is not Tensor):
            return False
        if not (x.is_cuda if self.device_type == "cuda" else x.is_cpu) or x.is_nested or x.layout is not torch.strided:
            return False
        recorded = torch.is_grad_enabled() and any_requires_grad(x, residual, *layer._parameters.values())
        return not recorded and not torch.is_autocast_enabled(self.device_type)

    def run(self, arguments: Arguments, x: Tensor, residual: Tensor | None, act: str | None) -> Tensor:
        key = _form(x), None if residual is None else _form(residual), act
        trial = self.trials.get(key)
        if trial is None or (trial.speedup is None and trial.problem is None and not self.regardless_of_speed):
            trial = self._try(key, arguments, x, residual, act)
        if trial.won or (self.regardless_of_speed and trial.problem is None):
            try:
                return _kernel(self.reference.__name__)(*arguments(x, residual, act))
            except Unsupported:
                pass  # a parameter has been replaced since
            except Exception as error:  # a launch that fails has written nothing
                trial.problem = self._failed(error)
        return self.reference(*arguments(x, residual, act))

    def _try(
        self, key: tuple[Any, ...], arguments: Arguments, x: Tensor, residual: Tensor | None, act: str | None
    ) -> Trial:
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            return Trial("a CUDA graph is being captured, which a trial would break")
        if key not in self.trials and len(self.trials) >= MOST_TRIALS:
            return Trial("the layer has seen too many forms of input")
        try:
            kernel = _kernel(self.reference.__name__)
            # Noise, because a warm-up input of zeros would show nothing; and the kernel may overwrite its input.
            generator = torch.Generator(x.device).manual_seed(0)
            noise = arguments(_noise(x, generator), None if residual is None else _noise(residual, generator), act)
            trial = self.trials.get(key) or Trial(_compare(kernel, self.reference, noise))
            if trial.problem is None and not self.regardless_of_speed:
                calls = {
                    "kernel": functools.partial(kernel, *noise),
                    "torch": functools.partial(self.reference, *noise),
                }
                times = timing.time_interleaved(calls, seconds=0, turn=5e-4, device=x.device)
                trial.speedup = times["torch"].median / times["kernel"].median
        except Unsupported as reason:
            trial = Trial(str(reason))
        except Exception as error:  # Triton, its compilers and the driver each have their own kinds
            trial = Trial(self._failed(error))
        self.trials[key] = trial
        return trial

    def _failed(self, error: Exception) -> str:
        problem = summary(error)
        warnings.warn(
            f"The Triton kernel {self.reference.__name__} failed ({problem}); torch runs instead.", stacklevel=1
        )
        return problem


def _noise(like: Tensor, generator: torch.Generator) -> Tensor:
    """Random values with the strides and the alignment of `like`."""
    start = like.data_ptr() % 16 // like.element_size()
    span = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    memory = torch.randn(start + span, generator=generator, dtype=like.dtype, device=like.device)
    return memory.as_strided(like.shape, like.stride(), start)


def _compare(kernel: Callable[..., Tensor], reference: Callable[..., Tensor], arguments: tuple[Any, ...]) -> str | None:
    expected = reference(*(x.to(torch.float32, copy=True) if isinstance(x, Tensor) else x for x in arguments))
    actual = kernel(*arguments)
    # The kernel rounds once, which costs half an epsilon.
    allowed = max(torch.finfo(actual.dtype).eps, 2e-5)
    scale = expected.abs().max().item()
    error = (actual - expected).abs_().max().item()
    if error <= allowed * scale:
        return None
    warnings.warn(
        f"The Triton kernel {reference.__name__} is wrong on {actual.device}; torch runs instead.", stacklevel=1
    )
    return f"its result is off by {error / (scale or 1):.1e} of its scale ({allowed:.1e} is allowed)"

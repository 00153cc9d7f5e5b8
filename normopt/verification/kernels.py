"""Check the bundled kernels, forward and backward, on the calls that a training step makes.

They have no float64, so the step itself, which is compared in float64, never reaches them.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from normopt.graph.callers import Callers
from normopt.graph.modules import seeded
from normopt.host.autograd import own_backward
from normopt.ops import backend
from normopt.verification.compare import Tolerance, gaps, scale_of
from normopt.verification.verdict import Difference


@dataclass(frozen=True)
class KernelCall:
    path: str
    kernel: Callable[..., Any]
    reference: Callable[..., Any]
    args: tuple[Any, ...]
    differentiable: frozenset[int]  # positions in `args`


@contextlib.contextmanager
def kernel_calls(model: nn.Module) -> Iterator[dict[Any, KernelCall]]:
    """The first call of each kind and shape that is made while a torch function mode is active."""
    calls: dict[Any, KernelCall] = {}
    callers = Callers(model)

    def record(kernel: Callable[..., Any], reference: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        tensors = {i: x for i, x in enumerate(args) if isinstance(x, Tensor)}
        key = reference, *((x.shape, x.stride()) if i in tensors else repr(x) for i, x in enumerate(args))
        if key not in calls and 0 in tensors and all(x.numel() for x in tensors.values()):
            copies = tuple(x.detach().float() if i in tensors else x for i, x in enumerate(args))
            frozen_too = (i for i, x in tensors.items() if x.requires_grad or isinstance(x, nn.Parameter) or not i)
            calls[key] = KernelCall(callers.called(), kernel, reference, copies, frozenset(frozen_too))
        return reference(*args)

    with backend.recorded_by(record):
        yield calls


class _Run:
    def __init__(self, call: KernelCall, dtype: torch.dtype, working: torch.dtype, on_kernel: bool = False) -> None:
        args = [x.to(working).to(dtype, copy=True) if isinstance(x, Tensor) else x for x in call.args]
        if not on_kernel:  # in channels_last, torch's own operators lose digits, and some overrun their memory
            args = [x.clone(memory_format=torch.contiguous_format) if isinstance(x, Tensor) else x for x in args]
        self.leaves = {f"gradient {i}": args[i].requires_grad_() for i in sorted(call.differentiable)}
        self.written = {f"argument {i}": x for i, x in enumerate(args) if isinstance(x, Tensor) and not x.requires_grad}
        args = [x.clone() if i in call.differentiable else x for i, x in enumerate(args)]  # it may work in place
        result = backend.run(call.kernel, call.reference, *args) if on_kernel else call.reference(*args)
        self.output: Tensor = result[0] if isinstance(result, tuple) else result

    def side(self) -> Tensor:
        """Of the activations' kinks, where the output is 0, 3 and 6."""
        return (self.output == 0) + 2 * (self.output >= 3) + 4 * (self.output >= 6)

    def finish(self, upstream: Tensor) -> dict[str, Tensor]:
        found = torch.autograd.grad(self.output, list(self.leaves.values()), upstream.to(self.output))
        return {"output": self.output.detach(), **dict(zip(self.leaves, found, strict=True)), **self.written}


def kernel_difference(call: KernelCall, dtype: torch.dtype, tolerance: Tolerance) -> Difference:
    """The kernel's worst result beside float64's, with an allowance for what torch's own operators lose."""
    with torch.inference_mode(False), torch.enable_grad(), seeded(), own_backward():
        runs = _Run(call, torch.float64, dtype), _Run(call, dtype, dtype), _Run(call, dtype, dtype, on_kernel=True)
        sides = [run.side() for run in runs]
        upstream = torch.randn(sides[0].shape).to(runs[1].output) * ((sides[0] == sides[1]) & (sides[0] == sides[2]))
        exact, rounded, actual = (run.finish(upstream) for run in runs)
    differences = []
    for name, y in exact.items():
        # A running mean is zero but for rounding where an earlier norm has centred the input.
        scale = max(scale_of(y), scale_of(call.args[0]) / 100 if name in runs[0].written else 0.0) or 1.0
        error, rounding = (float(gaps(found[name], y).max()) / scale for found in (actual, rounded))
        differences.append(Difference(name, error, tolerance.allowed(dtype, scale, rounding)))
    worst = max(differences, key=lambda difference: difference.excess)
    place = f"{call.reference.__name__}'s {worst.name} on the kernel of {call.path or '(model)'}"
    return dataclasses.replace(worst, name=place)

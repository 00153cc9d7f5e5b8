"""Check that a rewritten model trains as the original does."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normopt import trees
from normopt.errors import InputError, summary
from normopt.graph.calls import Inputs, invoke
from normopt.graph.modules import cast, duplicate, float_dtype
from normopt.graph.shapes import batch_size, with_batch
from normopt.host.autograd import own_backward
from normopt.layers.std_conv import StandardizedConv2d
from normopt.verification.compare import DEFAULT_RTOL, Tolerance, gaps, named_numbers, scale_of
from normopt.verification.kernels import kernel_calls, kernel_difference
from normopt.verification.running import all_seeded
from normopt.verification.verdict import Difference

_DRAWS = ("dropout", "bernoulli", "rand_like", "randn_like", "uniform_", "normal_", "rrelu")
Hook = Callable[[str, Tensor], Tensor | None]


class _SameDraws(TorchFunctionMode):
    """One seed is not enough for equal dropout masks: they are drawn in memory order, which a layout changes."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        draws = any(word in getattr(func, "__name__", "") for word in _DRAWS)
        if not (draws and args and isinstance(args[0], Tensor)) or args[0].is_contiguous():
            return func(*args, **(kwargs or {}))
        ordered = args[0].contiguous()
        version = ordered._version
        result = func(ordered, *args[1:], **(kwargs or {}))
        if result is not ordered:
            return result
        return args[0] if ordered._version == version else args[0].copy_(result)


def training_batch(example: Inputs, other_batch: Inputs | None) -> Inputs:
    """The inputs for a training step: few items, but more than one for BatchNorm, if the model lets the batch vary."""
    if other_batch is None:
        return example
    return other_batch if batch_size(example) == 1 else with_batch(example, 2)


@contextlib.contextmanager
def _hooked(model: nn.Module, paths: list[str], hook: Hook) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for path in paths:
            module = model.get_submodule(path)
            stack.enter_context(module.register_forward_hook(lambda _, x, y, path=path: hook(path, y)))  # type: ignore[misc]
        yield


def _in_float64(model: nn.Module, checkpoint: nn.Module | None = None) -> nn.Module:
    """A copy to train. In float64, no ReLU lands on the other side of zero."""
    twin = cast(duplicate(model), torch.float64).train()
    if checkpoint is not None:  # a `forward` may have renormalised its weights in place
        twin.load_state_dict(checkpoint.state_dict())
    return twin


def _one_step(model: nn.Module, inputs: Inputs, paths: list[str], hook: Hook) -> dict[str, Tensor]:
    """The outputs, gradients and buffers of one step, which changes the model."""
    model.zero_grad()
    with torch.inference_mode(False), torch.enable_grad(), all_seeded(0), _hooked(model, paths, hook), own_backward():
        with _SameDraws():
            output = invoke(model, *trees.fresh(inputs, torch.float64))
        losses = [(y * torch.randn(y.shape).to(y)).sum() for y in trees.tensors(output) if y.requires_grad]
        if losses:
            torch.stack(losses).sum().backward()
    gradients = {f"gradient of {name}": p.grad for name, p in model.named_parameters() if p.grad is not None}
    buffers = {f"buffer {name}": buffer for name, buffer in model.named_buffers()}
    return {f"training {name}": y for name, y in named_numbers(output).items()} | gradients | buffers


def training_differences(
    original: nn.Module, candidate: nn.Module, inputs: Inputs, tolerance: Tolerance
) -> list[Difference]:
    """An exact rewrite is held to float64's tolerance, and one with a calibrated eps to `tolerance`."""
    calibrated = [p for p, m in candidate.named_modules() if isinstance(m, StandardizedConv2d) and m.calibrated]
    anchors: dict[str, list[Tensor]] = defaultdict(list)

    def keep(path: str, y: Tensor) -> None:
        anchors[path].append(y.detach().clone())

    def put_back(path: str, y: Tensor) -> Tensor:
        return y + (anchors[path].pop(0) - y).detach()

    try:
        expected = _one_step(_in_float64(original), inputs, calibrated, keep)
    except Exception as error:
        raise InputError(
            f"The original model cannot take a float64 training step on these inputs ({summary(error)}), "
            "so a conversion for training cannot be checked. BatchNorm needs a batch of at least 2."
        ) from error
    if list(original.state_dict()) != list(candidate.state_dict()):
        return [Difference("training", math.inf, 0.0, "uses other checkpoint keys")]
    dtype = float_dtype(candidate) or torch.float32
    try:
        with kernel_calls(twin := _in_float64(candidate, original)) as calls:
            actual = _one_step(twin, inputs, [], keep)
        if calibrated:
            # Its small error would move some ReLUs across zero. The gradients are taken at the original's activations.
            again = _one_step(_in_float64(candidate, original), inputs, calibrated, put_back)
            actual |= {name: x for name, x in again.items() if name.startswith("gradient")}
        kernels = [kernel_difference(call, dtype, tolerance) for call in calls.values()]
    except Exception as error:
        return [Difference("training", math.inf, 0.0, f"fails: {summary(error)}")]
    if expected.keys() != actual.keys():
        return [Difference("training", math.inf, 0.0, "gives gradients to other parameters")]
    # Some gradients are zero but for rounding, like that of a bias before a BatchNorm.
    floor = 1e-6 * max((scale_of(x) for name, x in expected.items() if name.startswith("gradient")), default=1.0)
    found = []
    for name, x in expected.items():
        if x.numel():
            scale = max(scale_of(x), floor) or 1.0
            loose = tolerance.allowed(dtype, scale, 0.0)
            allowed = loose if calibrated else DEFAULT_RTOL[torch.float64]
            found.append(Difference(name, float(gaps(actual[name], x).max()) / scale, allowed))
    return found + kernels

"""Check that a rewritten model trains as the original does."""

import contextlib
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normopt import ops, trees
from normopt.errors import InputError, summary
from normopt.graph.calls import Inputs, invoke
from normopt.graph.modules import cast, duplicate, float_dtype, seeded
from normopt.graph.shapes import batch_size, with_batch
from normopt.host.autograd import own_backward
from normopt.layers.std_conv import KernelStdConv2d, StandardizedConv2d
from normopt.layers.training_norm import KernelBatchNorm2d, KernelBatchNormAct2d
from normopt.verification.compare import DEFAULT_RTOL, Tolerance, gaps, named_numbers, relative_error, scale_of
from normopt.verification.verdict import Difference

_ON_KERNELS = (KernelStdConv2d, KernelBatchNorm2d, KernelBatchNormAct2d)
_DRAWS = ("dropout", "bernoulli", "rand_like", "randn_like", "uniform_", "normal_", "rrelu")
Hook = Callable[[str, tuple[Any, ...], Tensor], Tensor | None]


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
            stack.enter_context(module.register_forward_hook(lambda _, x, y, path=path: hook(path, x, y)))  # type: ignore[misc]
        yield


def _one_step(model: nn.Module, inputs: Inputs, paths: list[str], hook: Hook) -> dict[str, Tensor]:
    """Outputs, gradients and buffers after one step. In float64, where no ReLU lands on the other side of zero."""
    model = cast(duplicate(model), torch.float64).train()
    model.zero_grad()
    with torch.inference_mode(False), torch.enable_grad(), seeded(), _hooked(model, paths, hook), own_backward():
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
    try:
        expected = _one_step(original, inputs, calibrated, lambda path, _, y: anchors[path].append(y.detach().clone()))
    except Exception as error:
        raise InputError(
            f"The original model cannot take a float64 training step on these inputs ({summary(error)}), "
            "so a conversion for training cannot be checked. BatchNorm needs a batch of at least 2."
        ) from error
    if list(original.state_dict()) != list(candidate.state_dict()):
        return [Difference("training", math.inf, 0.0, "uses other checkpoint keys")]
    seen: dict[str, Tensor] = {}
    on_kernels = [path for path, module in candidate.named_modules() if isinstance(module, _ON_KERNELS)]
    try:
        candidate = duplicate(candidate)
        candidate.load_state_dict(original.state_dict())  # a `forward` may have renormalised its weights in place
        actual = _one_step(candidate, inputs, on_kernels, lambda path, x, _: seen.update({path: x[0].detach().float()}))
        if calibrated:
            # Its small error would move some ReLUs across zero. The gradients are taken at the original's activations.
            again = _one_step(candidate, inputs, calibrated, lambda path, _, y: y + (anchors[path].pop(0) - y).detach())
            actual |= {name: x for name, x in again.items() if name.startswith("gradient")}
        kernels = [_kernel_difference(path, candidate.get_submodule(path), x, tolerance) for path, x in seen.items()]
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
            loose = tolerance.allowed(float_dtype(candidate) or torch.float32, scale, 0.0)
            allowed = loose if calibrated else DEFAULT_RTOL[torch.float64]
            found.append(Difference(name, float(gaps(actual[name], x).max()) / scale, allowed))
    return found + kernels


def _kernel_difference(path: str, layer: nn.Module, x: Tensor, tolerance: Tolerance) -> Difference:
    """The kernels have no float64, so each such layer also takes a step of its own, on the input that it had."""
    dtype = float_dtype(layer) or torch.float32
    x = x.to(dtype)
    with seeded():
        actual = _layer_step(layer, x)
    with seeded(), ops.use_backend("reference"):
        rounded = _layer_step(layer, x)
    with seeded():
        exact = _layer_step(layer, x.double())
    differences = [
        Difference(name, relative_error(actual[name], y), tolerance.allowed(dtype, scale_of(y), rounding))
        for name, y in exact.items()
        for rounding in [relative_error(rounded[name], y)]
    ]
    worst = max(differences, key=lambda difference: difference.excess)
    return dataclasses.replace(worst, name=f"{worst.name} on the kernel of {path}")


def _layer_step(layer: nn.Module, x: Tensor) -> dict[str, Tensor]:
    layer = cast(duplicate(layer), x.dtype).train().requires_grad_()
    layer.zero_grad()
    for child in layer.children():  # timm's `drop` would draw other numbers in another dtype
        child.eval()
    with torch.inference_mode(False), torch.enable_grad(), own_backward():
        y = layer(x := x.clone().requires_grad_())
        # The activations have their kinks at 0, 3 and 6, where this passes back nothing, whichever side y is on.
        y.backward((torch.randn(y.shape).to(y.device) * torch.sin(y.detach().double() * math.pi / 3)).to(y.dtype))
    gradients = {f"gradient of {name}": p.grad for name, p in layer.named_parameters() if p.grad is not None}
    return {"output": y.detach(), "input gradient": x.grad, **gradients, **dict(layer.named_buffers())}  # type: ignore[dict-item]

"""Random weights that can show a wrong rewrite.

A freshly built model cannot: its BatchNorms are identities, and its residual branches are multiplied by zero.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from normopt import trees
from normopt.graph.calls import invoke
from normopt.graph.dataflow import Op
from normopt.graph.interceptor import Interceptor
from normopt.graph.modules import seeded, user_hooks
from normopt.graph.shapes import accepts, batch_size, other_resolution, with_batch
from normopt.graph.sketch import Sketch

_DAMPINGS = (0.3, 0.1, 0.03)
_MOST_AMPLIFICATION = 20  # of a change in the input, and so of rounding; most models stay under 10
_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)


def seed_weights(model: nn.Module, example: tuple[Any, ...]) -> None:
    """Give every gain, bias and statistic a value of its own, and scale the layers so that activations stay near 1."""
    with torch.no_grad(), seeded(1):
        for module in model.modules():
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                if tensor.is_floating_point() and (isinstance(tensor, nn.Parameter) or _has_statistics(module)):
                    _randomise(name, tensor)
        # Small images end in maps of a pixel or two, whose statistics need more items.
        small = all(x.shape[1:].numel() < 2**16 for x in trees.tensors(example))
        size = 8 if small else 2
        if batch_size(example) != size and accepts(model, batch := with_batch(example, size)):
            example = batch
        with contextlib.suppress(Exception):  # the rewrite reports a model that rejects its input, with advice
            _settle(model, example, other_resolution(example, lambda x: accepts(model, x)) if small else None)


def _settle(model: nn.Module, example: tuple[Any, ...], other: tuple[Any, ...] | None) -> None:
    """Calibrate until the model is calm. `other` is a second resolution, which it must survive too."""
    variances = {
        module: module.get_buffer("running_var").clone() for module in model.modules() if _has_statistics(module)
    }
    damped = _damped_layers(model, example)

    def calibrate(like: tuple[Any, ...], damping: float) -> tuple[Any, ...]:
        for module, variance in variances.items():
            module.get_buffer("running_var").copy_(variance)
        _calibrate(model, seen := trees.map_tensors(_spread, like), damped, damping)
        return seen

    for damping in _DAMPINGS:
        seen = calibrate(example, damping)
        # On a map of one pixel a padded convolution uses one tap of many, so a larger image is far louder.
        if other is not None and _blows_up(model, other, seen):
            example, other = other, None
            seen = calibrate(example, damping)
        # A norm that follows an average over positions blows up, and a product of activations amplifies.
        if not damped or not (_blows_up(model, example, seen) or _amplification(model, seen) > _MOST_AMPLIFICATION):
            break


def _noise(like: tuple[Any, ...]) -> tuple[Any, ...]:
    return trees.map_tensors(lambda x: torch.randn_like(x) if x.is_floating_point() else x, like)


def _blows_up(model: nn.Module, like: tuple[Any, ...], seen: tuple[Any, ...]) -> bool:
    return not ((size := _loudest(model, _noise(like))) < 8 or size < 4 * _loudest(model, seen))


def _amplification(model: nn.Module, inputs: tuple[Any, ...]) -> float:
    """How much a small change in the inputs grows. 0 unless the output is one float32 tensor, as detections jump."""
    nudge = 1e-4
    before, *others = trees.tensors(invoke(model, *trees.fresh(inputs)))
    if others or before.dtype != torch.float32:
        return 0.0
    nudged = trees.map_tensors(lambda x: x + nudge * torch.randn_like(x) if x.is_floating_point() else x, inputs)
    [after] = trees.tensors(invoke(model, *nudged))
    return _size(after - before) / (_size(before) or 1.0) / nudge


def _loudest(model: nn.Module, inputs: tuple[Any, ...]) -> float:
    """The largest root mean square of a layer's output."""
    sizes = [0.0]

    def note(module: nn.Module, inputs: Any, output: Any) -> None:
        sizes.extend(_size(y) for y in trees.tensors(output) if y.numel())

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, _LAYERS):
                hooks.enter_context(module.register_forward_hook(note))
        invoke(model, *trees.fresh(inputs))
    return max(sizes)


def _size(x: Tensor) -> float:
    return float(x.float().square().mean().sqrt())


def _spread(x: Tensor) -> Tensor:
    """Brighter and darker items. Statistics from plain noise are so narrow that other inputs blow up."""
    if not x.is_floating_point() or x.dim() < 2:
        return x
    return torch.randn_like(x) + 0.4 * x.new_tensor([(-1) ** item for item in range(len(x))]).view(
        -1, *[1] * (x.dim() - 1)
    )


def _has_statistics(module: nn.Module) -> bool:
    return all(module._buffers.get(name) is not None for name in ("running_mean", "running_var"))


def _randomise(name: str, tensor: Tensor) -> None:
    if not tensor.numel():
        return
    asleep = bool(tensor.abs().max() < 1e-2)
    if name == "running_var":
        tensor.uniform_(0.5, 1.5)
    elif name == "running_mean" or "bias" in name:
        tensor.add_(0.1 * torch.randn_like(tensor))
    elif "gain" in name or "gamma" in name or (name == "weight" and tensor.dim() == 1):
        if asleep:
            tensor.uniform_(0.2, 0.5)
        else:
            tensor.mul_(torch.empty_like(tensor).uniform_(0.6, 1.4))
    elif not tensor.any():
        tensor.normal_(0, 0.02)


def _damped_layers(model: nn.Module, example: tuple[Any, ...]) -> set[nn.Module]:
    """The layers that end a residual branch, drive a gate, or give a detector the logarithms of its box sizes.

    At full strength they make a deep random network chaotic, and then its own rounding drowns every check.
    """
    damped = set()
    depth: dict[Op, int] = {}
    sketch = Sketch(trusted=not any(map(user_hooks, model.modules())))
    for op in sketch.attempt(lambda: Interceptor(model, sketch=sketch).run(model, example)).ops:
        producers = [value.producer for value in op.activations if value.producer is not None]
        depth[op] = 1 + max((depth[producer] for producer in producers), default=0)
        if op.name.endswith("sigmoid") or (op.name == "add" and len(op.activations) == 2):
            last: Op | None = max(producers, key=depth.__getitem__, default=None)  # the branch, not the shortcut
            while (
                last is not None
                and "weight" not in last.frame.module._parameters
                and last.activations
                and last.name != "add"
            ):
                last = last.activations[0].producer
            if last is not None and "weight" in last.frame.module._parameters:
                damped.add(last.frame.module)
        pending, seen = list(producers) if op.name == "exp" else [], set()
        while pending:
            if (source := pending.pop()) not in seen:
                seen.add(source)
                if "weight" in source.frame.module._parameters:
                    damped.add(source.frame.module)
                else:
                    pending += [value.producer for value in source.activations if value.producer is not None]
    return damped


def _calibrate(model: nn.Module, example: tuple[Any, ...], damped: set[nn.Module], damping: float) -> None:
    done: set[nn.Module] = set()
    for norm in damped:
        gain: Any = norm.weight
        if gain is not None and gain.dim() == 1:
            gain.mul_(min(1.0, damping / float(gain.abs().mean())))

    def set_statistics(module: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        inputs = trees.tensors((args, keywords))
        if module in done or not inputs or inputs[0].dim() < 2 or inputs[0].shape[1] != module.running_mean.numel():
            return
        done.add(module)
        x = inputs[0].float().transpose(0, 1).flatten(1)
        # Centring exactly would make it chaotic too.
        mean = 0.5 * x.mean(1) + 0.1 * x.square().mean().sqrt() * torch.randn(len(x))
        spread = (x - mean[:, None]).square().mean(1)
        module.running_mean.copy_(mean.view_as(module.running_mean))
        module.running_var.mul_((0.7 * spread + 0.3 * spread.mean() + 1e-4).view_as(module.running_var))

    def set_scale(module: Any, args: tuple[Any, ...], keywords: dict[str, Any], output: Any) -> Any:
        if module in done or "weight" not in module._parameters or not isinstance(output, Tensor) or not output.numel():
            return None
        done.add(module)
        size = _size(output) / (damping if module in damped else 1.0)
        if 0.5 < size < 2 or not 1e-12 < size < 1e12:
            return None
        module.weight.div_(size)
        if module.bias is not None and size > 1:
            module.bias.div_(size)
        return module.forward(*args, **keywords)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if _has_statistics(module):
                hooks.enter_context(module.register_forward_pre_hook(set_statistics, with_kwargs=True))
            elif isinstance(module, _LAYERS):
                hooks.enter_context(module.register_forward_hook(set_scale, with_kwargs=True))
        invoke(model, *trees.fresh(example))

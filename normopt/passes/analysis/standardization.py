"""Learn how a convolution of any class standardises its weight, by running it in float64 on weights of our own."""

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor, nn

from normopt.errors import summary
from normopt.graph.dataflow import Op, Refused, Value
from normopt.graph.modules import cast, duplicate, seeded
from normopt.graph.recording import Recording
from normopt.graph.rerouting import Rerouting
from normopt.host.autograd import own_backward
from normopt.layers.std_conv import LayerNormConv2d, Standardization
from normopt.passes.analysis import weighted
from normopt.verification.compare import relative_error

_EXACT = 1e-6  # leaves room for a layer that works in float32 inside
_OTHER_FORM = "its weight is not a gain times the weight less its mean, over a spread"


@dataclasses.dataclass(frozen=True)
class Fit:
    geometry: dict[str, Any]
    form: Standardization
    error: float  # in the layer's output or gradients, as a fraction of their scale


def weight_ops(op: Op) -> list[Op]:
    """The ops that compute a convolution's weight."""
    found: dict[Op, None] = {}
    pending: list[Value] = [op.arg(1, "weight")]
    while pending:
        if (producer := pending.pop().producer) is not None and producer not in found:
            found[producer] = None
            pending += producer.inputs
    return list(found)


def fit(recording: Recording, op: Op) -> Fit:
    """Refuses unless the module does nothing but standardise its `weight`, pad and convolve."""
    module = op.frame.module
    gain_name = _require_plain(recording, op)
    original = cast(duplicate(module), torch.float64).cpu()
    try:
        with seeded(), torch.enable_grad():
            form = _form(duplicate(original), gain_name, op.inputs[0].shape[1])
            fits = [_tried(original, geometry, padded) for geometry, padded in _paddings(op, form)]
    except Refused:
        raise
    except Exception as error:
        raise Refused(f"it cannot be probed in float64 ({summary(error)})") from error
    best = min(fits, key=lambda candidate: candidate.error)
    if best.error > (0.5 if form.calibrated else _EXACT):
        raise Refused("it pads, convolves or passes gradients in a way of its own")
    return best


def _require_plain(recording: Recording, op: Op) -> str | None:
    """Returns the name of the gain, if there is one."""
    module = op.frame.module
    routes = {tuple(frame.route()) for frame in recording.calls[module]}
    if op.name != "conv2d" or not routes <= {("conv2d",), ("pad", "conv2d")}:
        raise Refused("it does more than pad and convolve in two dimensions")
    if not all(f.tensors_only and f.returns_tensor and len(f.inputs) == 1 for f in recording.calls[module]):
        raise Refused("it takes or returns more than one tensor")
    own = dict(module.named_parameters(recurse=False))
    gains = sorted(own.keys() - {"weight", "bias"})
    if "weight" not in own or len(gains) > 1 or list(module.children()):
        raise Refused("it holds more than a `weight`, a `bias` and one gain")
    if module is recording.model or recording.outside_use(module):
        raise Refused("other code uses its weights or methods, which need its class")
    return gains[0] if gains else None


def _form(scratch: nn.Module, gain_name: str | None, channels: int) -> Standardization:
    """From the layer's response to rows of known spread. It overwrites the weights of `scratch`."""
    weight = scratch.get_parameter("weight").requires_grad_(False)
    spreads = weight.flatten(1).std(1, correction=0)
    gains = torch.ones_like(spreads)
    if gain_name:
        gain = scratch.get_parameter(gain_name).requires_grad_(False)
        if gain.numel() not in (1, len(weight)):
            raise Refused(_OTHER_FORM)
        gains = gains * gain.uniform_(0.5, 1.5).flatten()
    noise = torch.randn(weight.shape, dtype=weight.dtype).flatten(1)
    unit = torch.nn.functional.layer_norm(noise, noise.shape[1:], eps=0)

    def response(spread: Tensor | float) -> Tensor:
        """For each row, the standard deviation of the weight that is used, at a gain of 1."""
        weight.copy_(((unit + 0.5) * (spread * torch.ones_like(spreads))[:, None]).view(weight.shape))
        rows = _used_weight(scratch, channels).flatten(1) / gains[:, None]
        sizes = (rows * unit).mean(1)
        if not relative_error(rows, sizes[:, None] * unit) <= _EXACT:
            raise Refused(_OTHER_FORM)
        return sizes

    factor, tiny = float(response(1e9).mean()), 1e-15
    if not relative_error(response(1e8), torch.full_like(spreads, factor)) <= _EXACT:
        raise Refused(_OTHER_FORM)
    eps = float((factor * tiny / response(tiny).mean()) ** 2)  # what is left of the divisor when the spread is gone
    around = [eps**0.5 * times for times in (0.1, 1.0, 10.0, 1e3)]
    exact = all(relative_error(response(s) / factor, _size(s, eps).expand_as(spreads)) <= _EXACT for s in around)
    if not exact:
        spreads = spreads.clamp(min=tiny)
        eps = _calibrated_eps(spreads, response(spreads) / factor)
    return Standardization(float(f"{eps:.12g}"), float(f"{factor:.12g}"), gain_name, calibrated=not exact)


def _size(spread: Tensor | float, eps: Tensor | float) -> Tensor:
    """The standard deviation of a row after `layer_norm`."""
    spread = torch.as_tensor(spread, dtype=torch.float64)
    return spread / (spread**2 + eps).sqrt()


def _calibrated_eps(spreads: Tensor, sizes: Tensor) -> float:
    """The eps under the root whose largest miss of these sizes is least.

    For a divisor of `spread + e`, each row alone would want `2 * spread * e + e**2`.
    """
    wanted = (spreads**2 * (sizes**-2 - 1)).clamp(min=1e-30)
    low, high = float(wanted.min()), float(wanted.max())
    for _ in range(60):  # every size falls as eps grows, so the best eps misses as far above as below
        middle = (low * high) ** 0.5
        misses = _size(spreads, middle) - sizes
        low, high = (middle, high) if misses.max() > -misses.min() else (low, middle)
    return low


def _used_weight(module: nn.Module, channels: int) -> Tensor:
    class Found(Exception):
        pass

    def stop(input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> None:
        raise Found(weight.double())

    try:
        with torch.no_grad(), Rerouting({"conv2d": stop}):
            module(torch.zeros(1, channels, 16, 16, dtype=torch.float64))
    except Found as found:
        return found.args[0]
    raise Refused("it does not convolve a small image")


def _paddings(op: Op, form: Standardization) -> list[tuple[dict[str, Any], Standardization]]:
    """The ways that the layer may pad: as recorded, as TensorFlow's "same" does, or by its `padding_mode`."""
    geometry, module = weighted.geometry(op), op.frame.module
    ways = [(geometry, form), (geometry | {"padding": 0}, dataclasses.replace(form, same_pad=True))]
    if isinstance(module, nn.Conv2d) and module.padding_mode != "zeros":
        ways.append((geometry | {"padding": module.padding, "padding_mode": module.padding_mode}, form))
    return ways


@own_backward()
def _tried(original: nn.Module, geometry: dict[str, Any], form: Standardization) -> Fit:
    """Compare outputs and gradients in both modes, at every remainder of the stride."""
    layer = LayerNormConv2d(original.requires_grad_(), geometry, form)
    parameters = list(original.parameters())
    least = max(d * k for d, k in zip(layer.dilation, layer.kernel_size, strict=True)) + 1
    period, errors = max(layer.stride), []
    for n in range(period + 1):
        x = torch.randn(1, layer.in_channels, least + n, least + 2 * period - n, dtype=torch.float64)
        expected, actual = original.train(n > 0)(x), layer(x)
        errors.append(torch.inf)
        with contextlib.suppress(RuntimeError):  # another shape, or a parameter that one of them does not use
            direction = torch.randn_like(expected)
            gradients = (torch.autograd.grad(y, parameters, direction) for y in (actual, expected))
            errors[-1] = max(relative_error(actual.detach(), expected.detach()), *map(relative_error, *gradients))
    return Fit(geometry, form, max(errors))

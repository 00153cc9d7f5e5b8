"""Give a recorded convolution or Linear new weights, whatever class made the call."""

from typing import Any

import torch
from timm.layers import Conv2dSame
from torch import Tensor, nn
from torchvision.ops import DeformConv2d

from normopt.graph.dataflow import Op, Refused, Value, same_constant
from normopt.graph.edits import Edits
from normopt.graph.modules import duplicate, shell
from normopt.graph.symbolic import stand_in
from normopt.layers.same_conv import SameConv2d

_LAYERS: dict[str, Any] = {
    "linear": nn.Linear,
    "conv1d": nn.Conv1d,
    "conv2d": nn.Conv2d,
    "conv3d": nn.Conv3d,
    "conv_transpose1d": nn.ConvTranspose1d,
    "conv_transpose2d": nn.ConvTranspose2d,
    "conv_transpose3d": nn.ConvTranspose3d,
}
_CONV = {"stride": 1, "padding": 0, "dilation": 1, "groups": 1}
_TRANSPOSED = {"stride": 1, "padding": 0, "output_padding": 0, "groups": 1, "dilation": 1}


def is_weighted(op: Op) -> bool:
    """Whether the op is a convolution or Linear of an activation with constant weights."""
    weight = op.arg(1, "weight")
    if op.name not in _LAYERS or not isinstance(weight, Value) or len(weight.shape) < 2:
        return False
    bias = op.arg(2, "bias")
    return op.activations == [op.arg(0, "input")] and (bias is None or len(bias.shape) == 1)


def is_deformable(op: Op) -> bool:
    """Its offsets are activations too, but a map of its output still goes into the weight and bias."""
    return op.name == "deform_conv2d" and len(op.args) > 4 and op.args[1].constant and op.args[4].constant


def has_computed_weight(op: Op) -> bool:
    return any(value is not None and value.computed for value in (op.arg(1, "weight"), op.arg(2, "bias")))


def behaves_as(module: nn.Module, *classes: type[nn.Module]) -> bool:
    """Whether the module runs the very code of one of these classes. A subclass that overrides it does not."""
    return any(
        isinstance(module, cls)
        and all(getattr(type(module), m, None) is getattr(cls, m, None) for m in ("forward", "_conv_forward"))
        for cls in classes
    )


def geometry(op: Op) -> dict[str, Any]:
    """Stride, padding and the like, as the layer's constructor takes them."""
    defaults = {} if op.name == "linear" else _TRANSPOSED if "transpose" in op.name else _CONV
    given = {name: op.arg(index, name, default) for index, (name, default) in enumerate(defaults.items(), 3)}
    for name, value in given.items():
        if isinstance(value, tuple | list):
            given[name] = int(value[0]) if len(value) == 1 else tuple(map(int, value))
    return given


def channel_axis(op: Op) -> int:
    """The axis of the input, and of the output, that the weight mixes."""
    return len(op.outputs[0].shape) - len(op.arg(1, "weight").shape) + 1


class WeightedLayer:
    """All the recorded runs of one convolution or Linear. Refuses if its weights cannot be replaced."""

    def __init__(self, edits: Edits, op: Op) -> None:
        self.edits = edits
        self.module = op.frame.module
        self.weight: Tensor = op.arg(1, "weight").data
        self.bias: Tensor | None = op.arg(2, "bias") and op.arg(2, "bias").data
        self.groups: int = geometry(op).get("groups", 1)
        self.transposed = "transpose" in op.name
        self._op = op
        recording = edits.recording
        recording.require_replaceable(self.module)
        self._stock = behaves_as(self.module, *_LAYERS.values(), Conv2dSame, SameConv2d) and not has_computed_weight(op)
        self._stock &= self._op.frame.method == "forward" and "weight" in self.module._parameters
        self.pads_same = behaves_as(self.module, Conv2dSame, SameConv2d) if self._stock else self._probes_as_same()
        if self._stock or self.pads_same:
            steps = [step for frame in recording.calls[self.module] for step in frame.steps]
            self.runs = [step for step in steps if isinstance(step, Op) and step.name == op.name]
        else:
            self.runs = recording.runs[op.slot]
            edits.require_editable([op])
        for run in self.runs:
            weights = [(run.arg(i, name), op.arg(i, name)) for i, name in ((1, "weight"), (2, "bias"))]
            if not is_weighted(run) or not all(same_constant(*pair) for pair in weights):
                raise Refused("the layer's weight differs from call to call")

    def _probes_as_same(self) -> bool:
        """Whether a class of its own pads as TensorFlow's "same" does, tried at every remainder of the stride."""
        frames = self.edits.recording.calls.get(self.module, [])
        routes = {tuple(frame.route()) for frame in frames}
        if (
            self._op.name != "conv2d"
            or ("pad", "conv2d") not in routes
            or not routes <= {("pad", "conv2d"), ("conv2d",)}
        ):
            return False
        if not all(f.reads_sizes and f.tensors_only and f.returns_tensor and len(f.inputs) == 1 for f in frames):
            return False
        original, layer = duplicate(self.module, share_tensors=False), self._build(SameConv2d, self.weight, self.bias)
        example = stand_in(frames[0].inputs[0])
        period = max(layer.stride)
        least = max(d * k for d, k in zip(layer.dilation, layer.kernel_size, strict=True)) + 1
        sizes = [(1, layer.in_channels, least + n, least + 2 * period - n) for n in range(period + 1)]
        sizes += [(1, layer.in_channels, 515, least), (1, layer.in_channels, least, 515)]  # is the weight the same?
        try:
            with torch.no_grad():
                for x in (example[:1], *(torch.randn(size).to(example) for size in sizes)):
                    expected = original(x)
                    slack = 64 * torch.finfo(x.dtype).eps ** (1 if x.element_size() > 2 else 1.5)
                    torch.testing.assert_close(layer(x), expected, rtol=0, atol=slack * float(expected.abs().max()))
        except Exception:
            return False
        return True

    def _build(self, cls: Any, weight: Tensor, bias: Tensor | None) -> Any:
        options = geometry(self._op)
        outputs, inputs, *kernel = weight.shape
        if self._op.name == "linear":
            layer = cls(inputs, outputs, device="meta")
        elif self.transposed:
            layer = cls(outputs, inputs * self.groups, tuple(kernel), **options, device="meta")
        else:
            options |= {"padding": 0} if cls is SameConv2d else {}
            layer = cls(inputs * self.groups, outputs, tuple(kernel), **options, device="meta")
        return _with_weights(layer, weight, bias)

    def set_weights(self, weight: Tensor, bias: Tensor | None) -> None:
        """Plan the replacement. The old tensors are never written to, so layers that were tied to them come untied."""
        if self._stock:
            self.edits.swap(self.module, _with_weights(shell(self.module), weight, bias))
        elif self.pads_same:
            self.edits.swap(self.module, self._build(SameConv2d, weight, bias))
        else:
            self.edits.replace(self._op, self._build(_LAYERS[self._op.name], weight, bias))


def _with_weights(layer: nn.Module, weight: Tensor, bias: Tensor | None) -> nn.Module:
    layer.register_parameter("weight", nn.Parameter(weight.detach().contiguous()))
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias.detach().contiguous()))
    return layer


class DeformableLayer:
    """The runs of one deformable convolution, in a module that passes it its own `weight` and `bias`."""

    groups, transposed, pads_same = 1, False, False  # groups make no difference to the output's side

    def __init__(self, edits: Edits, op: Op) -> None:
        self.edits, self.module, self.runs = edits, op.frame.module, edits.recording.runs[op.slot]
        own = self.module._parameters
        if any(run.args[1].data is not own.get("weight") for run in self.runs):
            raise Refused("the deformable convolution's weight is not a `weight` of the module that runs it")
        if not behaves_as(self.module, DeformConv2d) and op.args[4].data is not own.get("bias"):
            raise Refused("the deformable convolution's bias is not a `bias` of the module that runs it")
        self.weight: Tensor = op.args[1].data
        self.bias: Tensor | None = own.get("bias")

    def set_weights(self, weight: Tensor, bias: Tensor | None) -> None:
        self.edits.swap(self.module, _with_weights(shell(self.module), weight, bias))

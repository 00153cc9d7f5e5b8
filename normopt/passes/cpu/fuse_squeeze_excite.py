from dataclasses import dataclass
from typing import Any

from torch import Tensor

from normopt.graph import code
from normopt.graph.dataflow import Frame, Op, Refused, Value, same_constant
from normopt.graph.recording import Recording
from normopt.layers.squeeze_excite import SqueezeExcite
from normopt.passes.analysis.fusion import activation_name, require_float32_kernels
from normopt.passes.base import Pass, Plan

_RESHAPES = ("view", "reshape", "flatten", "squeeze", "unsqueeze", "expand_as")


@dataclass(frozen=True)
class FuseSqueezeExcite(Pass):
    """Run each squeeze-and-excite block, from the pooling to the product, on one bundled kernel."""

    name = "fuse-squeeze-excite"
    optional = True

    def plan(self, recording: Recording, plan: Plan) -> None:
        for module, frames in recording.calls.items():
            if type(module) is SqueezeExcite or module is recording.model or not (first := _recognize(frames[0])):
                continue
            with plan.considering(module):
                for child in module.modules():
                    recording.require_replaceable(child)
                    if code.switches_gradients(child):
                        raise Refused("it switches gradients off, or has a backward pass of its own")
                if reached := _reached_from_outside(frames[0]):
                    raise Refused(f"code around it may use its `{min(reached)}`")
                require_float32_kernels(plan, frames)
                if not all((other := _recognize(frame)) and all(map(same_constant, other, first)) for frame in frames):
                    raise Refused("it differs from call to call")
                *weights, inner_act, hard_gate = first
                plan.edits.swap(module, SqueezeExcite(tuple(weights), inner_act, hard_gate))
                plan.match(module, "squeeze_excite")


def _reached_from_outside(frame: Frame) -> set[str]:
    around = [method for outer in list(frame.ancestors())[1:] for method in code.own_methods(outer.module).values()]
    return {name for method in around for name in code.names_used(method)[1]} & frame.module._modules.keys()


def _ops(frame: Frame) -> list[Op]:
    return [op for step in frame.steps for op in ([step] if isinstance(step, Op) else _ops(step))]


def _recognize(frame: Frame) -> list[Any] | None:
    """The weights, inner activation and kind of gate, if the call is `x * gate(expand(act(reduce(mean(x)))))`."""
    if not (frame.tensors_only and frame.returns_tensor and len(frame.inputs) == 1 and 0 < len(frame.steps) < 16):
        return None
    x, ops = frame.inputs[0], _ops(frame)
    if len(x.shape) != 4 or len(ops) < 5 or any(len(op.outputs) != 1 for op in ops):
        return None
    *path, product = ops
    current, layers = x, []
    for op in path:
        result = op.outputs[0]
        spread = op.name == "expand_as" and op is path[-1] and result.shape == x.shape
        if op.activations[:1] != [current] or result.escape or result.dtype != x.dtype:
            return None
        if not spread and not (result.shape[:1] == x.shape[:1] and result.shape[2:] in ((), (1, 1))):
            return None
        if op.name not in _RESHAPES or current is x:
            layers.append(op)
        elif result.shape[1:2] != current.shape[1:2]:
            return None
        current = result
    if product.name != "mul" or set(product.args) != {x, current} or product.outputs != frame.outputs:
        return None
    if product.outputs[0].memory is x.memory or len(current.shape) != 4 or len(layers) not in (4, 5):
        return None
    pool, reduce, *inner, expand, gate = layers
    inner_act = activation_name(inner[0]) if inner else None
    if not _is_global_mean(pool) or gate.name not in ("sigmoid", "hardsigmoid") or (inner and not inner_act):
        return None
    first, second = _matrix(reduce), _matrix(expand)
    if not first or not second or current.shape[1] != x.shape[1]:
        return None
    return [*first, *second, inner_act, gate.name == "hardsigmoid"]


def _is_global_mean(op: Op) -> bool:
    if op.name == "mean":
        axes = op.arg(1, "dim")
        return isinstance(axes, tuple | list) and sorted(axis % 4 for axis in axes) == [2, 3]
    return op.name == "adaptive_avg_pool2d" and op.arg(1, "output_size") in (1, (1, 1), [1, 1])


def _matrix(op: Op) -> tuple[Tensor, Tensor | None] | None:
    """The weight and bias of a linear layer, or of a convolution that amounts to one."""
    weight, bias = op.arg(1, "weight"), op.arg(2, "bias")
    if op.name not in ("conv2d", "linear") or len(op.activations) != 1 or not isinstance(weight, Value):
        return None
    source, result = op.activations[0].shape, op.outputs[0].shape
    if weight.data is None or len(source) != len(weight.shape) or weight.shape != (result[1], *source[1:]):
        return None
    if op.name == "conv2d" and op.arg(4, "padding", 0) not in (0, (0, 0), [0, 0], "same", "valid"):
        return None
    return weight.data.flatten(1), bias and bias.data

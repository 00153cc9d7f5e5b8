"""Fold a BatchNorm, or any scale and shift of the channels, into the weight before it.

A conversion's passes do that to the layers. A graph of Dynamo's has none, so here it is done to the operators.
"""

import dataclasses
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from normopt.compiler.recording import Op, Recording, arguments_of
from normopt.compiler.views import Buffer, View
from normopt.ops.reference import is_round
from normopt.passes.analysis.algebra import Affine, absorb, batch_norm_affine

aten = torch.ops.aten
_LAYERS = aten.convolution.default, aten.addmm.default, aten.mm.default


def fold_affines(recording: Recording) -> Recording:
    ops: dict[int, Op] = dict(enumerate(recording.ops))
    readers: dict[Buffer, list[int]] = defaultdict(list)  # in order; the caller is the last
    for n, read in enumerate([*((op.args, op.keywords) for op in recording.ops), recording.outputs]):
        for view in arguments_of(View, read):
            readers[view.buffer].append(n)
    for n, layer in enumerate(recording.ops):
        if layer.function not in _LAYERS or layer.keywords or layer.outputs[0].dtype is not torch.float32:
            continue
        y, affine, taken = layer.outputs[0], Affine.of(), list[int]()
        while (later := [m for m in readers[y.buffer] if m not in taken]) and (op := ops.get(later[0])):
            is_alone = (len(later) == 1 or op.written) and not any(readers[x.buffer] for x in op.outputs[1:])
            if not is_alone or not (more := _affine(op, y)):
                break
            y, affine, taken = y._replace(buffer=op.outputs[0].buffer), affine.then(more), [*taken, later[0]]
        if taken and (folded := _absorbed(layer, affine)):
            ops[n] = folded._replace(outputs=[y])
            for m in taken:
                del ops[m]
    return dataclasses.replace(recording, ops=list(ops.values()))


def _affine(op: Op, y: View) -> Affine | None:
    """What it does to the channels of `y`, which are its axis 1, if that is all, and its result lies as `y` does."""
    views, name = arguments_of(View, op.args), getattr(op.function, "_opname", "").removesuffix("_")
    if len(views) != 1 or op.keywords or not views[0].covers() or op.outputs[0]._replace(buffer=y.buffer) != views[0]:
        return None
    x = views[0]
    channels = [n - len(x.shape) for n, axis in enumerate(x.axes) if axis == y.axes[1]]  # from the end
    if name == "native_batch_norm" and 1 - len(x.shape) in channels and not op.args[5]:
        _, weight, bias, mean, variance, _, _, eps = op.args
        return batch_norm_affine(mean, variance, weight, bias, eps)
    if name not in ("mul", "add", "sub") or len(op.args) != 2 or (name == "sub" and op.args[0] is not x):
        return None
    other = op.args[op.args[0] is x]
    sizes = enumerate(getattr(other, "shape", ()), -len(getattr(other, "shape", ())))
    if not isinstance(other, Tensor | int | float) or any(size != 1 and n not in channels for n, size in sizes):
        return None
    shift = Affine.of(1.0, other, 1)
    return Affine.of(other, 0.0, 1) if name == "mul" else shift if name == "add" else Affine.of(1.0, -shift.shift, 1)


def _absorbed(layer: Op, affine: Affine) -> Op | None:
    is_convolution = layer.function is aten.convolution.default
    args: Any = (None, *layer.args) if layer.function is aten.mm.default else layer.args
    x, weight, bias = args[:3] if is_convolution else (args[1], args[2], args[0])
    is_vector = bias is None or (isinstance(bias, Tensor) and bias.shape == layer.outputs[0].shape[1:2])
    if not isinstance(weight, Tensor) or not is_vector:
        return None
    if is_round(weight) and not is_round(affine.scale.reshape(-1)):  # its sums are exact, and would no longer be
        return None
    groups, transposed = (args[8], args[6]) if is_convolution else (1, False)
    weight, bias = absorb(weight if is_convolution else weight.T, bias, None, affine, groups, transposed)
    if not all(part is None or part.isfinite().all() for part in (weight, bias)):
        return None
    if is_convolution:
        return layer._replace(args=(x, weight, bias, *args[3:]))
    function, given = (aten.mm.default, ()) if bias is None else (aten.addmm.default, (bias,))
    return layer._replace(function=function, args=(*given, x, weight.T))

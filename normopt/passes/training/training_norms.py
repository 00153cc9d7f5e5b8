from dataclasses import dataclass
from typing import Any

from timm.layers import BatchNormAct2d, GroupNormAct
from torch import nn

from normopt.graph.dataflow import Frame, Refused
from normopt.graph.modules import duplicate, shell
from normopt.graph.recording import Recording, Workload
from normopt.layers.training_norm import (
    FusedActivation,
    KernelBatchNorm2d,
    KernelBatchNormAct2d,
    KernelGroupNorm,
    KernelGroupNormAct,
    kernel_activation,
)
from normopt.passes.base import Pass, Plan
from normopt.verification.training import training_batch

_PLAIN = {nn.BatchNorm2d: KernelBatchNorm2d, nn.GroupNorm: KernelGroupNorm}
_LAYERS = {**_PLAIN, BatchNormAct2d: KernelBatchNormAct2d, GroupNormAct: KernelGroupNormAct}


@dataclass(frozen=True)
class TrainingNorms(Pass):
    """Run each BatchNorm2d and GroupNorm with its activation on a bundled kernel, keeping it trainable."""

    name = "training-norms"
    trainable = True
    optional = True

    def plan(self, recording: Recording, plan: Plan) -> None:
        norms: list[Any] = [module for module in recording.calls if type(module) in _LAYERS]
        in_training = _in_training(recording) if any(type(norm) in _PLAIN for norm in norms) else None
        for norm in norms:
            with plan.considering(norm):
                for module in norm.modules():
                    recording.require_replaceable(module)
                layer: Any = shell(norm)
                layer.__class__ = _LAYERS[type(norm)]
                if type(norm) not in _PLAIN:
                    act = kernel_activation(norm.act) if type(norm.drop) is nn.Identity else None
                else:
                    act = layer.fused = _take_activation(plan, in_training, norm) if in_training else None
                plan.edits.swap(norm, layer, equivalent=True)
                kernel = "group_norm_act" if isinstance(norm, nn.GroupNorm) else "batch_norm_act"
                plan.match(norm, f"{kernel}, with {act}" if act else kernel)


def _in_training(recording: Recording) -> Recording | None:
    """A copy's recording in training mode, where auxiliary heads and DropBlock read tensors too."""
    workload = recording.workload
    try:
        inputs = training_batch(workload.example, workload.other_batch)
        return Recording(duplicate(recording.model).train(), Workload(inputs))
    except Exception:
        return None


def _take_activation(plan: Plan, in_training: Recording, norm: nn.Module) -> str | None:
    recording = plan.recording
    path = recording.paths[norm]
    activation = _follower(recording, norm)
    twin = _follower(in_training, in_training.model.get_submodule(path))
    if activation is None or twin is None or recording.paths.get(activation) != in_training.paths.get(twin):
        return None
    if act := kernel_activation(activation):
        plan.edits.altered.update(frame.outputs[0] for frame in recording.calls[norm])
        parent, _, name = path.rpartition(".")
        plan.edits.swap(activation, FusedActivation(act, recording.model.get_submodule(parent), name), equivalent=True)
    return act


def _follower(recording: Recording, norm: nn.Module) -> nn.Module | None:
    """The module that is always called next, is the only reader of the result, and is used for nothing else."""
    frames = recording.calls.get(norm, [])
    followers = {following.module if following else None for following in map(_next_call, frames)}
    follower = followers.pop() if len(followers) == 1 else None
    if follower is None or len(recording.calls[follower]) != len(frames):
        return None
    try:
        recording.require_changeable(norm)
        recording.require_changeable(follower)
    except Refused:
        return None
    return follower


def _next_call(frame: Frame) -> Frame | None:
    result = frame.outputs[0]
    if result.escape or len(result.readers) != 1 or frame.parent is None:
        return None
    # A dropout in between is not seen to read the result if its rate is 0, as it may not stay.
    later = frame.parent.steps[frame.parent.steps.index(frame) + 1 :]
    following = next((s for s in later if not (isinstance(s, Frame) and type(s.module) is nn.Identity)), None)
    return result.readers[0].frame if following is result.readers[0].frame else None

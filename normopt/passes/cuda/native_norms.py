from dataclasses import dataclass

import torch

from normopt.graph.dataflow import Op, Refused, Value, same_constant
from normopt.graph.recording import Recording
from normopt.layers.norm_act import FusedBatchNormAct, FusedGroupNormAct
from normopt.passes.analysis.fusion import take_activation
from normopt.passes.analysis.norms import batch_norm_arguments, batch_norm_starts, run_at
from normopt.passes.base import Pass, Plan


@dataclass(frozen=True)
class NativeNorms(Pass):
    """Run each BatchNorm that could not be folded, and each GroupNorm, with its activation on a bundled kernel."""

    name = "native-norms"
    optional = True
    local = True

    fuse_activation: bool = True

    def plan(self, recording: Recording, plan: Plan) -> None:
        ops = list(recording.first_runs())
        for op in batch_norm_starts(ops) + [op for op in ops if op.name == "group_norm"]:
            module = op.frame.module
            if type(module) not in (FusedBatchNormAct, FusedGroupNormAct):
                with plan.considering(module):
                    recording.require_changeable(module)
                    kernel = "group_norm_act" if op.name == "group_norm" else "batch_norm_act"
                    act = (self._group_norm if op.name == "group_norm" else self._batch_norm)(plan, op)
                    plan.match(module, f"{kernel}, with {act}" if act else kernel)

    def _activation(self, plan: Plan, results: list[Value]) -> str | None:
        return take_activation(plan.edits, results) if self.fuse_activation else None

    def _batch_norm(self, plan: Plan, op: Op) -> str | None:
        runs = [run_at(run) for run in plan.recording.runs[op.slot]]
        first = runs[0]
        if first is None or not all(run and run.affine.equals(first.affine) for run in runs):
            raise Refused("it differs from call to call")
        if first.affine.axis != 1 or first.source.memory is first.result.memory:
            raise Refused("it works in place, or not on the channel axis")
        plan.edits.require_editable(first.ops)
        for run in filter(None, runs) if op.name != "batch_norm" else ():
            plan.recording.require_any_layout(run.source, run.result)
        if op.name == "batch_norm":
            arguments = batch_norm_arguments(op)
        else:  # a variance and eps that add up to one leave just the scale and shift
            like = first.source
            scale, shift = (t.to(like.device, like.dtype) for t in (first.affine.scale, first.affine.shift))
            arguments = torch.zeros_like(scale), torch.full_like(scale, 0.5), scale, shift, 0.5
        act = self._activation(plan, [run.result for run in runs if run])
        plan.edits.replace(op, FusedBatchNormAct(*arguments, act))
        for rest in first.ops[1:]:
            plan.edits.replace(rest, None)
        return act

    def _group_norm(self, plan: Plan, op: Op) -> str | None:
        runs = plan.recording.runs[op.slot]
        names = ("num_groups", "weight", "bias", "eps")
        arguments = [[run.arg(index, name) for index, name in enumerate(names, 1)] for run in runs]
        if any(run.activations != [run.arg(0, "input")] for run in runs):
            raise Refused("its gains depend on the input")
        if not all(all(map(same_constant, other, arguments[0])) for other in arguments):
            raise Refused("it differs from call to call")
        plan.edits.require_editable([op])
        groups, weight, bias, eps = arguments[0]
        act = self._activation(plan, [run.outputs[0] for run in runs])
        layer = FusedGroupNormAct(groups, weight and weight.data, bias and bias.data, 1e-5 if eps is None else eps, act)
        plan.edits.replace(op, layer)
        return act

from dataclasses import dataclass

from torch import nn

from normopt.graph.blocks import Block
from normopt.graph.dataflow import Frame, Op, Refused
from normopt.graph.modules import duplicate
from normopt.graph.recording import Recording
from normopt.layers.norm_act import ConcatBatchNormAct, FusedBatchNormAct
from normopt.passes.base import Pass, Plan


@dataclass(frozen=True)
class FuseConcat(Pass):
    """Let the BatchNorm kernel read the pieces of a concatenation directly, as DenseNet's layers need."""

    name = "fuse-concat"
    optional = True

    def plan(self, recording: Recording, plan: Plan) -> None:
        blocks: dict[nn.Module, Block] = {}
        for op in recording.first_runs():
            if (norm := _norm_after(op)) and all(_norm_after(run) is norm for run in recording.runs[op.slot]):
                module = op.frame.module
                with plan.considering(norm):
                    if module is recording.model:
                        raise Refused("the concatenation is in the model's own forward")
                    recording.require_replaceable(module)
                    recording.require_replaceable(norm)
                    block = blocks.get(module) or Block(recording, module, equivalent=True)
                    block.merge(op, ConcatBatchNormAct(duplicate(norm, share_tensors=True)).eval())
                    plan.edits.install(blocks.setdefault(module, block))
                    plan.edits.altered.update(run.outputs[0] for run in recording.runs[op.slot])
                    plan.match(norm, "concat_batch_norm_act")


def _norm_after(op: Op) -> FusedBatchNormAct | None:
    """The norm that is called next, if this joins channels_last images along the channels for it alone."""
    if op.name != "cat" or op.activations != op.inputs or op.position + 1 == len(op.frame.steps):
        return None
    result, following = op.outputs[0], op.frame.steps[op.position + 1]
    if op.arg(1, "dim") not in (1, -3) or not all(value.channels_last for value in op.inputs) or result.escape:
        return None
    if not isinstance(following, Frame) or following.inputs != [result] or len(result.readers) != 1:
        return None
    return following.module if type(following.module) is FusedBatchNormAct else None

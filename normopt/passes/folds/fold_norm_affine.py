from dataclasses import dataclass

from normopt.graph.dataflow import Op, Refused, Value
from normopt.graph.modules import shell
from normopt.graph.recording import Recording
from normopt.passes.analysis import weighted
from normopt.passes.analysis.algebra import Affine
from normopt.passes.analysis.folding import Folding
from normopt.passes.analysis.norms import AffineRun
from normopt.passes.base import Pass, Plan


@dataclass(frozen=True)
class FoldNormAffine(Pass):
    """Fold a LayerNorm's or GroupNorm's gain and bias into the Linear layers or unpadded convolutions that read it."""

    name = "fold-norm-affine"

    def plan(self, recording: Recording, plan: Plan) -> None:
        folding = Folding(plan)
        for op in recording.first_runs():
            if op.name not in ("layer_norm", "group_norm") or not _affine_arguments(op):
                continue
            module = op.frame.module
            with plan.considering(module):
                recording.require_changeable(module)
                sites = [AffineRun([run], _affine(run)) for run in recording.runs[op.slot]]
                if recording.outside_use(module):
                    raise Refused("other code reads its gain or bias")
                if folding.push_forward(sites):
                    bare = shell(module)
                    for name in _affine_arguments(op):
                        bare.register_parameter(name, None)
                    for flag in {"affine", "elementwise_affine"} & vars(bare).keys():
                        setattr(bare, flag, False)
                    plan.edits.swap(module, bare)
        folding.finish()


def _affine_arguments(op: Op) -> dict[str, Value]:
    given = {"weight": op.arg(2, "weight"), "bias": op.arg(3, "bias")}
    return {name: value for name, value in given.items() if value is not None}


def _affine(op: Op) -> Affine:
    """The op's gain and bias, provided that setting the module's `weight` and `bias` to None removes just those."""
    module, given = op.frame.module, _affine_arguments(op)
    for name, value in given.items():
        own = value.data is not None and value.data is module._parameters.get(name)
        if not own or value.inspectors or any(reader.slot != op.slot for reader in value.readers):
            raise Refused("its gain is not a `weight` that the norm alone uses")
        if len(value.shape) != 1:
            raise Refused("it normalises over several axes")
    if any(isinstance(step, Op) and weighted.is_weighted(step) for step in op.frame.steps):
        raise Refused("its module also runs a convolution or Linear of its own")
    data = {"scale" if name == "weight" else "shift": value.data for name, value in given.items()}
    return Affine.of(**data, axis=1 if op.name == "group_norm" else len(op.outputs[0].shape) - 1)  # type: ignore[arg-type]

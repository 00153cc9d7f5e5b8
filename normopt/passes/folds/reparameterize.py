from dataclasses import dataclass

import torch
from torch import nn

from normopt import trees
from normopt.errors import summary
from normopt.graph.dataflow import Refused
from normopt.graph.modules import duplicate, float_dtype
from normopt.graph.recording import Recording
from normopt.graph.symbolic import stand_in
from normopt.passes.base import Pass, Plan


@dataclass(frozen=True)
class Reparameterize(Pass):
    """Merge the parallel branches of RepVGG, MobileOne, FastViT and the like, through timm's own hooks."""

    name = "reparameterize"

    def plan(self, recording: Recording, plan: Plan) -> None:
        inside_merged: set[nn.Module] = set()
        for module in recording.paths:  # outermost first: a block's hook may need its children unmerged
            if module is recording.model or module not in recording.calls or module in inside_merged:
                continue
            if hook := _hook(module):
                with plan.considering(module):
                    merged = _merged(recording, module, hook)
                    if merged is not None:
                        plan.edits.swap(module, merged)
                        plan.match(module, f"merged by {type(module).__name__}.{hook}()")
                        inside_merged.update(module.modules())


def _hook(module: nn.Module) -> str | None:
    for name in ("reparameterize", "fuse"):
        if getattr(getattr(type(module), name, None), "__module__", "").startswith("timm."):
            return name
    return None


def _run_hook(module: nn.Module, hook: str, dtype: torch.dtype) -> nn.Module:
    scratch = duplicate(module).to(dtype)
    with torch.no_grad():
        return (getattr(scratch, hook)() or scratch).eval()


def _merged(recording: Recording, module: nn.Module, hook: str) -> nn.Module | None:
    """The merged block, or None if the hook has nothing left to do."""
    for child in module.modules():
        recording.require_replaceable(child)
    frames = recording.calls[module]
    if not all(frame.tensors_only for frame in frames):
        raise Refused("it takes arguments that are not tensors")
    try:
        merged = _run_hook(module, hook, torch.float64)
    except Exception as error:
        if not any(isinstance(child, nn.modules.batchnorm._BatchNorm) for child in module.modules()):
            return None  # some hooks fail on a block that is already merged
        raise Refused(f"its {hook}() fails with {summary(error)}") from error
    if repr(merged) == repr(module):
        return None
    if recording.outside_use(module):
        raise Refused("other code uses its branches")
    inputs = trees.fresh(tuple(stand_in(value) for value in frames[-1].inputs), torch.float64)
    try:
        with torch.no_grad():
            expected = duplicate(module).double()(*trees.fresh(inputs))
            actual = merged.double()(*inputs)
        scale = max(float(tensor.abs().max()) for tensor in trees.tensors(expected))
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-5 * scale)  # some hooks round to float32
    except Exception as error:
        raise Refused(f"its {hook}() changes the result") from error
    return merged.to(float_dtype(module))

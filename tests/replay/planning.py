"""Plans plain functions, and compares the plans of every build with torch in float64."""

import torch
from ops.oracle import each_build
from torch import nn
from torch.utils._pytree import tree_leaves

from normopt.replay import cpu
from normopt.replay.replayer import Replayer


def plans_of(replayer):
    return [signature.ready[1] for signature in replayer.signatures.values() if signature.ready]


def plan_of(function, *inputs):
    replayer = Replayer(cpu.CpuPlanner, wait=1)
    with torch.no_grad():
        replayer.serve(function if isinstance(function, nn.Module) else nn.Module(), "forward", function, inputs, {})
    assert replayer.refusal() is None, replayer.refusal()
    return plans_of(replayer)[0]


def _other_values(x):
    return torch.empty_strided(x.shape, x.stride()).normal_() if x.is_floating_point() else x


def _larger_batch(inputs):
    """One more item for each input that has as many as the first."""
    count = inputs[0].shape[:1]
    return [_other_values(torch.cat([x, x[:1]])) if count and x.shape[:1] == count else x for x in inputs]


def _assert_right(plan, function, inputs, tolerance):
    expected = tree_leaves(function(*(x.double() if x.is_floating_point() else x for x in inputs)))
    for ours, theirs in zip(tree_leaves(plan(inputs)), expected, strict=True):
        most = max(float(theirs.double().nan_to_num(0, 0, 0).abs().max()), 1.0)
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=tolerance * most, equal_nan=True)


def steps_of(function, *inputs, tolerance=4e-6):
    """The kinds of step that the plan has, once it has been right on other inputs than it was made from, and on a
    larger batch if it takes that. `function` also gets its inputs in float64, and must then compute in that.
    """
    others, larger = [_other_values(x) for x in inputs], _larger_batch(inputs)
    for _ in each_build():
        plan = plan_of(function, *inputs)
        # With each buffer in an allocation of its own, full of NaN, a sanitizer sees an overrun and a test sees a gap.
        for plan.program.native.separate in (True, False):
            _assert_right(plan.resized(others), function, others, tolerance)
            if resized := plan.resized(larger):
                _assert_right(resized, function, larger, tolerance)
    return plan.program.kinds

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from ops.oracle import ACTIVATIONS, activations, assert_near, assert_same, each_build, random, seeded, widths
from replay.planning import plan_of


def block(reduce, first, expand, second, inner_act, hard, act, scale=1.0):
    """Computes in its input's dtype."""

    def run(x, residual=None):
        weights = [w if w is None or w.dtype == x.dtype else w.to(x.dtype) for w in (reduce, first, expand, second)]
        inner = ACTIVATIONS[inner_act][0](F.linear(x.mean((2, 3)), *weights[:2]))
        y = x * (F.hardsigmoid if hard else F.sigmoid)(F.linear(inner, *weights[2:]))[..., None, None] * scale
        return ACTIVATIONS[act][0](y if residual is None else y + residual)

    return run


@seeded
@given(widths, widths, st.sampled_from([1, 3, 7, 30]), activations, activations, st.tuples(*[st.booleans()] * 3))
def test_matches_float64(channels, hidden, size, inner_act, act, flags):
    hard, biased, with_residual = flags
    x = random(3, channels, size, size, last=True) + torch.randn(3, channels, 1, 1)
    inputs = [x, random(*x.shape, last=True)] if with_residual else [x]
    reduce, expand = torch.randn(hidden, channels) / channels**0.5, torch.randn(channels, hidden) / hidden**0.5
    first, second = (torch.randn(hidden), torch.randn(channels)) if biased else (None, None)
    run = block(reduce, first, expand, second, inner_act, hard, act, 0.7)
    for _ in each_build():
        assert_near(plan_of(run, *inputs)(inputs), run(*(x.double() for x in inputs)), floor=1.0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("hard", [False, True])
def test_nan_and_inf_stay_in_their_image(value, hard):
    x = (clean := random(3, 11, 5, 5, last=True)).clone()
    x[1, 10, 4, 4] = value
    run = block(torch.randn(3, 11), None, torch.randn(11, 3), None, "relu", hard, "relu")
    expected = run(x)
    assert expected[::2].isfinite().all() and not expected[1].isfinite().all()
    for _ in each_build():
        assert_same(plan_of(run, clean)([x]), expected)

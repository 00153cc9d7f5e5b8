import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from ops.oracle import each_build, random, seeded, widths
from replay.planning import plan_of
from torch import nn

small = st.integers(1, 5)


@seeded
@given(widths, st.integers(1, 40), st.integers(1, 12), small, small, st.integers(0, 2), st.booleans())
def test_equals_torch_with_nan_and_inf(channels, height, width, kernel, stride, padding, ceil_mode):
    assume(2 * padding <= kernel <= min(height, width) + 2 * padding)
    x = random(2, channels, height, width, last=True)
    for value in torch.nan, torch.inf, -torch.inf:
        x[torch.rand_like(x) < 0.02] = value
    pool = nn.MaxPool2d(kernel, stride, padding, ceil_mode=ceil_mode)
    expected = pool(x)
    for _ in each_build():
        plan = plan_of(pool, x)
        assert "MaxPool" in plan.program.kinds
        torch.testing.assert_close(plan([x]), expected, rtol=0, atol=0, equal_nan=True)

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from ops.operations import on
from ops.oracle import ACTIVATIONS, activations, assert_near, assert_same, each_build, random, seeded, widths

from normopt.layers.squeeze_excite import SqueezeExcite


@seeded
@given(widths, widths, st.sampled_from([1, 3, 7, 30]), activations, activations, st.tuples(*[st.booleans()] * 3))
def test_matches_float64(channels, hidden, size, inner_act, act, flags):
    hard, biased, with_residual = flags
    x = random(3, channels, size, size, last=True) + torch.randn(3, channels, 1, 1)
    residual = random(*x.shape, last=True) if with_residual else None
    reduce, expand = torch.randn(hidden, channels) / channels**0.5, torch.randn(channels, hidden) / hidden**0.5
    first, second = torch.randn(hidden) * biased, torch.randn(channels) * biased
    inner = ACTIVATIONS[inner_act][0](x.double().mean((2, 3)) @ reduce.double().T + first)
    gate = (F.hardsigmoid if hard else F.sigmoid)(inner @ expand.double().T + second)
    expected = ACTIVATIONS[act][0](0.7 * x * gate[..., None, None] + (residual if with_residual else 0))
    layer = SqueezeExcite((reduce, first if biased else None, expand, second if biased else None), inner_act, hard)
    for _ in each_build():
        assert_near(layer(x.contiguous(memory_format=torch.channels_last), residual, act, 0.7), expected, floor=1.0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("hard", [False, True])
def test_nan_and_inf_stay_in_their_image(value, hard):
    x = random(3, 11, 5, 5, last=True)
    x[1, 10, 4, 4] = value
    layer = SqueezeExcite((torch.randn(3, 11), None, torch.randn(11, 3), None), "relu", hard)
    expected = on("reference", layer, x, None, "relu")
    assert expected[::2].isfinite().all() and not expected[1].isfinite().all()
    for _ in each_build():
        assert_same(layer(x, None, "relu"), expected)

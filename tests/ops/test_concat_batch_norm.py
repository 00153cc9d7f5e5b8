import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from ops.oracle import ACTIVATIONS, activations, assert_near, dtypes, each_build, random, seeded, widths

from normopt import ops


@seeded
@given(
    st.lists(widths.filter(lambda n: n > 1), min_size=1, max_size=5), st.sampled_from([2, 5, 40]), dtypes, activations
)
def test_matches_float64(channels, size, dtype, act):
    pieces = [random(2, n, size, 3, dtype=dtype, last=True) for n in channels]
    mean, weight, bias = torch.randn(3, sum(channels))
    parameters = mean, torch.rand(sum(channels)) + 0.3, weight, bias
    expected = ACTIVATIONS[act][0](F.batch_norm(torch.cat(pieces, 1).double(), *(t.double() for t in parameters)))
    for _ in each_build():
        actual = ops.concat_batch_norm_act(pieces, *parameters, act=act)
        assert actual.is_contiguous(memory_format=torch.channels_last)
        assert_near(actual, expected, floor=1.0)


def test_other_layouts_and_gradients_take_the_reference():
    mean, var = torch.randn(7), torch.rand(7) + 0.3
    for first in (random(2, 3, 4, 4), random(2, 3, 4, 4, last=True).requires_grad_()):
        pieces = [first, random(2, 4, 4, 4, last=True)]
        actual = ops.concat_batch_norm_act(pieces, mean, var)
        torch.testing.assert_close(actual, F.batch_norm(torch.cat(pieces, 1), mean, var))
        assert actual.requires_grad == first.requires_grad


@pytest.mark.parametrize("shape", [(2, 4, 4, 5), (3, 4, 4, 4), (2, 5, 4, 4)])
def test_pieces_that_do_not_fit_get_torchs_error(shape):
    with pytest.raises(RuntimeError):
        ops.concat_batch_norm_act(
            [random(2, 3, 4, 4, last=True), random(*shape, last=True)], torch.zeros(7), torch.ones(7)
        )

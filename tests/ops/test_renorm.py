import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ops.oracle import assert_near, assert_same, check, dtypes, each_build, random, seeded, seeds, widths

from normopt import ops

POWERS = [0.5, 1, 1.5, 2, 3, 20, math.inf]


def check_renorm(x, p, dim):
    # A limit that some slices exceed and others do not, and that none is close to.
    norms = torch.linalg.vector_norm(x.double().movedim(dim, 0).flatten(1), p, 1).sort().values
    norms = torch.cat([norms[:1] / 2, norms])
    gap = (norms[1:] / norms[:-1])[len(norms) // 4 :].argmax() + len(norms) // 4
    limit = norms[gap : gap + 2].mean().item()
    check(lambda x: ops.renorm(x, p, dim, limit), lambda x: torch.renorm(x, p, dim, limit), x)


@seeded
@given(seeds, dtypes, st.lists(st.integers(1, 7), min_size=1, max_size=3), widths, st.sampled_from(POWERS), st.data())
def test_matches_float64(seed, dtype, shape, width, p, data):
    torch.manual_seed(seed)
    x = random(*shape, width, dtype=dtype)
    check_renorm(x, p, data.draw(st.integers(-x.dim(), x.dim() - 1)))


@pytest.mark.parametrize("p", [1, 2, 2.5, math.inf])
@pytest.mark.parametrize("shape", [(50, 51, 49), (3, 5, 9001), (4099, 2, 9)], ids=str)
def test_large_tensors(shape, p):
    for dim in range(3):
        check_renorm(random(*shape), p, dim)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("p", POWERS)
@pytest.mark.parametrize(
    ("dtype", "scale", "limit"),
    [(torch.float16, 1e4, 1), (torch.bfloat16, 1e30, 1), (torch.float32, 1e30, 1e29), (torch.float32, 1e-5, 1e-6)],
)
def test_powers_that_leave_the_range_of_a_float(dtype, scale, limit, p, dim):
    x = (random(9, 200) * scale).to(dtype)
    unit = x.double() / scale
    norms = torch.linalg.vector_norm(unit, p, 1 - dim, keepdim=True) * scale
    expected = x.double() * torch.where(norms > limit, limit / (norms + 1e-7), 1)
    for _ in each_build():
        assert_near(ops.renorm(x, p, dim, limit), expected)


@pytest.mark.parametrize("p", POWERS)
@pytest.mark.parametrize("limit", [0, 1.0, math.inf])
def test_nan_inf_and_zero(p, limit):
    x = random(6, 150)
    x[0, 3], x[1, 9], x[2], x[3, 20:] = math.nan, math.inf, 0, 0
    x[4, 30], x[4, 31] = math.nan, -math.inf
    for _ in each_build():
        assert_same(ops.renorm(x, p, 0, limit), torch.renorm(x, p, 0, limit))
        assert_same(ops.renorm(x.T.contiguous(), p, 1, limit), torch.renorm(x.T, p, 1, limit))


@pytest.mark.parametrize("p", POWERS)
def test_gradient_at_zeros_and_ties(p):
    x = torch.tensor([[0.0, 0, 0], [2, -2, 0], [0, 3, 1], [0.01, 0, 0.02]])
    check(lambda x: ops.renorm(x, p, 0, 1), lambda x: torch.renorm(x, p, 0, 1), x)


def test_out():
    x, out = random(4, 5), torch.empty(4, 5)
    assert ops.renorm(x, 2, 0, 1, out=out) is out
    assert_same(out, torch.renorm(x, 2, 0, 1))

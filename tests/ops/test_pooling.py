import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from ops.oracle import assert_same, check, dtypes, each_build, random, seeded, seeds, widths

from normopt import ops

sides = st.integers(1, 20)


def check_pool(x, size):
    return check(lambda x: ops.adaptive_avg_pool2d(x, size), lambda x: F.adaptive_avg_pool2d(x, size), x)


@seeded
@given(seeds, dtypes, st.tuples(st.integers(1, 3), widths, sides, sides), st.booleans(), st.data())
def test_matches_float64(seed, dtype, shape, last, data):
    torch.manual_seed(seed)
    size = data.draw(st.integers(1, 4) | st.tuples(sides | st.none(), sides))
    check_pool(random(*shape, dtype=dtype, last=last), size)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("shape", "size"),
    [((1, 4100, 7, 7), 1), ((1, 70001, 2, 3), (3, 2)), ((1, 3, 300, 300), 1), ((3, 40, 31, 33), 2), ((5, 9, 9), 4)],
    ids=str,
)
def test_many_channels_large_windows_and_no_batch(shape, size, last):
    check_pool(random(*shape, last=last) + 3, size)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("side", "size"), [(6, 4), (6, 1), (1, 3)])
def test_the_layout_is_torchs(layout, side, size):
    x = torch.empty(2, 5, side, side, memory_format=layout).normal_()
    with ops.use_backend("native"):
        assert ops.adaptive_avg_pool2d(x, size).stride() == F.adaptive_avg_pool2d(x, size).stride()


@pytest.mark.parametrize("last", [False, True])
def test_half_precision_does_not_overflow(last):
    x = torch.full_like(random(1, 9, 64, 64, dtype=torch.float16, last=last), 60_000)
    for _ in each_build():
        assert (ops.adaptive_avg_pool2d(x, 1) == 60_000).all()
        assert (ops.adaptive_avg_pool2d(x, 30) == 60_000).all()


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("size", [1, 2, 7])
def test_nan_and_inf_stay_in_their_windows(size, last):
    x = random(2, 5, 11, 11, last=last)
    x[0, 1, 3, 3], x[1, 2, 5, 5], x[1, 4, 10, 10] = math.nan, math.inf, -math.inf
    for _ in each_build():
        assert_same(ops.adaptive_avg_pool2d(x, size), F.adaptive_avg_pool2d(x, size))

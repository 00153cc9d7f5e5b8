import itertools
import math
import mmap

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from ops.oracle import DTYPES, assert_near, assert_same, dtypes, each_build, random, seeded, seeds, widths

from normopt import ops

NAMES = ("std", "var", "std_mean", "var_mean")


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


def assert_last_bit(actual, exact):
    eps = torch.finfo(actual.dtype).eps
    torch.testing.assert_close(actual.double(), exact, rtol=eps, atol=torch.finfo(actual.dtype).tiny * eps + 1e-15)


@seeded
@given(st.data(), seeds, dtypes, st.sampled_from(NAMES), st.sampled_from([0, 1, 0.5, -1]), st.booleans())
def test_matches_float64(data, seed, dtype, name, correction, keepdim):
    torch.manual_seed(seed)
    shape = [*data.draw(st.lists(st.integers(1, 5), max_size=5)), data.draw(widths)]
    x = random(*shape, dtype=dtype).permute(data.draw(st.permutations(range(len(shape)))))
    dim = data.draw(st.none() | st.lists(st.integers(-x.dim(), -1), unique=True, min_size=1))
    if math.prod(x.shape[d] for d in dim or range(x.dim())) == 1:
        correction = 0
    options = {"correction": correction, "keepdim": keepdim}
    strides = [y.stride() for y in as_tuple(getattr(torch, name)(x, dim, **options))]
    wide = x.double().requires_grad_()
    expected = as_tuple(getattr(torch, name)(wide, dim, **options))
    grads = [torch.randn(y.shape).to(dtype) for y in expected]
    (expected_grad,) = torch.autograd.grad(expected, wide, [grad.double() for grad in grads])

    for _ in each_build():
        leaf = x.detach().requires_grad_()
        actual = as_tuple(getattr(ops, name)(leaf, dim, **options))
        assert [y.stride() for y in actual] == strides
        for found, wanted in zip(actual, expected, strict=True):
            assert_last_bit(found, wanted)
        assert_near(torch.autograd.grad(actual, leaf, grads)[0], expected_grad, floor=1)


@pytest.mark.parametrize("shape", [(70001,), (3, 40000), (40000, 3), (700, 1100), (9, 5, 130, 11), (300, 7, 9, 20)])
def test_reductions_that_are_split_into_parts(shape):
    # A trend, so that parts have different means and a wrong merge shows.
    x = torch.randn(shape) + torch.linspace(0, 50, math.prod(shape)).view(shape)
    for count in range(1, len(shape) + 1):
        for dim in itertools.combinations(range(len(shape)), count):
            expected = torch.var_mean(x.double(), dim)
            for _ in each_build():
                for found, wanted in zip(ops.var_mean(x, dim), expected, strict=True):
                    assert_last_bit(found, wanted)


@pytest.mark.parametrize(("mean", "spread"), [(1e5, 1), (0, 1e30), (0, 1e-30), (1e30, 1e25), (0, 5e37)])
@pytest.mark.parametrize("dim", [None, 0, 1])
def test_accurate_to_the_last_bit_at_any_offset_and_scale(mean, spread, dim):
    x = torch.randn(300, 500) * spread + mean
    expected = torch.std_mean(x.double(), dim)
    for _ in each_build():
        for found, wanted in zip(ops.std_mean(x, dim), expected, strict=True):
            torch.testing.assert_close(found.double(), wanted, rtol=2**-23, atol=0)


def test_outliers_where_the_pivot_is_sampled():
    x = torch.randn(16384) * 1e-3
    x[:256] = 1e4
    for _ in each_build():
        assert_last_bit(ops.var(x), x.double().var())


@pytest.mark.parametrize("dim", [None, 0, 1])
@pytest.mark.parametrize("value", [0.1, -3e38, 1e-42])
def test_a_constant_has_no_variance_and_no_gradient(value, dim):
    x = torch.full((333, 77), value, requires_grad=abs(value) < 1)
    for _ in each_build():
        std, mean = ops.std_mean(x, dim)
        assert not std.any()
        assert (mean == x[0, 0]).all()
        assert not (x.requires_grad and torch.autograd.grad(std.sum(), x)[0].any())


def test_half_precision_does_not_overflow():
    x = (torch.randn(100_000) * 10_000).half()
    for _ in each_build():
        assert_last_bit(ops.std(x), x.double().std())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("position", [(0, 0), (2, 4), (19, 36)])
def test_nan_and_inf_spread_as_in_torch(dtype, value, position):
    x = random(20, 37, dtype=dtype)
    x[position] = value
    for name, dim in itertools.product(NAMES, (None, 0, 1)):
        expected = getattr(torch, name)(x, dim)
        for _ in each_build():
            assert_same(getattr(ops, name)(x, dim), expected)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("shape", "correction"), [((), 1), ((1,), 1), ((3,), 3), ((3,), 7)])
def test_too_few_degrees_of_freedom(name, shape, correction):
    x = torch.randn(shape)
    with pytest.warns(UserWarning, match="degrees of freedom"):
        expected = getattr(torch, name)(x, correction=correction)
    for _ in each_build():
        with pytest.warns(UserWarning, match="degrees of freedom") as caught:
            assert_same(getattr(ops, name)(x, correction=correction), expected)
        assert caught[0].filename == __file__


@pytest.mark.parametrize("name", NAMES)
def test_older_spellings(name):
    x = torch.randn(4, 5)
    for args, options in [((False,), {}), ((1, False, True), {}), ((), {"unbiased": False}), (([],), {})]:
        assert_same(getattr(ops, name)(x, *args, **options), getattr(torch, name)(x, *args, **options))


def test_out():
    x, out = torch.randn(4, 5), torch.empty(4)
    assert ops.std(x, 1, out=out) is out
    assert_same(out, x.std(1))


def test_more_than_two_to_the_31_elements():
    # Pages that are only read all map to one page of zeros, so this takes no memory.
    rows, columns = 2**16 + 1, 2**15
    memory = mmap.mmap(-1, 2 * rows * columns, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    x = torch.frombuffer(memory, dtype=torch.bfloat16).view(rows, columns)
    x[-1, -1] = 2.0**20
    with ops.use_backend("native"):
        assert_last_bit(ops.var(x), torch.tensor(2**40 / x.numel(), dtype=torch.float64))
        assert ops.adaptive_avg_pool2d(x.view(1, rows, 64, 512).permute(0, 3, 1, 2), 1)[0, -1].item() == 0.25

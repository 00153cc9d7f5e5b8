import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from ops.oracle import (
    ACTIVATIONS,
    DTYPES,
    activations,
    assert_near,
    assert_same,
    check,
    dtypes,
    each_build,
    random,
    seeded,
    seeds,
    widths,
)

from normopt import ops


def check_batch_norm(x, weight, bias, residual, training, act, parameter_dtype=torch.float32):
    mean = torch.randn(x.shape[1]).to(parameter_dtype)
    var = (torch.rand(x.shape[1]) + 0.5).to(parameter_dtype)
    expected = mean.double(), var.double()

    def exact(x, weight, bias, residual):
        # Contiguous, because torch's own backward misreads some layouts that have a dimension of size 1.
        y = F.batch_norm(x.contiguous(), *expected, weight, bias, training, 0.3)
        return y if residual is None else y + residual

    def ours(x, weight, bias, residual):
        running = mean.clone(), var.clone()
        y = ops.batch_norm_act(x, *running, weight, bias, training, 0.3, residual=residual, act=act)
        for found, wanted in zip(running, expected, strict=True):
            assert_near(found, wanted, floor=1)
        return y

    assert check(ours, exact, x, weight, bias, residual, act=act).stride() == x.stride()


@seeded
@given(st.data(), seeds, dtypes, activations, st.booleans(), st.booleans())
def test_matches_float64(data, seed, dtype, act, training, last):
    torch.manual_seed(seed)
    batch, channels = data.draw(st.integers(1, 9)), data.draw(widths)
    shape = batch, channels, *data.draw(st.lists(st.integers(1, 9), max_size=3))
    assume(not training or math.prod(shape) >= 4 * channels)
    parameter_dtype = data.draw(st.sampled_from([dtype, torch.float32]))
    weight, bias = (3 * random(channels, dtype=parameter_dtype) if data.draw(st.booleans()) else None for _ in "wb")
    residual = random(*shape, dtype=dtype, last=last) if data.draw(st.booleans()) else None
    check_batch_norm(random(*shape, dtype=dtype, last=last), weight, bias, residual, training, act, parameter_dtype)


@pytest.mark.parametrize(("act", "training", "last"), list(itertools.product(ACTIVATIONS, *[(False, True)] * 2)))
def test_every_activation_in_every_mode(act, training, last):
    for dtype in DTYPES:
        x, residual = (random(3, 19, 5, 7, dtype=dtype, last=last) for _ in "xr")
        check_batch_norm(x, 3 * random(19), random(19), residual, training, act)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("shape", [(5, 3, 90, 77), (3, 1100, 9, 11), (2, 32, 256, 256)], ids=str)
def test_tensors_that_are_split_among_threads_or_outgrow_the_cache(shape, last):
    x, residual = (random(*shape, last=last) for _ in "xr")
    check_batch_norm(x, random(shape[1]), random(shape[1]), residual, True, "relu")


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("mean", "spread", "eps"), [(1e5, 1, 1e-5), (0, 1e30, 1e-5), (0, 1e-16, 1e-36)])
def test_training_at_extreme_offsets_and_scales(mean, spread, eps, last):
    check(
        lambda x: ops.batch_norm_act(x, None, None, training=True, eps=eps),
        lambda x: F.batch_norm(x, None, None, training=True, eps=eps),
        random(4, 21, 17, 17, last=last) * spread + mean,
        floor=0,
    )


def test_half_precision_does_not_overflow():
    x = (random(4, 8, 16, 16) * 10_000).half()
    check_batch_norm(x, random(8), random(8), None, True, "relu")


@pytest.mark.parametrize("act", ACTIVATIONS)
@pytest.mark.parametrize("training", [False, True])
def test_any_subset_of_gradients(act, training):
    tensors = random(3, 5, 4, 4), random(5), random(5), random(3, 5, 4, 4)
    for needed in list(itertools.product([False, True], repeat=4))[1:]:
        found = []
        for backend in ("native", "reference"):
            x, weight, bias, residual = leaves = [
                t.clone().requires_grad_(n) for t, n in zip(tensors, needed, strict=True)
            ]
            with ops.use_backend(backend):
                y = ops.batch_norm_act(
                    x, torch.zeros(5), torch.ones(5), weight, bias, training, residual=residual, act=act
                )
            y.backward(tensors[3])
            found.append([leaf.grad for leaf in leaves])
        assert_same(*found)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_nan_and_inf_stay_in_their_channel(value, training, last):
    x = random(2, 19, 5, 5, last=last)
    x[1, 7, 2, 3] = value
    expected_running = torch.zeros(19), torch.ones(19)
    expected = F.batch_norm(x, *expected_running, training=training).relu()
    for _ in each_build():
        running = torch.zeros(19), torch.ones(19)
        assert_same(ops.batch_norm_act(x, *running, training=training, act="relu"), expected)
        assert_same(running, expected_running)


def test_a_refused_call_updates_the_running_statistics_once():
    x, residual = random(4, 3, 5, 5), random(1, 3, 1, 1)
    running, expected = ((torch.zeros(3), torch.ones(3)) for _ in range(2))
    y = ops.batch_norm_act(x, *running, training=True, residual=residual)
    assert_same(y, F.batch_norm(x, *expected, training=True) + residual)
    with pytest.raises(ValueError, match="unknown activation 'tanh'; choose from relu"):
        ops.batch_norm_act(x, *running, training=True, act="tanh")
    assert_same(running, expected)

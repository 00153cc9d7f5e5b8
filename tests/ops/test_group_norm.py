import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from ops.oracle import activations, assert_near, assert_same, check, dtypes, each_build, random, seeded, seeds, widths

from normopt import ops


def exact_group_norm(x, groups, weight=None, bias=None):
    # Spelled out: torch's channels_last kernel cancels badly, and its backward wants a weight with a bias.
    y = F.layer_norm(rows := x.reshape(len(x), groups, -1), rows.shape[-1:]).view(x.shape)
    per_channel = (-1,) + (1,) * (x.dim() - 2)
    y = y if weight is None else y * weight.view(per_channel)
    return y if bias is None else y + bias.view(per_channel)


def check_group_norm(x, groups, weight, bias, act, floor=1):
    y = check(
        lambda x, weight, bias: ops.group_norm_act(x, groups, weight, bias, act=act),
        lambda x, weight, bias: exact_group_norm(x, groups, weight, bias),
        x,
        weight,
        bias,
        act=act,
        floor=floor,
    )
    assert y.stride() == x.stride()


def exact_standardized(weight, gain=None):
    y = F.layer_norm(weight, weight.shape[1:], eps=1e-6)
    return y if gain is None else y * gain.reshape(-1, *[1] * (weight.dim() - 1))


@seeded
@given(st.data(), seeds, dtypes, activations, st.integers(1, 6), st.booleans())
def test_group_norm_matches_float64(data, seed, dtype, act, groups, last):
    torch.manual_seed(seed)
    batch, channels = data.draw(st.integers(1, 5)), groups * data.draw(widths)
    shape = batch, channels, *data.draw(st.lists(st.integers(1, 7), max_size=3))
    assume(math.prod(shape[1:]) >= 4 * groups)
    parameter_dtype = data.draw(st.sampled_from([dtype, torch.float32]))
    weight, bias = (3 * random(channels, dtype=parameter_dtype) if data.draw(st.booleans()) else None for _ in "wb")
    check_group_norm(random(*shape, dtype=dtype, last=last), groups, weight, bias, act)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((1, 96, 45, 45), 32), ((3, 600, 9, 9), 1), ((2, 2080, 7, 7), 32), ((3, 6, 99, 99), 3)],
    ids=str,
)
def test_large_groups_and_many_channels(shape, groups, last):
    x = random(*shape, last=last) + 5 * random(shape[1], 1, 1)
    check_group_norm(x, groups, random(shape[1]), random(shape[1]), "silu")


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(("mean", "spread"), [(1e5, 1), (0, 1e30), (0, 1e-30)])
def test_extreme_offsets_and_scales(mean, spread, last):
    check_group_norm(random(2, 12, 17, 17, last=last) * spread + mean, 3, None, None, None, floor=0)


@pytest.mark.parametrize("last", [False, True])
def test_outliers_where_the_pivot_is_sampled(last):
    # Sums of floats about such a pivot would cancel, so the kernel has to notice and use doubles.
    x = torch.full((1, 1, 128, 128), 0.7)  # constant, so that rounding errors add up and do not average out
    x.view(-1)[[2048, 6144, 10240, 14336] if last else [32, 96, 160, 224]] = 1000.0
    x = x.expand(1, 2, 128, 128).contiguous(memory_format=torch.channels_last) if last else x
    check_group_norm(x, x.shape[1], None, None, None)


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_nan_and_inf_stay_in_their_group(value, last):
    x = random(2, 12, 5, 5, last=last)
    x[1, 7, 2, 3] = value
    for _ in each_build():
        assert_same(ops.group_norm_act(x, 4, act="relu"), F.group_norm(x, 4).relu())


def test_one_value_per_group_gives_the_bias():
    x, bias = random(3, 4), random(4)
    for _ in each_build():
        assert torch.equal(ops.group_norm_act(x, 4, random(4), bias), bias.expand(3, 4))


@seeded
@given(st.data(), seeds, dtypes, widths, st.booleans())
def test_standardize_weight_matches_float64(data, seed, dtype, channels, last):
    torch.manual_seed(seed)
    shape = channels, data.draw(widths), *data.draw(st.lists(st.integers(1, 3), max_size=3))
    assume(math.prod(shape[1:]) >= 4)
    gain_shape = data.draw(st.sampled_from([None, (channels,), (channels, 1, 1, 1), ()]))
    gain = None if gain_shape is None else random(*gain_shape)
    weight = random(*shape, dtype=dtype, last=last)
    assert check(ops.standardize_weight, exact_standardized, weight, gain).stride() == weight.stride()


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1), (torch.float16, 1e-4), (torch.float16, 1e4)])
@pytest.mark.parametrize("gain", [None, 1.7, torch.linspace(1, 2, 6).view(6, 1, 1, 1), torch.tensor([3.0])])
def test_standardize_weight_on_either_backend(backend, dtype, scale, gain):
    weight = (random(6, 5, 3, 3, last=True) * scale).to(dtype)
    with ops.use_backend(backend):
        y = ops.standardize_weight(weight, gain)
    assert (y.dtype, y.stride()) == (dtype, weight.stride())
    assert_near(y, exact_standardized(weight.double(), None if gain is None else torch.as_tensor(gain)))


@pytest.mark.parametrize("channels", [1, 6])
def test_a_gain_of_the_wrong_size_is_an_error(channels):
    with pytest.raises(RuntimeError):
        ops.standardize_weight(random(channels, 5), random(5))


def test_the_reference_keeps_its_digits_in_channels_last():
    x = random(2, 16, 96, 96, last=True) + 30
    with ops.use_backend("reference"):
        found = ops.group_norm_act(x, 2), ops.batch_norm_act(x, None, None, training=True)
    expected = F.group_norm(x.double(), 2), F.batch_norm(x.double(), None, None, training=True)
    for actual, exact in zip(found, expected, strict=True):
        assert actual.stride() == x.stride()
        assert_near(actual, exact)

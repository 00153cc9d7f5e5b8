"""The convolution kernels, through the layers that call them."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ops.oracle import (
    ACTIVATIONS,
    activations,
    assert_near,
    assert_same,
    channels_last,
    each_build,
    random,
    seeded,
    widths,
)
from timm.layers import conv2d_same
from torch import nn

from normopt import ops
from normopt.layers.packed import PackedConv2d, PackedLinear
from normopt.ops.native.convolution import Convolver
from normopt.ops.onednn import OneDnnConvolver, onednn_works

sizes = st.tuples(st.integers(1, 19), st.integers(1, 19))


def pairs(*choices):
    return st.tuples(*[st.sampled_from(choices)] * 2) | st.sampled_from([(n, n) for n in choices])


def packed(*args, same=False, winograd=True, **options):
    return PackedConv2d(nn.Conv2d(*args, **options), same, None, Convolver(winograd)).requires_grad_(False)


def check(layer, x, act=None, with_residual=False):
    convolve = conv2d_same if layer.same_pad else F.conv2d
    bias = None if layer.bias is None else layer.bias.double()
    expected = convolve(
        x.double(), layer.weight.double(), bias, layer.stride, layer.padding, layer.dilation, layer.groups
    )
    residual = random(*expected.shape, last=True) if with_residual else None
    expected = ACTIVATIONS[act][0](expected + residual if with_residual else expected)
    for _ in each_build():
        actual = layer(x, residual, act)
        assert actual.is_contiguous(memory_format=torch.channels_last)
        assert_near(actual, expected, floor=1.0)


@settings(seeded, max_examples=300)
@given(
    st.sampled_from([(1, 0), (1, 0), (2, 0), (3, 0), (5, 1), (16, 1), (43, 1)]), widths, widths, sizes,
    pairs(1, 2, 3, 5, 7), pairs(1, 2, 3), pairs(1, 1, 2), st.none() | pairs(0, 1, 3), activations,
    st.tuples(*[st.booleans()] * 3),
)  # fmt: skip
def test_any_geometry(grouping, inputs, outputs, size, kernel, stride, dilation, padding, act, flags):
    (groups, depthwise), (bias, with_residual, last) = grouping, flags
    assume(
        not padding or all(n + 2 * p > d * (k - 1) for n, p, d, k in zip(size, padding, dilation, kernel, strict=True))
    )
    inputs, outputs = (groups, groups) if depthwise else (inputs * groups, outputs * groups)
    layer = packed(inputs, outputs, kernel, stride, padding or 0, dilation, groups, bias, same=padding is None)
    check(layer, random(2, inputs, *size, last=last), act, with_residual)


@seeded
@given(st.sampled_from([1, 2]), widths, widths, sizes, pairs(0, 1, 2), activations, st.booleans())
def test_winograd(groups, inputs, outputs, size, padding, act, with_residual):
    inputs, outputs = (inputs + 24) * groups, (outputs + 16) * groups
    layer = packed(inputs, outputs, 3, padding=padding, groups=groups)
    check(layer, random(3, inputs, size[0] + 6, size[1] + 2, last=True), act, with_residual)


def test_winograd_is_used_where_it_is_allowed():
    """It shows in the last bits, of every patch but those that read a NaN."""
    x = random(1, 32, 18, 19, last=True)
    x[0, 0, 5, 5] = torch.nan
    fast, direct = (packed(32, 32, 3, padding=1, winograd=flag) for flag in (True, False))
    direct.load_state_dict(fast.state_dict())
    for _ in each_build():
        same = (fast(x).nan_to_num() == direct(x).nan_to_num())[0].all(0)
        assert same[4:8, 4:8].all() and same.sum() == 16


def check_missing_data(layer, x, value, act, with_residual):
    """Marks a few values of `x` as missing. Each output must be right on the scale of what it reads."""
    x = x.clone()
    for _ in range(3):
        x[tuple(torch.randint(size, ()) for size in x.shape)] = value
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups
    expected = F.conv2d(x.double(), layer.weight.double(), layer.bias.double(), *geometry)
    scale = F.conv2d(x.double().abs(), layer.weight.double().abs(), None, *geometry) + 1
    residual = random(*expected.shape, last=True) if with_residual else None
    expected = ACTIVATIONS[act][0](expected + residual if with_residual else expected)
    finite = expected.isfinite()
    for _ in each_build():
        actual = layer(x, residual, act).double()
        assert_same(actual[~finite], expected[~finite])
        assert ((actual - expected).abs() <= 1e-4 * scale.nan_to_num(posinf=1))[finite].all()


# What rasters hold where they have no data: GDAL's and netCDF's defaults are among them.
missing = st.sampled_from([torch.nan, torch.inf, -torch.inf, -3.4e38, 9.97e36, 1e20, -999999.0])
piecewise = st.sampled_from([None, "relu", "relu6"])


@seeded
@given(st.sampled_from([1, 2]), widths, widths, sizes, pairs(0, 1, 2), missing, piecewise, st.booleans())
def test_missing_data_spoils_only_what_reads_it_with_winograd(groups, inputs, outputs, size, padding, value, act, add):
    inputs, outputs = (inputs + 24) * groups, (outputs + 16) * groups
    layer = packed(inputs, outputs, 3, padding=padding, groups=groups)
    check_missing_data(layer, random(3, inputs, size[0] + 6, size[1] + 2, last=True), value, act, add)


@seeded
@given(
    st.sampled_from([(3, 20, 1), (17, 9, 1), (10, 14, 2), (19, 19, 19)]), pairs(1, 3, 5), pairs(1, 2), pairs(1, 2),
    missing, piecewise, st.tuples(*[st.booleans()] * 3),
)  # fmt: skip
def test_missing_data_spoils_only_what_reads_it_on_any_engine(channels, kernel, stride, dilation, value, act, flags):
    (inputs, outputs, groups), (onednn, last, add) = channels, flags
    convolver = OneDnnConvolver(1) if onednn and onednn_works() else Convolver()
    layer = PackedConv2d(nn.Conv2d(inputs, outputs, kernel, stride, 1, dilation, groups), False, None, convolver)
    check_missing_data(layer.requires_grad_(False), random(2, inputs, 9, 11, last=last), value, act, add)


@pytest.mark.parametrize(
    ("inputs", "outputs", "kernel", "groups", "size"),
    [
        (700, 150, 1, 1, 19),
        (300, 70, 3, 1, 5),
        (40, 40, 3, 1, 45),
        (96, 96, 3, 3, 9),
        (3, 20, 7, 1, 50),
        (72, 72, 5, 72, 20),
    ],
)
def test_large_work_is_shared_without_changing_a_bit(inputs, outputs, kernel, groups, size):
    layer, x = (
        packed(inputs, outputs, kernel, padding=kernel // 2, groups=groups),
        random(2, inputs, size, size, last=True),
    )
    check(layer, x, "silu", with_residual=True)
    before, results = torch.get_num_threads(), []
    try:
        for threads in 1, 2, 3, 7:
            torch.set_num_threads(threads)
            results.append(layer(x))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)


@seeded
@given(st.lists(st.integers(1, 7), max_size=3), widths, widths, activations, st.booleans(), st.booleans())
def test_linear(leading, inputs, outputs, act, with_residual, last):
    layer, x = PackedLinear(nn.Linear(inputs, outputs), None).requires_grad_(False), random(*leading, inputs, last=last)
    residual = random(*leading, outputs) if with_residual else None
    expected = F.linear(x.double(), layer.weight.double(), layer.bias.double()) + (residual if with_residual else 0)
    for _ in each_build():
        assert_near(layer(x, residual, act), ACTIVATIONS[act][0](expected), floor=1.0)


def test_a_slice_of_channels_is_served():
    check(packed(8, 8, 3), random(2, 16, 9, 9, last=True)[:, 4:12])


@pytest.mark.parametrize(
    ("x", "residual"),
    [
        (random(8, 5, 5), None),
        (random(0, 8, 5, 5), None),
        (random(2, 8, 5, 5), random(1, 4, 1, 1)),
        (random(2, 8, 5, 5), random(2, 4, 3, 3)),
        (random(2, 8, 5, 5), channels_last(random(2, 4, 3, 3, dtype=torch.float16))),
    ],
)
def test_other_calls_run_as_in_torch(x, residual):
    layer = packed(8, 4, 3)
    expected = F.conv2d(x, layer.weight, layer.bias) + (0 if residual is None else residual)
    torch.testing.assert_close(layer(x, residual, "relu"), expected.relu())
    with ops.use_backend("native"), pytest.raises(ops.BackendError):
        layer(x, residual)


@pytest.mark.parametrize("x", [random(2, 7, 5, 5), random(2, 8, 2, 5), random(2, 8, 5, 5).half(), random(8, 8)])
def test_bad_input_gets_torchs_error(x):
    with pytest.raises(RuntimeError):
        packed(8, 4, 3)(x)


def test_a_result_that_is_held_is_not_reused():
    layer, inputs = packed(8, 32, 1), [random(2, 8, 32, 32) for _ in range(4)]
    views = [layer(x)[1:] for x in inputs]
    ops.release_memory()
    for x, view in zip(inputs, views, strict=True):
        assert torch.equal(layer(x)[1:], view)

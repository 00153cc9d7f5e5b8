"""The convolution kernels, through the plans that call them."""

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
    each_build,
    random,
    seeded,
    widths,
)
from replay.planning import plan_of
from timm.layers import Conv2dSame, conv2d_same
from torch import nn

from normopt import ops
from normopt.passes import Compile
from normopt.replay.replayer import Replayer

sizes = st.tuples(st.integers(1, 19), st.integers(1, 19))


def pairs(*choices):
    return st.tuples(*[st.sampled_from(choices)] * 2) | st.sampled_from([(n, n) for n in choices])


def conv(*args, same=False, **options):
    return (Conv2dSame if same else nn.Conv2d)(*args, **options).requires_grad_(False)


def planned(layer, x, residual=None, act=None):
    """`act(layer(x) + residual)`, as a function of an input like `x`."""

    def run(x, residual=None):
        return ACTIVATIONS[act][0](layer(x) if residual is None else layer(x) + residual)

    others = [] if residual is None else [residual]
    plan = plan_of(run, x, *others)
    # torch multiplies rows that lie apart as a batch of matrices, which is another kernel.
    if isinstance(layer, nn.Conv2d) or x.is_contiguous():
        assert any("Convolution" in kind for kind in plan.program.kinds)
    return lambda x: plan.resized([x, *others])([x, *others])


def check(layer, x, act=None, with_residual=False):
    convolve = conv2d_same if type(layer) is Conv2dSame else F.conv2d
    bias = None if layer.bias is None else layer.bias.double()
    expected = convolve(
        x.double(), layer.weight.double(), bias, layer.stride, layer.padding, layer.dilation, layer.groups
    )
    residual = random(*expected.shape, last=True) if with_residual else None
    expected = ACTIVATIONS[act][0](expected + residual if with_residual else expected)
    for _ in each_build():
        assert_near(planned(layer, x, residual, act)(x), expected, floor=1.0)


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
    layer = conv(inputs, outputs, kernel, stride, padding or 0, dilation, groups, bias, same=padding is None)
    check(layer, random(2, inputs, *size, last=last), act, with_residual)


@seeded
@given(st.sampled_from([1, 2]), widths, widths, sizes, pairs(0, 1, 2), activations, st.booleans())
def test_winograd(groups, inputs, outputs, size, padding, act, with_residual):
    inputs, outputs = (inputs + 24) * groups, (outputs + 16) * groups
    layer = conv(inputs, outputs, 3, padding=padding, groups=groups)
    check(layer, random(3, inputs, size[0] + 6, size[1] + 2, last=True), act, with_residual)


def test_winograd_is_used_where_it_is_allowed():
    """It shows in the last bits, of every patch but those that read a NaN."""
    x = random(1, 32, 18, 19, last=True)
    x[0, 0, 5, 5] = torch.nan
    layer = conv(32, 32, 3, padding=1)

    def result(winograd):
        replayer = Replayer(Compile(winograd).planner, wait=1)
        replayer.serve(layer, "forward", layer, (x.nan_to_num(),), {})
        assert replayer.refusal() is None
        return replayer.serve(layer, "forward", layer, (x,), {}).nan_to_num()

    for _ in each_build():
        same = (result(True) == result(False))[0].all(0)
        assert same[4:8, 4:8].all() and same.sum() == 16


def check_missing_data(layer, x, value, act, with_residual):
    """Marks a few values of `x` as missing. Each output must be right on the scale of what it reads."""
    clean, x = x, x.clone()
    for _ in range(3):
        x[tuple(torch.randint(size, ()) for size in x.shape)] = value
    geometry = layer.stride, layer.padding, layer.dilation, layer.groups
    expected = F.conv2d(x.double(), layer.weight.double(), layer.bias.double(), *geometry)
    scale = F.conv2d(x.double().abs(), layer.weight.double().abs(), None, *geometry) + 1
    residual = random(*expected.shape, last=True) if with_residual else None
    expected = ACTIVATIONS[act][0](expected + residual if with_residual else expected)
    finite = expected.isfinite()
    for _ in each_build():
        actual = planned(layer, clean, residual, act)(x).double()
        assert_same(actual[~finite], expected[~finite])
        assert ((actual - expected).abs() <= 1e-4 * scale.nan_to_num(posinf=1))[finite].all()


# What rasters hold where they have no data: GDAL's and netCDF's defaults are among them.
missing = st.sampled_from([torch.nan, torch.inf, -torch.inf, -3.4e38, 9.97e36, 1e20, -999999.0])
piecewise = st.sampled_from([None, "relu", "relu6"])


@seeded
@given(st.sampled_from([1, 2]), widths, widths, sizes, pairs(0, 1, 2), missing, piecewise, st.booleans())
def test_missing_data_spoils_only_what_reads_it_with_winograd(groups, inputs, outputs, size, padding, value, act, add):
    inputs, outputs = (inputs + 24) * groups, (outputs + 16) * groups
    layer = conv(inputs, outputs, 3, padding=padding, groups=groups)
    check_missing_data(layer, random(3, inputs, size[0] + 6, size[1] + 2, last=True), value, act, add)


@seeded
@given(
    st.sampled_from([(3, 20, 1), (17, 9, 1), (10, 14, 2), (19, 19, 19)]), pairs(1, 3, 5), pairs(1, 2), pairs(1, 2),
    missing, piecewise, st.tuples(*[st.booleans()] * 2),
)  # fmt: skip
def test_missing_data_spoils_only_what_reads_it(channels, kernel, stride, dilation, value, act, flags):
    (inputs, outputs, groups), (last, add) = channels, flags
    layer = conv(inputs, outputs, kernel, stride, 1, dilation, groups)
    check_missing_data(layer, random(2, inputs, 9, 11, last=last), value, act, add)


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
        conv(inputs, outputs, kernel, padding=kernel // 2, groups=groups),
        random(2, inputs, size, size, last=True),
    )
    check(layer, x, "silu", with_residual=True)
    before, results = torch.get_num_threads(), []
    try:
        for threads in 1, 2, 3, 7:
            torch.set_num_threads(threads)
            results.append(planned(layer, x)(x))
    finally:
        torch.set_num_threads(before)
    assert all(torch.equal(result, results[0]) for result in results)


@seeded
@given(st.lists(st.integers(1, 7), max_size=3), widths, widths, activations, st.booleans(), st.booleans())
def test_linear(leading, inputs, outputs, act, with_residual, last):
    layer, x = nn.Linear(inputs, outputs).requires_grad_(False), random(*leading, inputs, last=last)
    residual = random(*leading, outputs) if with_residual else None
    expected = F.linear(x.double(), layer.weight.double(), layer.bias.double()) + (residual if with_residual else 0)
    for _ in each_build():
        assert_near(planned(layer, x, residual, act)(x), ACTIVATIONS[act][0](expected), floor=1.0)


def test_a_slice_of_channels_is_served():
    check(conv(8, 8, 3), random(2, 16, 9, 9, last=True)[:, 4:12])


def test_a_result_that_is_held_is_not_reused():
    inputs = [random(2, 8, 32, 32) for _ in range(4)]
    layer = planned(conv(8, 32, 1), inputs[0])
    views = [layer(x)[1:] for x in inputs]
    ops.release_memory()
    for x, view in zip(inputs, views, strict=True):
        assert torch.equal(layer(x)[1:], view)

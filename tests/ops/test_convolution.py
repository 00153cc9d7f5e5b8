"""The convolution kernels, through the layers that call them."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ops.oracle import ACTIVATIONS, activations, assert_near, channels_last, each_build, random, seeded, widths
from timm.layers import conv2d_same
from torch import nn

from normopt import ops
from normopt.layers.packed import PackedConv2d, PackedLinear
from normopt.ops.native.convolution import Convolver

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
    """It shows in how far a NaN spreads: over the patches that read it, and no further."""
    x = random(1, 32, 16, 16, last=True)
    x[0, 0, 5, 5] = torch.nan
    for _ in each_build():
        fast, direct = (packed(32, 32, 3, padding=1, winograd=flag)(x).isnan()[0, 0] for flag in (True, False))
        assert direct.sum() == 9 and direct[4:7, 4:7].all()
        assert fast[4:7, 4:7].all() and 9 < fast.sum() == fast[4:8, 4:8].sum()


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

"""The int8 and 16-bit kernels, by every instruction that this processor has, against the layers' own arithmetic."""

import os
from unittest import mock

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ops.oracle import activations, assert_near, each_build, random, seeded, without_onednn
from timm.layers import Conv2dSame
from torch import nn

from normopt import kernels, ops
from normopt.layers.narrow import DTYPES, narrowed
from normopt.ops.narrow import Grid
from normopt.ops.native.narrow import choose_microkernel

precisions = st.sampled_from(["int8", "int8", "bf16", "bf16", "fp16"])
grids = st.sampled_from([Grid.covering(-3, 3), Grid.covering(0, 2), Grid.covering(-2, 0)])
widths = st.sampled_from([1, 2, 3, 4, 7, 8, 15, 16, 17, 32, 33, 48, 64, 67, 128])
sizes = st.tuples(st.integers(1, 19), st.integers(1, 19))
GRID = Grid.covering(-3, 3)


def pairs(*choices):
    return st.tuples(*[st.sampled_from(choices)] * 2) | st.sampled_from([(n, n) for n in choices])


def each_microkernel(precision):
    """Runs the body of a loop once for each microkernel in each build."""
    for name in each_build():
        barred = []
        while "floats" not in barred:
            with mock.patch.dict(os.environ, NORMOPT_WITHOUT=",".join(barred)):
                barred.append(choose_microkernel(kernels.load(name), DTYPES[precision]))
                yield barred[-1]


def build(source, precision, grid=GRID, output=None):
    return narrowed(source, precision, **({"input": grid, "output": output} if precision == "int8" else {}))


def check(layer, x, act=None, with_residual=False):
    with ops.use_backend("reference"):
        residual = torch.randn_like(layer(x)) if with_residual else None
        expected = layer(x, residual, act)
    for _ in each_microkernel(layer.precision):
        actual = layer(x, residual, act)
        if layer.precision == "int8" and act in (None, "relu", "relu6"):
            assert torch.equal(actual, expected)
        else:
            assert_near(actual, expected.double(), floor=1.0)


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@settings(seeded, max_examples=250)
@given(
    precisions, grids, st.sampled_from([(1, 0), (1, 0), (1, 0), (2, 0), (3, 0), (5, 1), (43, 1)]), widths, widths,
    sizes, pairs(1, 2, 3, 3, 5), pairs(1, 1, 2, 3), pairs(1, 1, 2), st.none() | pairs(0, 1, 3), activations,
    st.tuples(*[st.booleans()] * 3),
)  # fmt: skip
def test_any_geometry(precision, grid, grouping, inputs, outputs, size, kernel, stride, dilation, padding, act, flags):
    (groups, depthwise), (rounds, with_residual, last) = grouping, flags
    assume(
        not padding or all(n + 2 * p > d * (k - 1) for n, p, d, k in zip(size, padding, dilation, kernel, strict=True))
    )
    inputs, outputs = (groups, groups) if depthwise else (inputs * groups, outputs * groups)
    source = (nn.Conv2d if padding else Conv2dSame)(inputs, outputs, kernel, stride, padding or 0, dilation, groups)
    output = Grid.covering(-1, 2) if rounds and act in (None, "relu") else None
    check(build(source, precision, grid, output), random(2, inputs, *size, last=last), act, with_residual)


@st.composite
def layers(draw, kinds):
    """One of these kinds, with any geometry, and an input for it."""
    kind = draw(st.sampled_from(kinds))
    axes, transposed = int(kind.__name__[-2]), "Transpose" in kind.__name__
    groups, is_depthwise = draw(st.sampled_from([(1, False), (1, False), (2, False), (5, True)]))
    inputs, outputs = (groups * (1 if is_depthwise else draw(widths)) for _ in range(2))
    kernel, stride, dilation, padding, size = (
        draw(st.tuples(*[st.integers(*bounds)] * axes)) for bounds in ((1, 4), (1, 3), (1, 2), (0, 2), (7, 9))
    )
    if transposed:
        options = {"output_padding": tuple(draw(st.integers(0, step - 1)) for step in stride)}
        size = [n - 2 for n in size]
    else:
        options = {"padding_mode": draw(st.sampled_from(["zeros", "zeros", "reflect", "replicate", "circular"]))}
        padding, stride = draw(st.sampled_from([(padding, stride), (padding, stride), ("same", 1)]))
    layer, x = (
        kind(inputs, outputs, kernel, stride, padding, dilation=dilation, groups=groups, **options),
        random(2, inputs, *size),
    )
    return layer, x.movedim(1, -1).contiguous().movedim(-1, 1) if draw(st.booleans()) else x


@settings(seeded, max_examples=40)
@given(precisions, grids, layers([nn.Conv1d, nn.Conv3d]), activations, st.booleans())
def test_sequences_and_volumes(precision, grid, case, act, with_residual):
    check(build(case[0], precision, grid), case[1], act, with_residual)


@settings(seeded, max_examples=60)
@given(precisions, grids, layers([nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d]))
def test_transposed(precision, grid, case):
    layer, x = build(case[0], precision, grid), case[1]
    with ops.use_backend("reference"), without_onednn():
        expected = layer(x)
    for _ in each_microkernel(precision):
        assert_near(layer(x), expected.double(), floor=1.0)
        assert precision != "int8" or torch.equal(layer(x), expected)


@settings(seeded, max_examples=40)
@given(precisions, grids, st.integers(1, 300), st.integers(1, 300), st.integers(1, 70), activations, st.booleans())
def test_linear(precision, grid, inputs, outputs, rows, act, with_residual):
    check(build(nn.Linear(inputs, outputs), precision, grid), random(2, rows, inputs), act, with_residual)


@pytest.mark.parametrize("precision", ["int8", "bf16"])
@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ((128, 200, 3, 1, 1), (3, 7, 7)),  # several blocks of weights
        ((64, 40, 3, 1, 1), (2, 40, 30)),  # several chunks of windows
        ((1024, 192, 1), (1, 26, 26)),  # both
        ((3, 24, 7, 2, 3), (1, 9, 3000)),  # rows that are rounded in pieces
        ((64, 16, 3, 1, 9, 9), (3, 5, 60)),  # chunks with no result in them
        ((96, 96, 3, 2, 1, 1, 96), (2, 45, 40)),  # several bands
    ],
)
def test_large_layers_on_any_number_of_threads(precision, arguments, shape, threads):
    layer, x = build(nn.Conv2d(*arguments), precision), random(shape[0], arguments[0], *shape[1:], last=True)
    threads(1)
    check(layer, x, "relu", with_residual=True)
    for _ in each_microkernel(precision):
        threads(1)
        alone = layer(x)
        for count in (2, 3, 4):
            threads(count)
            assert torch.equal(layer(x), alone)


@pytest.mark.parametrize("depth", [512, 70_000])
def test_the_largest_products_neither_saturate_nor_overflow(depth):
    weight = torch.tensor([[127], [-128], [-127]], dtype=torch.int8).expand(3, depth)
    source = nn.Linear(depth, 3, bias=False)
    layer = narrowed(source, "int8", weight=weight, weight_scale=torch.ones(3), input=Grid(1.0, 0))
    for _ in each_microkernel("int8"):
        torch.testing.assert_close(layer(torch.full((1, depth), 1e30))[0], 255.0 * weight.sum(1), rtol=1e-3, atol=0)


@pytest.mark.parametrize("precision", DTYPES)
@pytest.mark.parametrize("channels", [3, 20, 64])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_missing_value_reaches_the_results_that_read_it_and_no_others(precision, channels, value):
    layer, x = build(nn.Conv2d(channels, 20, 3, padding=1), precision), random(2, channels, 8, 9, last=True)
    x[0, 1, 4, 0] = x[0, 0, 7, 5] = value
    with ops.use_backend("reference"), without_onednn():
        expected = layer(x)
    assert expected[1].isfinite().all() and expected.isfinite().all() == (precision == "int8" and value == torch.inf)
    for _ in each_microkernel(precision):
        with ops.use_backend("auto", instruction_set=ops.native_status().instruction_set), without_onednn():
            torch.testing.assert_close(layer(x), expected, equal_nan=True, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("outputs", [5, 64, 83])
def test_a_bf16_result_can_be_rounded(outputs):
    source, x, residual = nn.Linear(40, outputs), random(9, 40), random(9, outputs)
    plain, rounding = narrowed(source, "bf16"), narrowed(source, "bf16")
    rounding.rounds_output = True  # as in the pickles of an earlier release
    for _ in each_microkernel("bf16"):
        assert torch.equal(rounding(x, residual, "relu"), plain(x, residual, "relu").bfloat16().float())
    with ops.use_backend("reference"):
        assert torch.equal(rounding(x), plain(x).bfloat16().float())


def test_changed_numbers_are_noticed():
    layer, x = build(nn.Linear(40, 24), "int8"), random(5, 40)
    for change in (layer.narrow_weight.neg_, layer.narrow_weight.data.neg_, layer.input_scale.data.sqrt_):
        before = layer(x)
        change()
        assert not torch.equal(layer(x), before)
        check(layer, x)


def test_an_unknown_instruction_is_refused(monkeypatch):
    monkeypatch.setenv("NORMOPT_WITHOUT", "amx")
    with pytest.raises(Exception, match=r"NORMOPT_WITHOUT.*amx_int8"):
        build(nn.Linear(4, 4), "int8")(random(1, 4))

"""Plans of narrow layers give what the layers do, bit for bit, with less memory between them."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from ops.oracle import assert_near, random, seeded
from ops.test_narrow_convolution import build, each_microkernel, grids, layers, precisions
from replay.planning import plan_of, plans_of
from torch import nn
from toys import needs_kernels

from normopt import ops
from normopt.compiler.opening import compiled
from normopt.compiler.tracing.tracer import trace
from normopt.ops.narrow import Grid
from normopt.replay import cpu
from normopt.replay.replayer import Replayer

pytestmark = needs_kernels
SIGNED, POSITIVE, OTHER = Grid.covering(-2, 2), Grid.covering(0, 2), Grid.covering(0, 1)
STORED = {"int8": torch.uint8, "bf16": torch.bfloat16, "fp16": torch.float32}
widths = pytest.mark.parametrize("width", [5, 24, 64, 83])


def conv(precision, inputs, outputs, kernel=1, grid=POSITIVE, output=None, groups=1):
    source = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups)
    return build(source.to(memory_format=torch.channels_last), precision, grid, output)


def written(function, x, precision, expected=None, close=False):
    """The dtype that each step writes, once every plan has been right on other inputs than it was made from."""
    others = torch.randn_like(x), torch.randn_like(torch.cat([x, x]))
    for _ in each_microkernel(precision):
        plan = plan_of(function, x)
        for plan.program.native.separate, other in zip((True, False), others, strict=True):
            slack = 2e-3 if close and precision != "int8" else 0  # another order of sums may flip a rounding
            torch.testing.assert_close(
                plan.resized([other])([other]), (expected or function)(other), rtol=0, atol=slack
            )
    return [step.y.dtype for step in compiled(trace(lambda xs: function(*xs), [x], [{0: "batch"}])).steps[1:-1]]


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@settings(seeded, max_examples=40)
@given(precisions, grids, layers([getattr(nn, f"Conv{kind}{n}d") for kind in ("", "Transpose") for n in (1, 2, 3)]))
def test_every_convolution_is_a_step_that_gives_the_layers_arithmetic(precision, grid, case):
    layer, x = build(case[0], precision, grid), case[1]
    other = torch.randn_like(x)
    with ops.use_backend("reference"):
        expected = F.relu(layer(other) + 1)
    for _ in each_microkernel(precision):
        plan = plan_of(lambda x: F.relu(layer(x) + 1), x)
        assert "Callback" not in plan.program.kinds
        assert_near(plan([other]), expected.double(), floor=1.0)


@pytest.mark.parametrize("precision", ["int8", "bf16"])
@pytest.mark.parametrize("axes", [1, 2, 3])
def test_a_decoder_stays_narrow_with_no_copy_between_its_layers(precision, axes):
    plain, transposed = getattr(nn, f"Conv{axes}d"), getattr(nn, f"ConvTranspose{axes}d")
    stem, up = build(plain(3, 24, 3, padding=1), precision, SIGNED), build(transposed(24, 20, 4, 2, 1), precision)
    last = build(plain(20, 1, 2, padding="same"), precision)
    dtypes = written(lambda x: last(up(stem(x).relu()).relu()), random(2, 3, *[5] * axes), precision, close=True)
    assert dtypes == [STORED[precision]] * 2 + [torch.float32]


@widths
@pytest.mark.parametrize("precision", STORED)
@pytest.mark.parametrize("act", [None, "relu"])
def test_a_chain_stays_narrow_through_pooling(precision, width, act):
    grid = POSITIVE if act else SIGNED
    stem, last = conv(precision, 3, width, 3, SIGNED), conv(precision, width, 9, 3, grid)
    depthwise = conv(precision, width, width, 3, grid, groups=width)

    def model(x):
        return last(depthwise(F.max_pool2d(stem(x, None, act), 3, 2, 1), None, act))

    assert written(model, random(2, 3, 13, 12), precision) == [STORED[precision]] * 3 + [torch.float32]


@widths
@pytest.mark.parametrize("grid", [POSITIVE, SIGNED])
@pytest.mark.parametrize("rounds", [True, False])
def test_a_residual_is_rounded_as_if_its_layer_did_that(width, grid, rounds):
    first, rounding = (conv("int8", width, width, 1, SIGNED, output) for output in (grid if rounds else None, grid))
    rounding.load_state_dict(first.state_dict(), strict=False)
    second, third, last = (conv("int8", width, width, kernel, grid) for kernel in (3, 1, 1))

    def model(x, first=first):
        y = first(x)
        return last(F.relu(third(second(y)) + y))

    dtypes = written(model, random(2, width, 6, 7, last=True), "int8", lambda x: model(x, rounding))
    assert dtypes == [torch.uint8] * 3 + [torch.float32]


@widths
@pytest.mark.parametrize("rounds", [True, False])
def test_so_is_a_bf16_residual(width, rounds):
    first, second, third = (conv("bf16", width, width, kernel) for kernel in (1, 3, 1))
    first.rounds_output = rounds

    def model(x, store=lambda y: y):
        y = store(first(x))
        return third(second(y), y, "relu")

    x = random(2, width, 6, 7, last=True)
    dtypes = written(model, x, "bf16", lambda x: model(x, lambda y: y.bfloat16().float()))
    assert dtypes == [torch.bfloat16, torch.bfloat16, torch.float32]


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_the_stream_of_an_mlp_stays_float32(precision):
    first, second = (build(nn.Linear(24, 24), precision) for _ in range(2))
    assert written(lambda x: second(y := first(x)) + y, random(5, 24), precision) == [torch.float32] * 2


@pytest.mark.parametrize(("grid", "dtype"), [(POSITIVE, torch.uint8), (OTHER, torch.float32)])
def test_readers_share_bytes_only_on_one_grid(grid, dtype):
    first, left, right = conv("int8", 16, 20, 1, SIGNED), conv("int8", 20, 8), conv("int8", 20, 8, 1, grid)

    def model(x):
        y = first(x)
        return left(y), right(y)

    assert written(model, random(1, 16, 5, 5, last=True), "int8")[0] == dtype


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_what_is_returned_or_read_as_floats_stays_float32(precision):
    first, second, third = (conv(precision, 16, 16) for _ in range(3))

    def model(x):
        y = first(x)
        z = second(y)
        return y, third(z), z * 2

    assert set(written(model, random(1, 16, 5, 5, last=True), precision)) == {torch.float32}


@widths
@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_layers_write_and_read_slices_of_a_concatenation(precision, width):
    left, right = (conv(precision, 16, width, kernel, SIGNED) for kernel in (1, 3))
    whole, half = conv(precision, 2 * width, 7, 3), conv(precision, width, 7, 3)

    def model(x):
        y = torch.cat([left(x, None, "relu"), right(x, None, "silu")], 1)
        return whole(y), half(y[:, width:])

    assert written(model, random(2, 16, 7, 6, last=True), precision) == [STORED[precision]] * 2 + [torch.float32] * 2


@widths
def test_a_gain_for_each_channel_goes_into_the_layer_before(width):
    first, second = build(nn.Linear(40, width), "int8"), build(nn.Linear(width, 40), "int8")
    gain = torch.rand(width) + 0.5
    dtypes = written(lambda x: second(first(x, None, "gelu") * gain) + x, random(2, 19, 40), "int8")
    assert dtypes == [torch.uint8, torch.float32]


@pytest.mark.parametrize("precision", ["int8", "bf16"])
@pytest.mark.parametrize("place", [0, 1])
@pytest.mark.parametrize("value", [torch.nan, -torch.nan])
def test_a_nan_reaches_the_result_and_the_plan_is_kept(precision, place, value):
    first, last = conv(precision, 16, 64, 1, SIGNED), conv(precision, 64, 8)

    def model(x, residual):
        return last(F.max_pool2d(first(x, residual, "relu"), 2))

    inputs = [random(2, channels, 4, 4, last=True) for channels in (16, 64)]
    replayer, module = Replayer(cpu.CpuPlanner, wait=1), nn.Module()
    replayer.serve(module, "forward", model, tuple(inputs), {})
    inputs[place][0, 3, 1, 0] = value
    missing = replayer.serve(module, "forward", model, tuple(inputs), {}).isnan()
    assert missing[0, :, 0, 0].all() and missing.sum() == 8
    assert len(plans_of(replayer)) == 1

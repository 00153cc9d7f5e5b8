"""What programs do between layers of lower precision: gains, gates and attention."""

import pytest
import torch
import torch.nn.functional as F
from ops.oracle import random
from ops.test_narrow_convolution import build, each_microkernel
from replay.planning import plan_of
from replay.test_narrow import POSITIVE, SIGNED, conv, widths, written
from torch import nn
from toys import needs_kernels

from normopt.compiler.opening import compiled
from normopt.compiler.steps.attention import Attention
from normopt.compiler.tracing.tracer import trace
from normopt.ops.narrow import to_steps

pytestmark = needs_kernels
SHRINKING = 2.0 ** -torch.arange(16.0).view(16, 1, 1)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def gains(width):
    """Powers of two, so that no order of multiplying changes a bit."""
    return 2.0 ** torch.randint(-2, 3, (width, 1, 1), generator=torch.Generator().manual_seed(width))


@widths
@pytest.mark.parametrize("grid", [POSITIVE, SIGNED])
def test_a_residual_stream_is_stored_with_its_readers_gains(width, grid):
    first, gain = conv("int8", 3, width, 3, SIGNED), 4 * gains(width)
    second, third, last = (conv("int8", width, width, kernel, grid) for kernel in (3, 1, 1))
    for layer in second, last:  # as calibration has it: no gain is below 1
        layer.input_scale.mul_(4), layer.weight_scale.div_(4)
    scale, zero_point = second.input_scale, second.input_zero_point

    def model(x, store=lambda y: y):
        y = F.max_pool2d(first(x), 2)
        return last(F.relu(third(second(y * gain)) + store(y)) * gain.flip(0))

    def stored(y):
        return to_steps(y * gain, scale, zero_point) * scale / gain

    assert written(model, random(2, 3, 9, 8), "int8", lambda x: model(x, stored)) == [torch.uint8] * 4 + [torch.float32]


@pytest.mark.parametrize(
    "parts",
    [
        lambda y: (y[:, :8], y[:, 8:]),
        lambda y: (y[:, :8, :2], y[:, :8, 2:]),
        lambda y: (y * SHRINKING, y),
    ],
)
def test_a_residual_is_not_stored_on_a_grid_that_was_not_made_for_it(parts):
    x = random(2, 3, 4, 4)
    first = conv("int8", 3, 16, 3, SIGNED)
    width = parts(first(x))[0].shape[1]
    second = conv("int8", width, width, 1, POSITIVE)

    def model(x):
        read, added = parts(first(x))
        return second(read) + added

    assert set(written(model, x, "int8")) == {torch.float32}


def test_a_residual_keeps_what_max_pooling_hides_from_the_reader():
    first, second = conv("int8", 3, 16, 3, SIGNED), conv("int8", 16, 16, 1, POSITIVE)

    def model(x):
        y = first(x)
        return second(F.max_pool2d(y, 3, 1, 1)) + y

    assert set(written(model, random(2, 3, 4, 4), "int8")) == {torch.float32}


@pytest.mark.parametrize("factor", [1.0, 2.0, -1.0])
def test_readers_share_bytes_only_with_one_positive_gain(factor):
    first, left, right = conv("int8", 16, 20, 1, SIGNED), conv("int8", 20, 8), conv("int8", 20, 8)
    one, other = gains(20) * min(factor, 1), gains(20) * factor

    def model(x):
        y = first(x).relu()
        return left(y * one), right(y * other)

    dtypes = written(model, random(1, 16, 5, 5, last=True), "int8")
    assert dtypes == [torch.uint8 if factor == 1 else torch.float32, torch.float32, torch.float32]


@widths
@pytest.mark.parametrize("precision", ["int8", "bf16"])
@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("gained", [False, True])
def test_each_sample_has_its_own_gate(width, precision, kernel, gained):
    first, last, gain = conv(precision, 3, width, 1, SIGNED), conv(precision, width, 7, kernel, SIGNED), gains(width)

    def model(x):
        y = first(x)
        y = y * y.amax((2, 3), keepdim=True)
        return last(y * gain if gained else y)

    assert written(model, random(3, 3, 7, 5), precision, close=True) == [torch.float32] * (3 + gained)


@pytest.mark.parametrize(("tokens", "width"), [(17, 5), (101, 32), (130, 70)])
@pytest.mark.parametrize("rounds", [True, False])
def test_attention_between_rounded_layers_multiplies_in_bf16(tokens, width, rounds):
    first, last = build(nn.Linear(6, 6 * width), "bf16"), nn.Linear(2 * width, 2 * width, bias=False)
    last.weight.copy_(torch.eye(2 * width))
    last = build(last, "bf16") if rounds else last

    def model(x, store=lambda y: y):
        q, k, v = store(first(4 * x)).unflatten(2, (3, 2, width)).permute(2, 0, 3, 1, 4)
        return last(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))

    x = random(2, tokens, 6)
    exact, rounded = model(x), model(x, lambda y: y.bfloat16().float())
    for _ in each_microkernel("bf16"):
        actual = plan_of(model, x)([x])
        near, far = (rounded, exact) if rounds else (exact, rounded)
        assert (actual - near).norm() < min(0.7 * (actual - far).norm(), 4e-3 * near.norm())


@pytest.mark.parametrize("rounds", [True, False])
def test_attention_leaves_the_keys_of_a_float32_layer_as_they_are(rounds):
    first, last, keys = build(nn.Linear(6, 16), "bf16"), build(nn.Linear(8, 8), "bf16"), nn.Linear(6, 8)
    keys = build(keys, "bf16") if rounds else keys

    def model(x):
        q, v = first(x).chunk(2, -1)
        return last(F.scaled_dot_product_attention(q, F.normalize(keys(x), dim=-1), v))

    steps = compiled(trace(lambda xs: model(*xs), [random(2, 65, 6)], [{0: "batch"}])).steps
    assert [step.bf16 for step in steps if isinstance(step, Attention)] == [rounds]

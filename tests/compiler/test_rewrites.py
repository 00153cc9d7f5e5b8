"""What the rewrites join, and that they stay right on any chain of operators."""

import gc
import time

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from ops.oracle import random, seeded
from replay.planning import steps_of
from toys import needs_kernels

pytestmark = needs_kernels


def weights(*shape):
    weight = torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5
    return lambda x: weight.to(x.dtype)


def test_windowed_attention_is_one_step_that_reads_and_writes_in_place():
    qkv, out, table, mask = weights(48, 16), weights(16, 16), weights(49, 2), weights(4, 16, 16)
    index = torch.randint(49, (256,))

    def block(x):
        windows = x.view(1, 2, 4, 2, 4, 16).transpose(2, 3).reshape(4, 16, 16)
        q, k, v = F.linear(windows, qkv(x)).view(4, 16, 3, 2, 8).permute(2, 0, 3, 1, 4)
        scores = (q * 0.3) @ k.mT + table(x)[index].view(16, 16, 2).permute(2, 0, 1)
        scores = scores.view(1, 4, 2, 16, 16) + mask(x)[:, None]
        mixed = scores.view(4, 2, 16, 16).softmax(-1) @ v
        return F.linear(mixed.transpose(1, 2).reshape(4, 16, 16), out(x))

    assert steps_of(block, torch.randn(1, 8, 8, 16)) == ["Pointwise", "Convolution", "Attention", "Convolution"]


def test_scores_that_are_returned_are_kept():
    def block(x):
        scores = (x @ x.mT / 4).softmax(-1)
        return scores @ x, scores

    assert "Attention" not in steps_of(block, torch.randn(2, 7, 16))


@pytest.mark.parametrize("act", [F.gelu, F.silu, lambda x: F.gelu(x, approximate="tanh")])
def test_a_gated_mlp_is_three_products(act):
    gate, up, down = weights(24, 16), weights(24, 16), weights(16, 24)

    def block(x):
        return x + F.linear(act(F.linear(x, gate(x))) * F.linear(x, up(x)), down(x))

    assert steps_of(block, torch.randn(2, 7, 16)) == ["Convolution"] * 3


@pytest.mark.parametrize("width", [64, 24])
@pytest.mark.parametrize("gate", [0, 1])
def test_a_gate_that_shares_its_product_gets_an_epilogue(width, gate):
    both, bias = weights(2 * width, 16), weights(2 * width)

    def block(x):
        halves = F.linear(x, both(x), bias(x)).chunk(2, -1)
        return F.silu(halves[gate]) * halves[1 - gate]

    assert steps_of(block, torch.randn(2, 7, 16)) == ["Convolution"] * 2


@pytest.mark.parametrize("last", [False, True])
def test_growing_concatenations_share_one_buffer(last):
    layers, gains = [weights(16, 16 * n, 1, 1) for n in range(1, 6)], [weights(16 * n, 1, 1) for n in range(1, 6)]

    def block(x):
        pieces = [x * 2]
        for layer, gain in zip(layers, gains, strict=True):
            pieces.append(F.conv2d(F.relu(torch.cat(pieces, 1) * gain(x)), layer(x)))
        return torch.cat(pieces, 1).sigmoid()

    steps = steps_of(block, random(2, 16, 5, 6, last=last))
    assert steps.count("Convolution") == 5 and (not last or steps.count("Pointwise") <= 8)


def test_rotary_embedding_is_a_pass_over_each_half():
    sin, cos = weights(7, 16), weights(7, 16)

    def rotate(x):
        return x * cos(x) + torch.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * sin(x)

    assert len(steps_of(rotate, torch.randn(2, 3, 7, 16))) <= 2


def test_convolutions_read_and_write_slices_of_channels():
    first, second, last = weights(32, 16, 1, 1), weights(16, 16, 3, 3), weights(8, 48, 1, 1)

    def block(x):
        a, b = F.silu(F.conv2d(x, first(x))).chunk(2, 1)
        return F.conv2d(torch.cat([a, b, b + F.silu(F.conv2d(b, second(x), padding=1))], 1), last(x))

    assert steps_of(block, random(2, 16, 5, 6, last=True)).count("Pointwise") <= 2


def test_a_norm_over_channels_needs_no_copies():
    def block(x):
        return F.layer_norm(x.permute(0, 2, 3, 1).contiguous(), [16]).permute(0, 3, 1, 2)

    assert steps_of(block, random(2, 16, 5, 6, last=True)) == ["LayerNorm"]


def _edited(a, b):
    a = a.clone()
    a[:, :2] += b[:, 2:4]
    return a


_SQUARE, _KERNEL = weights(4, 4), weights(4, 4, 3, 3)
# Each takes two tensors of 2x4x4x4, and gives a third.
MOVES = [
    lambda a, b: a + b,
    lambda a, b: a * b.sigmoid(),
    lambda a, b: F.relu(a),
    lambda a, b: F.silu(a * 0.5),
    lambda a, b: (a - b).relu_(),
    lambda a, b: a.transpose(1, 3),
    lambda a, b: a.permute(0, 2, 3, 1).contiguous(),
    lambda a, b: a.reshape(2, 2, 8, 4).transpose(1, 2).reshape(2, 4, 4, 4),
    lambda a, b: a.roll(1, 2),
    lambda a, b: torch.cat([a[:, :1], b[:, 1:]], 1),
    lambda a, b: torch.cat([a, b], 3)[..., 2:6],
    lambda a, b: torch.cat([a, b], 1)[:, 1:5] + torch.cat([a, b, a.abs()], 1)[:, 6:10],
    lambda a, b: torch.cat([a, b, b], 2)[:, :, 7:11] * torch.cat([a, b], 2)[:, :, ::2].sigmoid(),
    lambda a, b: torch.cat([a, b], 1)[:, 3:7] - torch.cat([a, b, a], 2)[:, :, 5:9],
    lambda a, b: torch.stack([a[..., ::2], -b[..., 1::2]], -1).flatten(3),
    lambda a, b: F.pad(a, (1, 0, 0, 1))[:, :, 1:, :4],
    lambda a, b: a[:, :1].expand(2, 4, 4, 4),
    lambda a, b: a - b.mean((2, 3), keepdim=True),
    lambda a, b: F.linear(a, _SQUARE(a)),
    lambda a, b: F.conv2d(a, _KERNEL(a), padding=1),
    lambda a, b: F.conv2d(a, _KERNEL(a), padding=1).add_(b),
    lambda a, b: F.layer_norm(a, [4], eps=1.0),
    lambda a, b: a.softmax(2),
    lambda a, b: a @ b.mT / 4,
    lambda a, b: (a @ b.mT * 0.2 + b).softmax(-1) @ a,
    lambda a, b: F.scaled_dot_product_attention(a * 0.5, b, b),
    lambda a, b: F.max_pool2d(a, 3, 1, 1),
    lambda a, b: F.interpolate(a[:, :, ::2, ::2], scale_factor=2),
    lambda a, b: a.sin(),
    _edited,
]


@settings(seeded, max_examples=120)
@given(st.lists(st.tuples(st.sampled_from(MOVES), st.integers(1, 2), st.integers(1, 4)), min_size=3, max_size=9))
def test_any_chain(moves):
    def chain(x):
        values = [x, x * 2, x + 1, -x]
        for move, first, second in moves:
            values.append(move(values[-first], values[-second]))
        return values[-1], values[-3]

    assert steps_of(chain, random(2, 4, 4, 4, last=len(moves) % 2), tolerance=2e-5)


def test_the_garbage_collector_is_no_part_of_a_call():
    thresholds = gc.get_threshold()
    gc.callbacks.append(listener := lambda *_: time.time())
    gc.set_threshold(1)
    try:
        assert steps_of(lambda x: [[] for _ in range(9)] and x.relu(), torch.randn(3)) == ["Pointwise"]
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(listener)

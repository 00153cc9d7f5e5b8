"""Each kind of step, on random shapes and layouts."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from ops.oracle import random, seeded, widths
from replay.planning import plan_of, steps_of
from torch import nn
from toys import needs_kernels

from normopt.replay.cpu import CpuPlanner
from normopt.replay.replayer import Replayer

pytestmark = needs_kernels
few = settings(seeded, max_examples=25)
small, flags = st.integers(1, 5), st.booleans()
lengths = st.sampled_from([1, 2, 5, 6, 7, 13, 16, 25, 49, 70])


@st.composite
def strided(draw, rank=4):
    """A tensor whose axes lie in any order."""
    order = draw(st.permutations(range(rank)))
    return torch.randn([draw(widths), *(draw(small) for _ in range(rank - 2)), draw(widths)][::-1]).permute(order)


FORMULAS = {
    "activations": lambda x: F.relu(x) + F.silu(x) * F.gelu(x) - F.hardswish(x) + F.gelu(x, approximate="tanh"),
    "bounds": lambda x: F.relu6(x * 4) + x.clamp(-0.5, 0.25) + x.clamp(max=0.1) + F.hardtanh(x) + F.hardsigmoid(x * 3),
    "curves": lambda x: torch.tanh(x) + torch.sigmoid(x) + torch.exp(-x.abs()) + F.leaky_relu(x, 0.2),
    "powers": lambda x: x**2 - x**3 / 7 + (x * x + 1).rsqrt() + (x * x + 2) ** 0.5 + 1 / (x * x + 3),
    "scaled": lambda x: torch.add(x, x * x, alpha=2) - torch.addcmul(x, x, x, value=0.5) + (1 - x),
    "in place": lambda x: (x + 1).mul_(x).relu_().sub_(2),
    "broadcast": lambda x: x * x[:1] + x[..., :1] - x[:, :1, :, :1],
    "slices": lambda x: x[..., ::2] * 2 + x[..., :1],
    "transposed": lambda x: x.permute(3, 1, 0, 2).contiguous().flatten(1) * 3,
}


@pytest.mark.parametrize("name", FORMULAS)
@settings(few, max_examples=8)
@given(strided())
def test_formulas(name, x):
    assert set(steps_of(FORMULAS[name], x)) == {"Pointwise"}


@pytest.mark.parametrize("name", ["activations", "bounds", "curves", "powers"])
def test_formulas_on_nan_and_huge_values(name):
    x = torch.tensor([torch.nan, 1e10, -1e10, 200, -200, 0, -0.0, 1e-30]).repeat(5)
    plan = plan_of(FORMULAS[name], torch.randn(40))
    torch.testing.assert_close(plan([x]), FORMULAS[name](x), equal_nan=True)


@few
@given(strided(), st.integers(-4, 3), st.integers(-7, 7), st.integers(0, 2))
def test_moves(x, dim, shift, pad):
    def moves(x):
        rolled = x.roll((shift, 1), (dim, (dim + 1) % 4))
        return torch.cat([x, rolled * 2, x], dim), torch.stack([x, -x], dim), F.pad(rolled, (pad, 1, 0, pad), value=3)

    assert set(steps_of(moves, x)) == {"Pointwise"}


@few
@given(strided(), st.integers(-4, 3), flags)
def test_softmax_mean_and_sum(x, dim, keep):
    def reduce(x):
        return (x * 30).softmax(dim), x.mean((dim, (dim + 1) % 4), keep), x.sum(dim, keep), x.mean()

    assert "Callback" not in steps_of(reduce, x, tolerance=1e-5)


@few
@given(lengths, st.one_of(widths, st.just(1100)), flags, flags)
def test_layer_and_rms_norm(rows, columns, affine, sliced):
    weight, bias = torch.randn(2, columns)

    def norms(x):
        x, gains = x[..., :columns], [t.to(x.dtype) for t in (weight, bias) if affine]
        return F.layer_norm(x, [columns], *gains, eps=0.1), F.rms_norm(x, [columns], *gains[:1], eps=1e-3)

    assert steps_of(norms, torch.randn(2, rows, columns + 3 * sliced)) == ["LayerNorm"] * 2


def test_layer_norm_far_from_zero():
    x, plan = torch.randn(5, 384) + 3e3, plan_of(lambda x: F.layer_norm(x, [384]), torch.randn(5, 384))
    torch.testing.assert_close(plan([x]).double(), F.layer_norm(x.double(), [384]), rtol=0, atol=2e-4)


@few
@given(small, widths, small, flags)
def test_group_norm_takes_its_activation(groups, size, height, last):
    weight, bias = torch.randn(2, groups * size)
    x = random(2, groups * size, height, 3, last=last)
    steps = steps_of(lambda x: F.silu(F.group_norm(x, groups, weight.to(x.dtype), bias.to(x.dtype), 0.1)), x)
    assert sum(step.endswith("GroupNorm") for step in steps) == 1 and "Callback" not in steps


@few
@given(lengths, lengths, widths, widths, st.sampled_from([None, "bias", "mask", "computed"]))
def test_attention(queries, keys, depth, width, kind):
    bias = torch.randn(3, queries, keys)

    def attend(q, k, v, computed):
        masks = {None: None, "bias": bias.to(q.dtype), "mask": bias > -0.5, "computed": computed}
        return F.scaled_dot_product_attention(q.transpose(1, 2), k.transpose(1, 2), v, masks[kind])

    inputs = torch.randn(2, queries, 3, depth), torch.randn(2, keys, 3, depth), torch.randn(2, 3, keys, width)
    assert steps_of(attend, *inputs, torch.randn(2, 1, 1, keys)).count("Attention") == 1


@few
@given(lengths, widths, widths, flags)
def test_products_of_activations(rows, depth, columns, transposed):
    b = torch.randn(3, columns, depth).mT if transposed else torch.randn(3, depth, columns)
    assert "Matmul" in steps_of(torch.bmm, torch.randn(3, rows, depth), b)


RESAMPLINGS = {
    "nearest": lambda x, n: F.interpolate(x, scale_factor=n / 2 + 0.5),
    "exact": lambda x, n: F.interpolate(x, (n, 7), mode="nearest-exact"),
    "bilinear": lambda x, n: F.interpolate(x, scale_factor=n, mode="bilinear", align_corners=n % 2 == 0),
    "bicubic": lambda x, n: F.interpolate(x, (9, n), mode="bicubic"),
    "average": lambda x, n: F.avg_pool2d(x, (3, 2), (n, 1), 1, n % 2 == 0, n > 2),
    "adaptive": lambda x, n: F.adaptive_avg_pool2d(x, (n, 2)),
    "reflect": lambda x, n: F.pad(x, (1, 2, n % 3, 0), "reflect"),
    "replicate": lambda x, n: F.pad(x, (n, 0, 1, 2), "replicate"),
    "max": lambda x, n: F.max_pool2d(x, 3, n, 1, ceil_mode=n % 2 == 0),
}


@pytest.mark.parametrize("name", RESAMPLINGS)
@settings(few, max_examples=8)
@given(widths, st.integers(3, 12), st.integers(3, 9), small, flags)
def test_resampling(name, channels, height, width, n, last):
    def resample(x):
        layer = F.conv2d(x, gains.to(x.dtype), groups=channels) if name.startswith("bi") else x
        return RESAMPLINGS[name](layer, n)

    gains = torch.rand(channels, 1, 1, 1)  # a plan leaves it to torch to interpolate what no layer has computed
    steps = steps_of(resample, random(2, channels, height, width, last=last))
    is_copy = n == 1 and name in ("nearest", "bilinear")
    assert bool({"Resample", "MaxPool"} & set(steps)) != is_copy and "Callback" not in steps


@few
@given(small, widths, widths, st.sampled_from([1, 3]), st.integers(1, 2), flags)
def test_plain_convolutions(groups, inputs, outputs, kernel, stride, last):
    assume(groups * inputs * outputs < 4000)
    weight, bias = torch.randn(groups * outputs, inputs, kernel, kernel), torch.randn(groups * outputs)
    weights = {dtype: (weight.to(dtype), bias.to(dtype)) for dtype in (torch.float32, torch.float64)}
    x = random(2, groups * inputs, 6, 5, last=last)
    steps = steps_of(lambda x: F.conv2d(x, *weights[x.dtype], stride, 1, 1, groups), x)
    assert any("Convolution" in step for step in steps)


def test_an_operator_with_no_kernel_calls_back():
    def mixed(x, indices):
        top = (x * 2).topk(3).values.cummin(1).values.cumsum(1)
        return top + 1, x[:, indices].sin().argmax(1), (x > 0).any()

    steps = steps_of(mixed, torch.randn(4, 9), torch.tensor([3, 1]))
    assert {"Callback", "Pointwise", "Cumsum", "Take", "TopK", "Reduce"} == set(steps)


def test_writes_to_parts_keep_their_order():
    def edit(x):
        y, z = x * 2, torch.zeros(4, 9, dtype=x.dtype)
        before = y + 1
        y[:, :3] += 5
        y[1] = y[0] * x[2]
        z[:, 2:] = y[:, :7]
        z[0].sigmoid_()
        return before, y, z, y[2:]

    assert steps_of(edit, torch.randn(4, 9))


def test_a_plan_is_dropped_when_a_view_that_it_read_gets_other_data():
    module, x = nn.Module(), torch.randn(2, 8)
    module.gains, replayer = nn.Buffer(torch.randn(8).view(1, 8)), Replayer(CpuPlanner, wait=1)

    def call():
        return replayer.serve(module, "forward", lambda x: x * module.gains, (x,), {})

    call()
    assert replayer.refusal() is None
    module.gains.data = torch.randn(1, 8)
    assert torch.equal(call(), x * module.gains)

"""The activations and the 16-bit conversions, value by value, through a batch norm that changes nothing."""

import math

import pytest
import torch
from ops.oracle import ACTIVATIONS, assert_same, each_build

from normopt import ops


def scaled(x, act=None, weight=1.0):
    vectors = torch.zeros(1), torch.full((1,), 0.5), torch.full((1,), weight)
    return ops.batch_norm_act(x.view(1, 1, -1), *vectors, eps=0.5, act=act).view(-1)


def test_the_table_has_the_activations_that_are_tested():
    assert {name: function for name, (function, _) in ACTIVATIONS.items() if name} == ops.ACTIVATIONS


@pytest.mark.parametrize("act", ops.ACTIVATIONS)
def test_values_and_gradients_across_the_range(act):
    sizes = torch.cat([torch.linspace(0, 20, 4001), torch.logspace(-30, 30, 601), torch.tensor([3.0, 6.0])])
    x = torch.cat([sizes, -sizes]).requires_grad_()
    wide = x.detach().double().requires_grad_()
    expected = ops.ACTIVATIONS[act](wide)
    (expected_grad,) = torch.autograd.grad(expected.sum(), wide)
    for _ in each_build():
        y = scaled(x, act)
        torch.testing.assert_close(y.double(), expected, rtol=5e-7, atol=1e-7)
        torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0].double(), expected_grad, rtol=0, atol=1.5e-6)


@pytest.mark.parametrize("act", ops.ACTIVATIONS)
def test_nan_and_inf(act):
    x = torch.tensor([math.nan, math.inf, -math.inf])
    for _ in each_build():
        assert_same(scaled(x, act), ops.ACTIVATIONS[act](x.double()).float())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("weight", [1.0, 1.5, 0.3, 1.0003, 1e-3])
def test_every_16_bit_value_converts_and_rounds_as_in_torch(dtype, weight):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    expected = (x.float() * weight).to(dtype)
    for _ in each_build():
        torch.testing.assert_close(scaled(x, weight=weight), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("act", ops.ACTIVATIONS)
def test_torchscript_computes_the_table(act):
    x = torch.linspace(-8, 8, 33)
    assert torch.equal(torch.jit.script(ops.activations.activate)(x, act), ops.ACTIVATIONS[act](x))

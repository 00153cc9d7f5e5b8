"""A check that shows little says so, and an ordinary one says nothing."""

import copy

import pytest
import torch
from torch import nn
from toys import BN, chain, conv, images, net, sample

import normopt


def classifier(*last):
    return chain(conv(), BN(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5), *last)


def notices(model, x=None, **options):
    return " ".join(normopt.convert(model, (images() if x is None else x,), tune=False, **options).report.notices)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_an_ordinary_model_gets_no_notice(dtype):
    assert notices(classifier(nn.Softmax(1)), dtype=dtype) == ""
    assert notices(sample("resnet"), torch.zeros(1, 3, 32, 32), dtype=dtype) == ""


def test_a_saturated_softmax_is_named():
    model = classifier(nn.Softmax(1))
    model[5].bias.data[0] += 20
    assert "saturated" in notices(model)


@pytest.mark.parametrize("batch", [1, 2])
def test_an_output_that_ignores_the_input_is_named(batch):
    model = net(lambda s, x: s.body(x.view(batch, 3, 12, 12)), body=classifier())
    assert notices(model, images(batch)) == ""
    model.body[5].weight.data *= 1e-7
    assert "does not depend on the input" in notices(model, images(batch))
    assert "could hardly have failed" in normopt.verify(model, lambda x: model(x), (images(batch),)).notices[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.int32])
def test_a_blank_example_is_not_the_only_evidence(dtype):
    model = net(lambda s, x: s.conv(x.to(s.conv.weight) / 255), conv=conv())
    swapped = copy.deepcopy(model)
    swapped.conv.weight.data = swapped.conv.weight.data.flip(1)
    blank = torch.zeros(2, 3, 8, 8, dtype=dtype)
    assert not normopt.verify(model, swapped, (blank,), sites=False).passed
    assert normopt.verify(model, copy.deepcopy(model), (blank,)).notices == []


def test_a_tolerance_that_widens_is_named_with_its_cause():
    model = chain(conv(), BN(8), net(lambda s, x: (x + 1e5) - 1e5), conv(8, 2))
    assert "widened from 1e-04" in notices(model) and "loses its precision at 2" in notices(model)
    assert "widened" not in notices(model, rtol=0.1)


@pytest.mark.parametrize("after", [lambda y, x: y, lambda y, x: x / y.mean().sqrt()], ids=["shown", "hidden"])
def test_an_overflow_is_called_one(after):
    model = chain(conv(), BN(8), net(lambda s, x: after((x * 400).square(), x)))
    with pytest.raises(normopt.CheckFailed, match="the original overflows float16 at square in 2; use bfloat16"):
        notices(model, dtype="float16")


def test_an_overflow_of_the_candidate_alone_is_called_one():
    model = net(lambda s, x: s.conv(x) * s.gain / s.gain, conv=conv(), gain=1.0)
    candidate = copy.deepcopy(model).half()
    candidate.gain = 6e4
    assert "overflows float16" in normopt.verify(model, candidate, (images(),)).reason

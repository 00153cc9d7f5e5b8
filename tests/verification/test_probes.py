"""Probes are valid for the model, and hold nothing of the example."""

import pytest
import safetensors.torch
import torch
from torch import nn
from toys import BN, chain, conv, images, net

import normopt
from normopt.verification.probes import make_probe
from normopt.verification.reference import Reference


def probe(function, *example):
    reference = Reference(function, torch.float32)
    return make_probe(reference, example, 0).inputs, reference.notices


def likeness(a, b):
    return abs(float(torch.corrcoef(torch.stack([a.flatten().double(), b.flatten().double()]))[0, 1]))


def test_a_bundle_does_not_hold_a_uint8_example(tmp_path):
    photo = torch.randint(256, (2, 3, 16, 16), dtype=torch.uint8)
    model = net(lambda s, x: s.body(x.to(s.body[0].weight) / 255), body=chain(conv(), BN(8)))
    normopt.convert(model, (photo,), tune=False).save(tmp_path / "out", formats=[])
    stored = [
        x for x in safetensors.torch.load_file(tmp_path / "out/probes.safetensors").values() if x.dtype == photo.dtype
    ]
    assert len(stored) == 3 and all(x.max() > 200 and likeness(x[0, :, :16, :16], photo[0]) < 0.2 for x in stored)


def test_ids_masks_and_timesteps_stay_valid():
    table = nn.Embedding(50, 4)

    def model(x, ids, mask, steps):
        scores = table(ids).sum(-1).masked_fill(mask == 0, -torch.inf).softmax(-1)
        return x, scores, table(steps)

    example = images(), torch.randint(3, 50, (2, 40)), torch.ones(2, 40).long(), torch.tensor([49, 49])
    (_, ids, mask, steps), notices = probe(model, *example)
    assert likeness(ids, example[1]) < 0.5 and ids.min() >= 3 and not notices
    assert mask.unique().tolist() == [0, 1] and not torch.equal(steps, example[3])


@pytest.mark.parametrize("kind", ["labels", "positive"])
def test_a_model_that_refuses_noise_gets_the_examples_values_in_another_order(kind):
    def model(x):
        assert kind == "positive" or set(x.unique().tolist()) <= {0, 7, 255}
        return x.log() if kind == "positive" else x

    x = images().abs() if kind == "positive" else torch.tensor([0, 7, 255])[torch.randint(3, (2, 20, 20))]
    (made,), notices = probe(model, x)
    assert likeness(made, x) < 0.2 and not notices


def test_a_probe_that_must_stay_near_the_example_says_so():
    def model(x):
        assert (x[:, 1] > x[:, 0]).all()
        return x

    x = torch.rand(40, 1) + torch.tensor([0.0, 1.0])
    assert "a bundle stores them" in probe(model, x)[1][0]

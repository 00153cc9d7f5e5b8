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
    made = make_probe(Reference(function, torch.float32), example, 0)
    return made.inputs, made.copied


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
    (_, ids, mask, steps), copied = probe(model, *example)
    assert likeness(ids, example[1]) < 0.5 and ids.min() >= 3 and not copied
    assert mask.unique().tolist() == [0, 1] and not torch.equal(steps, example[3])


def is_one(x):
    return torch.allclose(x.double(), torch.ones(()).double(), atol=1e-4)


def boxes():
    corners = 20 + 100 * torch.rand(2, 4, 2)
    return torch.cat([corners, corners + 30 + 100 * torch.rand(2, 4, 2)], -1)


def covariance():
    a = torch.randn(2, 3, 3)
    return a @ a.mT + torch.eye(3)


PICKY = {
    "positive": (lambda: images().abs(), lambda x: (x > 0).all()),
    "a narrow range": (lambda: 35 + 5 * torch.rand(2, 8), lambda x: ((x > 30) & (x < 45)).all()),
    "labels": (lambda: torch.tensor([0, 7, 255])[torch.randint(3, (2, 20, 20))], lambda x: len(x.unique()) == 3),
    "whole floats": (lambda: torch.randint(90, (2, 9)).float(), lambda x: (x % 1 == 0).all()),
    "boxes": (boxes, lambda x: (x[..., 2:] > x[..., :2]).all()),
    "whole boxes": (lambda: boxes().long(), lambda x: (x[..., 2:] > x[..., :2]).all()),
    "rising": (lambda: torch.randperm(999)[:24].view(2, 12).sort().values, lambda x: (x.diff() > 0).all()),
    "falling": (lambda: torch.rand(9, 2).sort(0, descending=True).values, lambda x: (x.diff(dim=0) < 0).all()),
    "probabilities": (lambda: images().softmax(1), lambda x: is_one(x.sum(1))),
    "unit vectors": (lambda: nn.functional.normalize(torch.randn(2, 9)), lambda x: is_one(x.norm(dim=1))),
    "one-hot": (lambda: torch.eye(9)[torch.randperm(9)[:6]].bool(), lambda x: is_one(x.sum(1))),
    "three of ten": (lambda: torch.rand(4, 10).argsort(1) < 3, lambda x: (x.sum(1) == 3).all()),
    "a permutation": (lambda: torch.randperm(20), lambda x: x.sort().values.tolist() == list(range(20))),
    "a covariance": (covariance, lambda x: torch.linalg.cholesky(x) is not None and torch.allclose(x, x.mT)),
    "lengths": (lambda: torch.tensor([1, 9, 2]), lambda x: x.sum() == 12),
}


@pytest.mark.parametrize(("make", "is_valid"), PICKY.values(), ids=PICKY)
def test_a_model_that_refuses_noise_gets_neither_a_near_copy_nor_a_shuffle(make, is_valid):
    def model(image, x):
        assert is_valid(x)
        return image

    (_, made), copied = probe(model, images(), x := make())
    assert is_valid(made) and not copied and not torch.allclose(made.double(), x.double(), rtol=0.06)
    assert (
        x.dtype == torch.bool
        or is_valid is PICKY["a permutation"][1]
        or not torch.equal(made.flatten().sort().values, x.flatten().sort().values)
    )


@pytest.mark.parametrize(
    "pair",
    [
        ([[47.0]], [[63.0]]),
        ([48.85, 48.86], [52.52, 52.53]),
        ([[731, 731]], [[640, 1001]]),
        ([[True]], [[False]]),
        ([[True, True, False]], [[False, False, False]]),
        ([1 + 2j, 2 - 1j], [2 + 1j, -1 + 2j]),
    ],
    ids=str,
)
def test_a_few_values_cannot_be_told_from_others_like_them(pair):
    first, second = (probe(lambda x: x, torch.tensor(values))[0][0] for values in pair)
    assert torch.equal(first, second)


def test_a_tensor_that_nothing_can_stand_in_for_is_known():
    secret = torch.randint(999, (8,))

    def model(x, key):
        assert torch.equal(key, secret)
        return x

    (made, _), copied = probe(model, x := images(), secret)
    assert copied == (1,) and likeness(made, x) < 0.2

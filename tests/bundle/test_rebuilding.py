"""A bundle opens on a fresh model, though the one that was converted held more than its constructor makes."""

from pathlib import Path

import pytest
import torch
from torch import nn
from toys import images

import normopt
from normopt.models.loading import load_model


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.gain = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), None

    def forward(self, x):
        return self.norm(self.conv(x)) * self.factor(x)

    def factor(self, x):
        return self.gain

    def use(self):
        """What becomes of it between its construction and its conversion."""


class MadeInEval(Base):
    def train(self, mode=True):
        self.gain = None if mode else float(self.conv.weight.detach().sum())
        return super().train(mode)


class MadeOnce(Base):
    def train(self, mode=True):
        self.gain = self.conv.weight.detach().sum() if self.gain is None and not mode else self.gain
        return super().train(mode)


class Drawn(Base):
    def __init__(self):
        super().__init__()
        self.gain = {"parts": [torch.rand(4, 1, 1), torch.rand(())]}

    def factor(self, x):
        return sum(self.gain["parts"])


class SetLater(Base):
    def use(self):
        self.gain = torch.rand(4, 1, 1)


class GrownBuffer(Base):
    persistent, first = True, torch.ones(0)

    def __init__(self):
        super().__init__()
        self.register_buffer("bank", self.first, self.persistent)

    def factor(self, x):
        return self.bank.sum()

    def use(self):
        self.bank = torch.rand(5)


class EmptyBuffer(GrownBuffer):
    first = None


class TransientBuffer(GrownBuffer):
    persistent = False


class Lazy(Base):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.gain = nn.LazyConv2d(4, 3), nn.LazyBatchNorm2d(), 1

    def use(self):
        self(images())


class ExtraState(Base):
    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, state):
        self.gain = state["gain"]

    def use(self):
        self.gain = 0.3


class ComplexAnswer(Base):
    def forward(self, x):
        return torch.fft.rfft2(self.conv(x))


class KeyedCache(Base):
    size = None

    def factor(self, x):
        if self.size != x.shape[-1]:
            self.size, self.gain = x.shape[-1], torch.tensor(float(x.shape[-1]))
        return self.gain

    def use(self):
        self(images())


@pytest.mark.parametrize(
    "kind",
    [MadeInEval, MadeOnce, Drawn, SetLater, GrownBuffer, EmptyBuffer, TransientBuffer, Lazy, ExtraState, ComplexAnswer],
)
def test_a_fresh_model_becomes_the_one_that_was_converted(tmp_path, kind):
    model, x = kind(), images()
    model.use()
    normopt.convert(model.eval(), (x,), tune=False).save(tmp_path, [])
    with torch.no_grad():
        torch.testing.assert_close(normopt.load(tmp_path, kind)(x), model(x), rtol=1e-4, atol=1e-5)


def test_a_cache_stays_with_its_own_key(tmp_path):
    model, x = KeyedCache().eval(), images(size=20)
    model.use()
    normopt.convert(model, (images(),), tune=False).save(tmp_path, [])
    with torch.no_grad():
        wanted = model(x)
        torch.testing.assert_close(normopt.load(tmp_path, model)(x), wanted, rtol=1e-4, atol=1e-4)


def test_seeded_weights_reach_a_cache():
    model = load_model(f"{Path(__file__)}:MadeInEval", random_weights=True, input_shapes=[(2, 3, 8, 8)]).module
    assert model.gain == float(model.conv.weight.detach().sum())

import random
from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

from normopt.graph.state import unchanged


class Tracker:
    def __init__(self):
        self.tracks = {"ages": [1]}


class Forgetless(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(100, 100)
        self.register_buffer("written", torch.zeros(100, 100))
        self.register_buffer("replaced", torch.zeros(2))
        self.register_buffer("grown", torch.zeros(2))
        self.plain, self.array = torch.zeros(2), np.zeros(2)
        self.count, self.first, self.history, self.window = 0, True, [], deque([0.0], maxlen=1)
        self.seen = {}
        self.tracker, self.generators = Tracker(), (torch.Generator(), random.Random(0), np.random.default_rng(0))

    def forward(self):
        self.written += 1
        self.replaced = self.replaced + 1
        self.grown.resize_(len(self.grown) + 1).fill_(1)
        self.plain.data.add_(1)
        self.array += 1
        self.linear.bias.data += 1
        self.linear.weight.data = self.linear.weight.data * 2
        self.count += 1
        self.added = getattr(self, "added", 0) + 1
        del self.first
        self.history.append(1)
        self.seen[len(self.seen)] = None
        self.window.append(self.window[0] + 1)
        self.tracker.tracks["ages"][0] += 1
        tensors = self.written, self.replaced, self.grown, self.plain, self.array, *self.linear.parameters()
        draws = float(torch.rand((), generator=self.generators[0])), *(g.random() for g in self.generators[1:])
        plain = self.count, self.added, len(self.history), self.window[0], self.tracker.tracks["ages"][0]
        return [x.sum().item() for x in tensors], draws, plain, list(self.seen)


def test_every_kind_of_state_is_put_back():
    model = nn.Sequential(Forgetless())
    with unchanged(model):
        first = model[0]()
    with pytest.raises(ZeroDivisionError), unchanged(model):
        assert model[0]() == first
        raise ZeroDivisionError
    assert model[0]() == first


def test_tensors_that_were_not_written_keep_their_memory_and_version():
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64)).eval()
    model.register_buffer("missing", torch.tensor(torch.nan))
    before = [(x.data_ptr(), x._version) for x in model.state_dict(keep_vars=True).values()]
    with unchanged(model):
        model(torch.randn(1, 64, 4, 4))
    assert [(x.data_ptr(), x._version) for x in model.state_dict(keep_vars=True).values()] == before


def test_a_model_made_in_inference_mode():
    with torch.inference_mode():
        model = nn.BatchNorm2d(2)
    with unchanged(model), torch.inference_mode():
        model(torch.randn(2, 2, 4, 4))
    assert not model.running_mean.any()

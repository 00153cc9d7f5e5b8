"""A module that has a plan stays an ordinary module."""

import copy
import itertools
import pickle
import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from replay.planning import plans_of
from torch import nn
from toys import BN, assert_same, chain, conv, images, needs_kernels, net

import normopt
from normopt import ops
from normopt.conversion.options import Options
from normopt.conversion.pipeline import convert_loaded, load_named
from normopt.guards.entries import guards_in
from normopt.replay.replayer import PLANNED_CALL

pytestmark = needs_kernels
SETTINGS = types.SimpleNamespace(gain=1.0)


def plans(module):
    return plans_of(guards_in(module)[0].replayer)


def warmed(module, x):
    for _ in range(PLANNED_CALL):
        module(x.clone())
    return module


def with_head(head, /, **members):
    """A model whose forward ends in `head(self, features)`, and its conversion."""
    model = net(lambda self, x: head(self, self.body(x)), body=chain(conv(), BN(8), nn.ReLU()), **members)
    return model, normopt.convert(model, images(), tune=False).model


@pytest.fixture(autouse=True)
def _no_grad():
    """The gradient mode is part of a signature, and `assert_same` must meet the plan."""
    with torch.no_grad():
        yield


@pytest.fixture
def pair():
    model = chain(conv(), BN(8), nn.ReLU(), conv(8, 8), nn.GroupNorm(2, 8), nn.GELU(), nn.Linear(12, 5))
    module = warmed(normopt.convert(model, images(), tune=False).model, images())
    assert len(plans(module)) == 1
    return model, module


def test_the_report_says_whether_calls_are_replayed():
    model, _ = with_head(lambda self, y: y[y.sum((1, 2, 3)) > -1e9])
    refused = normopt.convert(model, images(), tune=False).report.passes[-1]
    assert refused.name == "compile" and not refused.matches and "decides the shape" in refused.refusals[0].detail
    assert normopt.convert(model.body, images(), tune=False).report.passes[-1].matches
    assert not guards_in(normopt.convert(model.body, images(), tune=False, skip=["replay"]).model)[0].replayer


def test_a_cache_that_only_the_original_has_filled_does_not_count_against_the_plan():
    small = {"embed_dims": [8] * 4, "depths": [1] * 4, "num_heads": [1] * 4}
    options = Options(random_weights=True, input_shapes=[(2, 3, 32, 32)], model_args=small, tune=False)
    loaded = load_named("tiny_vit_5m_224", options)
    loaded.module(*loaded.example)
    assert loaded.module.stages[1].blocks[0].attn.attention_bias_cache
    result = convert_loaded(loaded, options)
    assert result.report.passes[-1].matches and plans(warmed(result.model, loaded.example[0]))


def test_each_shape_gets_a_plan_and_they_are_bounded(pair):
    model, module = pair
    for batch in range(1, 21):
        assert_same(model, warmed(module, images(batch)), images(batch))
    assert len(plans(module)) == 16
    assert_same(model, module, images(2))
    assert_same(model, warmed(module, x := images().contiguous(memory_format=torch.channels_last)), x)


def test_results_are_the_callers_own(pair):
    model, module = pair
    x = images()
    first, given = module(x), x.clone()
    kept = first.clone()
    module(images()).zero_()
    assert torch.equal(first, kept) and torch.equal(x, given) and first.stride() == model(x).stride()


def test_threads_share_the_module(pair):
    model, module = pair
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: assert_same(model, module, x), [images(1 + n % 2) for n in range(60)]))


@torch.enable_grad()
def test_gradients_and_other_modes(pair):
    model, module = pair
    assert len(plans(warmed(module, images()))) == 2
    x = images().requires_grad_()
    ours, theirs = (torch.autograd.grad(m(x).square().sum(), x)[0] for m in (module, model))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * theirs.abs().max())
    with torch.inference_mode():
        assert warmed(module, images())(images()).is_inference()
    assert not module(images()).is_inference()
    with torch.autocast("cpu"):
        assert warmed(module, images())(images()).dtype is torch.bfloat16
    module.requires_grad_()
    assert module(images()).requires_grad


def test_copies_have_plans_of_their_own(pair):
    model, module = pair
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert not plans(twin) and plans(warmed(twin, images()))
        twin[6].bias += 1
        torch.testing.assert_close(twin(x := images()), module(x) + 1)
        assert_same(model, module, images())


CHANGES = {
    "in place": lambda m: m[3].weight.mul_(2),
    "through data": lambda m: m[3].weight.data.mul_(2),
    "one bias through data": lambda m: m[6].bias.data[2:3].add_(1),
    "through NumPy": lambda m: m[4].weight.detach().numpy().__imul__(2),
    "new data": lambda m: setattr(m[6].weight, "data", m[6].weight.data * 3),
    "new parameter": lambda m: setattr(m[6], "bias", nn.Parameter(torch.ones(5), requires_grad=False)),
    "attribute": lambda m: setattr(m[4], "eps", 0.5),
    "new layer": lambda m: m.__setitem__(6, nn.Tanh()),
    "another layer": lambda m: m.append(nn.Tanh()),
    "hook": lambda m: m[6].register_forward_hook(lambda _, __, y: y * 2),
    "patch": lambda m: setattr(m[6], "forward", torch.sin),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_shows_at_the_next_call(pair, name):
    model, module = pair
    CHANGES[name](model), CHANGES[name](module)
    for _ in range(PLANNED_CALL + 1):
        assert_same(model, module, images())


def test_hooks_are_called_every_time_and_the_plan_comes_back(pair):
    _, module = pair
    seen = []
    handle = module[6].register_forward_hook(lambda *_: seen.append(1))
    for _ in range(30):
        module(images())
    assert len(seen) == 30
    handle.remove()
    for _ in range(200):
        module(images())
    assert plans(module)


def test_what_the_code_reads_is_watched(monkeypatch):
    table, array = {"shift": [0.0]}, np.ones(1, np.float32)
    model, module = with_head(lambda self, y: y * SETTINGS.gain * float(array[0]) + self.table["shift"][0], table=table)
    edits = [
        lambda: monkeypatch.setattr(SETTINGS, "gain", 2.0),
        lambda: [m.table["shift"].insert(0, 3.0) for m in (model, module)],
        lambda: array.fill(5),
    ]
    for edit in edits:
        while not plans(module):
            module(images())
        edit()
        assert_same(model, module, images())


def _counting(self, y):
    self.calls += 1
    return y


def _keeping(self, y):
    self.last = y * 2
    return y


def _logging(self, y):
    self.log.append(1)
    return y


def _printing(self, y):
    print(end="")
    return y


def _summing(self, y):
    self.total += y.mean()
    return y


_ticks = itertools.count()
UNPLANNABLE = {
    "an attribute": _counting,
    "stores a tensor": _keeping,
    "a container": _logging,
    "print": _printing,
    "writes to": _summing,
    "reads computed values": lambda self, y: y if y.sum() > -1 else -y,
    "with tolist": lambda self, y: y + 0 * y.sum().tolist(),
    "random numbers": lambda self, y: y + 0 * torch.rand(1),
    "random()": lambda self, y: y + 0 * random.random(),
    "_ticks": lambda self, y: y + 0 * next(_ticks),
}


@pytest.mark.parametrize("reason", UNPLANNABLE)
def test_a_call_that_does_more_than_compute_keeps_its_code(reason):
    _, module = with_head(
        lambda self, y: self.head(self, y), calls=0, log=[], total=torch.zeros(()), head=lambda _, y: y
    )
    module.head = UNPLANNABLE[reason]
    warmed(warmed(module, images()), images())
    assert not plans(module) and reason in guards_in(module)[0].replayer.refusal()


def test_options_and_structured_results():
    def forward(self, x, scale=1.0, extra=None):
        y = self.body(x) * scale
        return {"y": y if extra is None else y + extra["shift"], "parts": (y[0], F.relu(-y)), "size": y.shape[1]}

    model = net(forward, body=chain(conv(), BN(8)))
    module = normopt.convert(model, images(), tune=False).model
    for _ in range(PLANNED_CALL + 1):
        for options in ({}, {"scale": 2.0}, {"scale": 3.0, "extra": {"shift": images(channels=8)}}):
            ours = module(x := images(), **options)
            torch.testing.assert_close(ours, model(x, **options), rtol=0, atol=1e-4)
    assert len(plans(module)) == 3 and ours["parts"][0].shape == (8, 12, 12)


def test_release_memory_frees_the_arena_and_keeps_the_plan(pair):
    model, module = pair
    planner = guards_in(module)[0].replayer._planner
    ops.release_memory()
    assert not planner.idle and plans(module)
    assert_same(model, module, images())
    assert planner.idle


@pytest.mark.parametrize(
    "pick",
    [lambda w, n: w[[n], :], lambda w, n: w[torch.tensor([n])], lambda w, n: w[[[n, n]], [0]], lambda w, n: w[n][None]],
)
def test_an_index_that_is_computed_is_no_constant(pick):
    model, module = with_head(lambda s, y: y * pick(s.table, y.mean((0, 2, 3)).argmax()).sum(), table=torch.randn(8, 3))
    warmed(module, images() + 5)
    assert_same(model, module, images() - 5)


def test_torchs_fast_path_for_a_padded_batch():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1, mask_check=False)
    model = net(
        lambda s, x, pad: s.encoder(s.conv(x).flatten(2).mT, src_key_padding_mask=pad), conv=conv(), encoder=encoder
    )
    x, pad = images(size=4), torch.zeros(2, 16, dtype=torch.bool)
    module = normopt.convert(model, (x, pad), tune=False).model
    for length in (16, 16, 16, 16, 9):
        pad[1, length:] = True
        torch.testing.assert_close(module(x, pad), model(x, pad), rtol=1e-4, atol=1e-4)

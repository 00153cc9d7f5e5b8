"""A random model, and a random history of what users do. The module follows the original, or raises normopt's error."""

import collections
import copy
import io
import os
import pickle
import random
import types

import pytest
import torch
from torch import nn
from toys import BN, conv, images, randomise

import normopt
from normopt.guards.original import Original
from normopt.replay.cpu import CpuPlan

SEEDS = range(400 if os.environ.get("NORMOPT_THOROUGH") else 30)
GAIN, RAW = 2.0, False


class Settings:
    shift = 0.5


class Unit(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.conv = conv(8, 8, rng.choice([1, 3]), padding="same" if rng.random() < 0.2 else 0, bias=rng.random() < 0.5)
        self.norm = rng.choice([BN, BN, lambda n: nn.GroupNorm(2, n)])(8)
        self.act = rng.choice([nn.ReLU, nn.SiLU, nn.Identity])()

    def forward(self, x):
        y = self.conv(x)
        return y if RAW else self.act(self.norm(y))


class Scaled(nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.conv, self.gamma = conv(8, 8, 1), nn.Parameter(torch.rand(8, 1, 1) + 0.5)
        self.config = types.SimpleNamespace(branch={"scale": [0.5]})

    def forward(self, x):
        return x + (self.conv(x) * self.gamma * GAIN + Settings.shift) * self.config.branch["scale"][0]


class PreNorm(nn.Sequential):
    def __init__(self, rng):
        super().__init__(BN(8), *[nn.ReLU()] * (rng.random() < 0.5), conv(8, 8, 1))


class Net(nn.Module):
    def __init__(self, rng):
        super().__init__()
        blocks = [rng.choice([Unit, Scaled, PreNorm])(rng) for _ in range(rng.randint(1, 3))]
        self.features = nn.Sequential(conv(), BN(8), nn.ReLU(), *blocks)
        self.head, self.gallery = nn.Linear(8, 64), nn.Buffer(torch.randn(300, 64))  # which is large enough to seal
        self.temperature = 1.0

    def forward(self, x, pooled=False):
        y = self.features(x).mean((2, 3))
        return y if pooled else (self.head(y) @ nn.functional.normalize(self.gallery).T).tanh() / self.temperature


def _step_with_sgd(x):
    x.grad = torch.ones_like(x)
    torch.optim.SGD([x], 0.1, fused=True).step()
    x.grad = None


def _scales(net):
    return [block.config.branch["scale"] for block in net.features if hasattr(block, "config")]


def _soften(module, inputs, output):
    return output.tanh()


EDITS = [
    lambda x: x.mul_(1.5),
    lambda x: x.data.mul_(1.25),
    lambda x: x.data[1].zero_(),
    lambda x: x.data[2].fill_(1),
    lambda x: x.detach().numpy().__setitem__(3, 0),
    lambda x: torch.from_dlpack(x.detach()).add_(0.25),
    lambda x: setattr(x, "data", x.data * 2),
    _step_with_sgd,
]


class History:
    """Each step is a method. `both` does something to the module and then, unless that is refused, to the original."""

    def __init__(self, seed, folder, patch):
        self.rng, self.folder, self.patch = random.Random(seed), folder, patch
        torch.manual_seed(seed)
        self.model = randomise(Net(self.rng)).requires_grad_(False)
        target = self.rng.choice(["cpu", "cpu", "cuda", "onnx"])
        self.result = normopt.convert(self.model, (images(size=16),), target, tune=False)
        self.module, self.handles, self.paths = self.result.model, [], list(dict(self.model.named_modules()))[1:]

    def both(self, act):
        return act(self.module), act(self.model)

    def compare(self, act):
        ours, theirs = self.both(act)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=2e-3 * max(1, float(theirs.abs().max())))

    def call(self, repeats=1):
        size, pooled = self.rng.choice([(2, 16), (2, 16), (3, 20)]), self.rng.random() < 0.2
        for x in [images(*size) for _ in range(repeats)]:
            self.compare(lambda net, x=x: net(x, pooled=pooled))

    def warm_up(self):
        self.call(repeats=4)

    def call_a_part(self):
        x, depth = images(size=16), self.rng.randint(1, 4)
        self.compare(lambda net: net.features[:depth](x))
        self.compare(lambda net: net.features[0](x))

    def train(self):
        x = images(4, 16)
        try:
            self.compare(lambda net: net.train()(x))
        finally:
            self.both(lambda net: net.eval())

    def edit(self):
        key = self.rng.choice([key for key, x in self.model.state_dict().items() if x.is_floating_point()])
        (path, _, name), edit = key.rpartition("."), self.rng.choice(EDITS)
        if getattr(self.module.get_submodule(path), name) is not None:  # a norm whose gains were folded has none
            self.both(lambda net: edit(getattr(net.get_submodule(path), name)))

    def set_a_setting(self):
        number, path = self.rng.choice([0.5, 1.0, 2.0]), self.rng.choice(self.paths)
        self.rng.choice([
            lambda: self.patch.setitem(globals(), "GAIN", number),
            lambda: self.patch.setitem(globals(), "RAW", not RAW),
            lambda: self.patch.setattr(Settings, "shift", number),
            lambda: self.both(lambda net: setattr(net, "temperature", number)),
            lambda: self.both(lambda net: setattr(net.get_submodule(path), "eps", number)),
            lambda: self.both(lambda net: [scales.insert(0, number) for scales in _scales(net)]),
        ])()  # fmt: skip

    def replace_a_layer(self):
        place = self.rng.choice([1, 2])
        self.both(lambda net: net.features.__setitem__(place, nn.Tanh()))

    def hook(self):
        path = self.rng.choice([path for path in self.paths if path.count(".") < 3])
        if self.handles and self.rng.random() < 0.6:
            for handle in self.handles.pop():
                handle.remove()
        else:
            self.handles.append(self.both(lambda net: net.get_submodule(path).register_forward_hook(_soften)))

    def copy(self):
        duplicate = self.rng.choice([copy.deepcopy, copy.deepcopy, lambda net: pickle.loads(pickle.dumps(net))])
        self.module, self.model = self.both(duplicate)
        self.handles = []

    def save_the_weights(self):
        torch.save(self.module.state_dict(), io.BytesIO())

    def save_a_bundle(self):
        if self.module is self.result.model:
            x, folder = images(size=16), self.result.save(self.folder / "out", [], force=True)
            loaded = normopt.load(folder, randomise(copy.deepcopy(self.model)))
            self.compare(lambda net: loaded(x) if net is self.module else net(x))


STEPS = {
    History.warm_up: 6, History.call_a_part: 2, History.edit: 4, History.set_a_setting: 2, History.hook: 2,
    History.copy: 1.5, History.save_the_weights: 1, History.save_a_bundle: 0.7, History.train: 0.4,
    History.replace_a_layer: 0.4,
}  # fmt: skip


@torch.no_grad()
def test_the_module_follows_the_original(tmp_path, monkeypatch):
    counts = collections.Counter()
    for kind, name in ((CpuPlan, "__call__"), (Original, "call")):
        method = getattr(kind, name)
        monkeypatch.setattr(kind, name, lambda *given, method=method: counts.update([method]) or method(*given))
    for seed in SEEDS:
        with pytest.MonkeyPatch.context() as patch:
            history, done = History(seed, tmp_path, patch), []
            try:
                for step in [History.warm_up, *history.rng.choices(list(STEPS), list(STEPS.values()), k=10)]:
                    done.append(step.__name__)
                    step(history)
                    history.call()
                    counts["right"] += 1
            except normopt.NormoptError:
                counts["refused"] += 1
                assert "edit" in done, (seed, done)  # only an edit of a folded weight can be beyond it
            except Exception as error:
                error.add_note(f"seed {seed}: {done}")
                raise
    assert counts["refused"] < counts["right"] / 15 and len(counts) == 3 + normopt.ops.native_status().available

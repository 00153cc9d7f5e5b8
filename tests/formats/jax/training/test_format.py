import json
import os
import random
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import BN, chain, conv, images, net

import normopt
from normopt.errors import CheckFailed, ExportError
from normopt.formats.jax.format import WITHOUT_TPU
from normopt.formats.jax.training import autograd, noise
from normopt.formats.jax.training import format as training
from normopt.formats.jax.training.checking import Opened
from normopt.formats.subject import Request
from normopt.verification.compare import Tolerance

FILE = Opened("file")


def exported(model, folder, x, **request):
    program, written = training.export(model, (x,), Request(**request), folder)
    return program, written


def checked(model, folder, x=None, **request):
    """The verdicts on the file and, if that was needed, on the lowering in float64."""
    x = images(size=6) if x is None else x
    program, written = exported(model, folder, x, **request)
    assert written.dynamic_batch, written.fixed_batch
    batches = training.batches(model, (x,), written.open_axes())
    assert len({len(inputs[0]) for inputs in batches}) == 2
    return training.check(model, batches, folder, request.get("precision"), Tolerance(), program)


def assert_as_in_torch(model, x, rtol=2e-4):
    """The open file against a plain step in torch, with none of normopt's check."""
    model.train().zero_grad()
    weights = torch.randn(FILE.run(model, (x,), 0).output.shape)
    found = FILE.run(model, (x,), 0, weights)
    y = model(x)
    buffers = {name: model.state_dict()[name].clone() for name in found.buffers}
    (y * weights).sum().backward()
    torch.testing.assert_close(found.output, y, rtol=rtol, atol=rtol)
    torch.testing.assert_close(found.buffers, buffers, rtol=rtol, atol=1e-6, check_dtype=False)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        wanted = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        torch.testing.assert_close(found.gradients[name], wanted, rtol=rtol, atol=rtol * (1 + wanted.abs().max()))


class KeepsOneFrozen(nn.Sequential):
    def train(self, mode=True):
        super().train(mode)
        self[0].eval()


def with_state():
    def forward(self, x):
        x = self.shared(self.again(self.norms(self.conv(x)) * self.table + self.constant))
        self.mean.mul_(0.9).add_(0.1 * x.detach().mean())
        self.peak = torch.maximum(self.peak, x.detach().amax())
        self.level.data = x.data.std()
        return self.spectral(x - self.mean) * self.fixed

    norms = KeepsOneFrozen(
        BN(4), nn.Tanh(), BN(4, momentum=0.3), nn.Tanh(), BN(4, momentum=None), nn.Tanh(),
        BN(4, affine=False, track_running_stats=False), nn.InstanceNorm2d(4, affine=True, track_running_stats=True),
    )  # fmt: skip
    norms[4].num_batches_tracked += 2
    shared, again = conv(4, 4, 1), conv(4, 4, 1)
    again.weight = shared.weight
    spectral = nn.utils.parametrizations.spectral_norm(conv(4, 2, 1))
    fixed = nn.Parameter(torch.tensor(1.5), requires_grad=False)
    model = net(forward, conv=conv(3, 4), norms=norms, shared=shared, again=again, spectral=spectral, fixed=fixed)
    model.unused, model.constant = nn.Linear(2, 2), torch.randn(4, 1, 1)
    model.register_buffer("table", torch.randn(4, 1, 1), persistent=False)
    for name in ("mean", "peak", "level"):
        model.register_buffer(name, torch.tensor(0.5))
    return model


def test_statistics_move_as_in_torch_and_the_state_loads_back_by_name(tmp_path):
    model = with_state()
    verdict, _ = checked(model, tmp_path, images(1, 6))
    assert verdict, verdict.reason
    files = [safetensors.torch.load_file(tmp_path / name) for name in training.FILES[1:]]
    assert files[1]["norms.2.num_batches_tracked"].dtype == torch.int32
    with_state().load_state_dict(files[0] | files[1])
    training.open_file(tmp_path)
    assert_as_in_torch(model, images(2, 6))


def test_the_variance_of_a_batch_far_from_zero_keeps_its_digits(tmp_path):
    exported(model := chain(BN(3, momentum=1.0)), tmp_path, x := images(size=6) + 1000)
    variance = FILE.run(model, (x,), 0).buffers["0.running_var"]
    torch.testing.assert_close(variance.double(), x.double().var((0, 2, 3)), rtol=1e-4, atol=0)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(x, factor):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]

    @staticmethod
    def backward(ctx, grad):
        return -ctx.factor * grad.clamp(-0.5, 0.5), None


class Binary(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x.sign() * gain

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        inner = grad.clone()
        inner[x.abs() > 1] = 0
        return inner * gain, grad * x.sign() / x.shape[0]


binary = Binary.apply


def test_gradients_stop_and_turn_where_autograd_has_them(tmp_path):
    def forward(self, x):
        x = self.a(x)
        with torch.no_grad():
            scale = self.b(x).abs().mean()
            scale.add_(1)
        x = x / scale + x.detach().square() + (x * 2).data.sigmoid_() + self.b.weight.data.sum()
        x = Reversed.apply(x, 0.7) + binary(x, self.gain)
        x = checkpoint(self.c, x, use_reentrant=True)
        return checkpoint(self.b, x, use_reentrant=False)

    model = net(forward, a=conv(3, 4), b=conv(4, 4, 1), c=conv(4, 4, 1), gain=nn.Parameter(torch.ones(4, 1, 1)))
    verdict, _ = checked(model, tmp_path)
    assert verdict, verdict.reason
    training.open_file(tmp_path)
    assert_as_in_torch(model, images(2, 6))


def test_every_kind_of_dropout_has_the_originals_gradients_under_the_same_masks(tmp_path):
    from timm.layers import DropBlock2d, DropPath

    def forward(self, x):
        torch.rand(3)  # nothing reads it
        x = checkpoint(self.drops, self.conv(x), use_reentrant=False)
        x = x.flatten(2).mT
        x = x + self.attention(x, x, x, need_weights=False)[0]
        output = {"main": F.gumbel_softmax(x + torch.normal(x, 0.1), hard=True) * x}
        return output | {"aux": x.mean(1)} if self.training else output

    drops = nn.Sequential(
        nn.Dropout(0.2, inplace=True), nn.Dropout2d(0.2), nn.AlphaDropout(0.2), DropBlock2d(0.2, 3), nn.Dropout(0.0),
        DropPath(0.2),
    )  # fmt: skip
    attention = nn.MultiheadAttention(4, 2, dropout=0.3, batch_first=True)
    model = net(forward, conv=conv(3, 4), drops=nn.Sequential(nn.RReLU(), conv(4, 4, 1), drops), attention=attention)
    verdict, _ = checked(model, tmp_path)
    assert verdict, verdict.reason
    assert {"output.main", "output.aux"} <= {found.name for found in verdict.outputs}


def draws(self, x):
    x = x * self.gain
    return [
        F.dropout(x, 0.25), F.dropout(x, 0.25), torch.bernoulli(x * 0.3), torch.empty_like(x).uniform_(-1, 3),
        torch.empty_like(x).normal_(2, 3), torch.randn(x.shape), torch.empty_like(x).exponential_(2),
        torch.randint(2, 6, x.shape).float(), torch.randperm(x.shape[1]).float(),
    ]  # fmt: skip


def test_the_key_alone_decides_independent_draws_that_have_torchs_distributions(tmp_path):
    model, x = net(draws, gain=nn.Parameter(torch.ones(()))), torch.ones(2, 20_000)
    model.gain.data.fill_(1)
    exported(model, tmp_path, x)
    first, again, other = (FILE.run(model, (x,), key).output for key in (1, 1, 2))
    levels = torch.linspace(0.02, 0.98, 13)
    for ours, same, changed, torchs in zip(first, again, other, model(x), strict=True):
        assert torch.equal(ours, same) and not torch.equal(ours, changed)
        for bound in torchs.quantile(levels) + 1e-4:
            assert abs((ours < bound).float().mean() - (torchs < bound).float().mean()) < 0.02
    assert first[0].unique().tolist() == pytest.approx([0, 1 / 0.75])
    rows = torch.cat([*first[:-1], other[0]])  # each layer, each item, and another key
    assert (rows.corrcoef() - torch.eye(len(rows))).abs().max() < 0.04


def counting(self, x):
    self.calls += 1
    return self.conv(x) * min(self.calls / 1000, 1)


def remembering(self, x):
    self.calls = x.max().clamp(min=self.calls)
    return self.conv(x) / self.calls


def starting(self, x):
    self.average.lerp_(x.mean(), 0.1 if self.calls else 1.0)
    self.calls = 1
    return self.conv(x)


def scheduling(self, x):
    self.schedule.step += 1
    return self.conv(x) * (self.schedule.step < 1000)


STEPS = 0


def counting_in_a_global(self, x):
    global STEPS
    STEPS += 1
    return self.conv(x) * (STEPS < 10**6)


def counting_in_the_class(self, x):
    type(self).steps = getattr(self, "steps", 0) + 1
    return self.conv(x) * (self.steps < 10**6)


def counting_in_a_closure(steps=0):
    def forward(self, x):
        nonlocal steps
        steps += 1
        return self.conv(x) * (steps < 10**6)

    return forward


def seeding(self, x):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return self.conv(x) * torch.randn(8, 1, 1)


def clipping(self, x):
    self.conv.weight.data.clamp_(-10, 10)
    return self.conv(x)


def rounding(self, x):
    x = self.conv(x)
    with torch.no_grad():
        x.clamp_(-100, 100)
    return x


def hooking(self, x):
    x = self.conv(x)
    if x.requires_grad:
        x.register_hook(lambda grad: grad.clamp(-100, 100))
    return x


@pytest.mark.parametrize(
    ("forward", "cause"),
    [
        (lambda self, x: self.conv(x) * (random.random() < 2), "Python's or NumPy's random"),
        (lambda self, x: self.conv(x) * np.random.beta(1, 1), "Python's or NumPy's random"),
        (lambda self, x: self.conv(x) if torch.rand(1) < 0.9 else -self.conv(x), "torch.where"),
        (counting, "forward changes calls"),
        (remembering, "forward changes calls"),
        (starting, "forward changes how it updates average"),
        (scheduling, "forward changes step"),
        (counting_in_a_global, "forward changes STEPS"),
        (counting_in_the_class, "forward changes steps"),
        (counting_in_a_closure(), "forward changes forward"),
        (seeding, "forward sets torch's seed"),
        (clipping, r"test_format.py:\d+ writes in place"),
        (rounding, r"test_format.py:\d+ writes in place"),
        (hooking, r"test_format.py:\d+ puts a hook"),
        (lambda self, x: self.conv(x) + torch.poisson(x.abs()).mean(), "no lowering for poisson"),
    ],
)
def test_what_a_program_would_freeze_or_drop_is_refused(forward, cause, tmp_path):
    model = net(forward, conv=conv(), calls=0, schedule=SimpleNamespace(step=0))
    model.register_buffer("average", torch.zeros(()))
    with pytest.raises(ExportError, match=cause):
        exported(model, tmp_path, images(size=4))


def test_a_hook_on_a_parameters_gradient_is_refused():
    model = chain(conv())
    model[0].weight.register_hook(torch.neg)
    with pytest.raises(normopt.InputError, match=r"0.weight has a hook"):
        normopt.convert(model, (images(size=4),), "tpu", train=True, audit=False)


def test_the_names_are_the_state_dicts_where_a_wrapper_leaves_itself_out(tmp_path):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    model, x = checkpoint_wrapper(chain(checkpoint_wrapper(BN(3)))), images(size=4)
    exported(model, tmp_path, x)
    parameters, buffers = (safetensors.torch.load_file(tmp_path / name) for name in training.FILES[1:])
    assert parameters.keys() | buffers.keys() == model.state_dict().keys()
    found = FILE.run(model, (x,), 0).buffers
    model.train()(x)
    torch.testing.assert_close(found, {name: model.state_dict()[name] for name in buffers}, check_dtype=False)


def test_a_wrong_gradient_is_caught_although_the_output_is_right(tmp_path, monkeypatch):
    monkeypatch.setattr(autograd._Marking, "stopped", lambda self, x: x)
    model = net(lambda self, x: (y := self.conv(x)) + 0.01 * y.detach(), conv=conv())
    result = normopt.convert(model, (images(size=4),), "tpu", train=True, audit=False)
    with pytest.raises(CheckFailed, match=r"train.jax differs from the original: gradient of conv.* by 1.0e-02"):
        result.save(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_fault_that_bfloat16_would_hide_is_caught_in_float64(tmp_path, monkeypatch):
    model = net(lambda self, x: self.b((y := self.a(x)) + 0.01 * y.detach()), a=conv(), b=conv(8, 2, 1))
    assert all(checked(model, tmp_path, precision="bf16"))
    assert {x.dtype for x in safetensors.torch.load_file(tmp_path / training.FILES[1]).values()} == {torch.float32}
    monkeypatch.setattr(autograd._Marking, "stopped", lambda self, x: x)
    verdict, exact = checked(model, tmp_path, precision="bf16")
    assert verdict and not exact and exact.reason.startswith("gradient of a.")


def test_a_dropout_that_is_not_rescaled_is_caught(tmp_path, monkeypatch):
    monkeypatch.setattr(noise, "_dropout", lambda x, p, _: (x * (kept := noise._primitive(x.shape) < 1 - p), kept))
    assert not checked(chain(conv(), nn.Dropout(0.01)), tmp_path)[0]


def test_the_sides_stay_open(tmp_path):
    model = chain(conv(3, 4, stride=2), BN(4), nn.Dropout(0.2), nn.AdaptiveAvgPool2d(1))
    verdict, _ = checked(model, tmp_path, images(size=8), dynamic=("height", "width"))
    assert verdict, verdict.reason
    assert training.open_file(tmp_path) == [["batch", 3, "height", "width"]]


def test_verify_checks_the_training_program(cli):
    Path("net.py").write_text(
        "from torch import nn\n"
        "def make(rate=0.2): return nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Dropout(rate))\n"
        "def other(): return make(0.3)\n"
    )
    arguments = "net.py:make --input-shape 2,3,4,4 --train --target tpu --no-audit"
    assert "jax/train.jax" in cli(f"convert {arguments} --random-weights -o out").stdout
    assert json.loads(cli("verify out --model net.py:make --json").stdout)["bundles"][0]["training"]["verdict"][
        "passed"
    ]
    assert "train.jax differs" in cli("verify out --model net.py:other", status=1).output
    assert "only checked with --model" in cli("verify out").stdout
    Path("out/jax/train.jax").write_bytes(b"")
    assert "train.jax has changed" in cli("verify out", status=1).output


def test_a_model_with_no_training_program_is_told_how_to_get_the_module(tmp_path):
    model = net(lambda self, x: self.conv(x) * (not self.training or random.random() < 2), conv=conv())
    result = normopt.convert(model, (images(size=4),), "tpu", train=True, audit=False)
    with pytest.raises(ExportError, match=r"train.jax was not written: forward draws .* --format pt2"):
        result.save(tmp_path / "out")
    assert not list(tmp_path.glob("out/jax/train*"))
    result.save(tmp_path / "module", formats=["pt2"])
    assert normopt.load(tmp_path / "module", model=model).train()(images(size=4)).requires_grad


SHARDED = """
import pathlib, sys, jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from safetensors.numpy import load_file, save_file

step = jax.export.deserialize(bytearray(pathlib.Path("jax/train.jax").read_bytes())).call
parameters, buffers = load_file("jax/parameters.safetensors"), load_file("jax/buffers.safetensors")
x = jax.device_put(np.load("x.npy"), NamedSharding(Mesh(jax.devices(), "devices"), PartitionSpec("devices")))

def loss(parameters, x):
    y, new = step(parameters, buffers, np.array([0, 5], "uint32"), x)
    return (y ** 3).sum(), (y, new)

(gradients, to_x), (y, new) = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(parameters, x)
assert "torch" not in sys.modules and [len(part.data) for part in y.addressable_shards] == [2] * 4
save_file(jax.device_get(gradients | new | {"y": y, "x": to_x}), "found.safetensors")
"""


def test_split_over_devices_the_statistics_and_masks_are_those_of_the_whole_batch(tmp_path):
    model = chain(conv(3, 4, bias=False), BN(4), nn.Dropout(0.3))
    exported(model, tmp_path, images(size=4))
    np.save(tmp_path / "x.npy", x := images(8, 4) + torch.arange(8.0).view(8, 1, 1, 1))
    environment = {**os.environ, **WITHOUT_TPU, "JAX_NUM_CPU_DEVICES": "4"}
    subprocess.run([sys.executable, "-P", "-c", SHARDED], env=environment, cwd=tmp_path, check=True)
    y = model[:2].train()(x.requires_grad_()) * (FILE.run(model, (x,), 5).output != 0) / 0.7
    (y**3).sum().backward()
    expected = {name: p.grad for name, p in model.named_parameters()} | dict(model.named_buffers())
    found = safetensors.torch.load_file(tmp_path / "found.safetensors")
    torch.testing.assert_close(found, expected | {"y": y, "x": x.grad}, rtol=1e-3, atol=1e-3, check_dtype=False)


def test_the_batch_stays_open_where_batch_norm_refuses_a_batch_of_one(tmp_path):
    model = chain(conv(3, 4), BN(4), conv(4, 4, stride=2, groups=4), nn.AdaptiveAvgPool2d(1), conv(4, 4, 1), BN(4))
    assert exported(model, tmp_path, images(size=2))[1].dynamic_batch

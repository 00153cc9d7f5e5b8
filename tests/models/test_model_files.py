"""Files that hold more than a state_dict: as the MODEL, and as a checkpoint."""

import io
import json
import runpy
import sys
import types

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from toys import images

import normopt
from normopt import InputError
from normopt.gate.zoo import read_zoo
from normopt.models import blueprints, sources
from normopt.models.loading import load_model
from normopt.models.seeding import seed_weights

NET = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, gain=1.0, width=4):
        super().__init__()
        layers = nn.Conv2d(3, width, 3), nn.BatchNorm2d(width), nn.ReLU(), nn.ConvTranspose2d(width, width, 1)
        self.body, self.gain, self.steps, self.mean = nn.Sequential(*layers), gain, 0, torch.zeros(3, 1, 1)
        self.register_buffer("shift", torch.zeros(1), persistent=False)

    def forward(self, x):
        return self.body(x - self.mean) * self.gain + self.shift

def normed():
    nn.utils.parametrizations.weight_norm((model := Net()).body[0])
    return model
"""
X = images(size=8)


@pytest.fixture
def net(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text(NET)
    monkeypatch.setitem(sys.modules, "theirs", module := types.ModuleType("theirs"))
    module.__file__ = str(tmp_path / "net.py")
    module.Net = runpy.run_path(module.__file__, run_name="theirs")["Net"]
    seed_weights(model := module.Net().eval(), (X,))
    return model


def load(checkpoint=None, model="net.py:Net", **options):
    return load_model(model, checkpoint=checkpoint, input_shapes=[X.shape], **options)


def assert_same(module, model):
    torch.testing.assert_close(module(X), model(X), rtol=1e-4, atol=1e-5)


def test_a_pickled_model_gives_all_its_tensors(net):
    net.mean, net.shift, net.steps = torch.rand(3, 1, 1), torch.rand(1), 900
    torch.save({"model": None, "ema": nn.DataParallel(net), "epoch": 3}, "best.pt")
    assert_same(load("best.pt").module, net)
    with pytest.raises(InputError, match=r"the class theirs.Net.*--checkpoint best.pt"):
        load(model="best.pt")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: setattr(net.body[1], "eps", 0.1), r"body.1.eps: 0.1, not 1e-05"),
        (lambda net: vars(net).update(gain=2.0, steps=5), r"gain: 2.0, not 1.0.*--model-arg"),
        (lambda net: net.body.__setitem__(2, nn.GELU()), "body.2 is a GELU, and not a ReLU"),
        (lambda net: net.body.append(nn.Sigmoid()), "has a Sigmoid at body.4"),
        (lambda net: net.body.register_forward_hook(F.relu), "hook"),
    ],
)
def test_a_pickled_model_that_is_another_function_is_refused(net, change, message):
    change(net)
    torch.save(net, "best.pt")
    with pytest.raises(InputError, match=message):
        load("best.pt")


IN_PARTS = {
    "pruned": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    "weight norm": lambda layer: nn.utils.weight_norm(layer, dim=1).weight_g.data.uniform_(),
    "whole norm": lambda layer: nn.utils.weight_norm(layer, dim=None).weight_g.data.uniform_(),
    "spectral": lambda layer: nn.utils.spectral_norm(layer).eval(),
    "new weight norm": lambda layer: parametrizations.weight_norm(
        layer
    ).parametrizations.weight.original0.data.uniform_(),
    "new spectral": lambda layer: parametrizations.spectral_norm(layer).eval(),
}


@pytest.mark.parametrize("form", IN_PARTS)
def test_weights_in_parts(net, form):
    for layer in (net.body[0], net.body[3]):
        IN_PARTS[form](layer)
    torch.save({"model": net.state_dict()}, "a.pt")
    assert_same(load("a.pt").module, net)
    assert_same(load("a.pt", "net.py:normed").module, net)
    if not form.startswith("new"):  # torch pickles no parametrization
        torch.save(net, "b.pt")
        assert_same(load("b.pt").module, net)
        torch.save(net.body, "c.pt")
        assert_same(load(model="c.pt").module, net.body)


def save_program(model, form):
    if form == "pt2":
        return torch.export.save(torch.export.export(model, (X,)), "program.pt2") or "program.pt2"
    return (torch.jit.trace(model, X) if form == "traced" else torch.jit.script(model)).save(
        "program.pt"
    ) or "program.pt"


@pytest.mark.parametrize("form", ["traced", "scripted", "pt2"])
def test_a_program_as_a_checkpoint(net, form):
    net.shift = torch.rand(1)
    net.mean = net.mean if form == "traced" else torch.rand(3, 1, 1)  # a trace keeps no name for it
    assert_same(load(save_program(net, form)).module, net)


def test_a_traces_constants_are_not_dropped_in_silence(net):
    assert "constants in the TorchScript" in load(save_program(net, "traced")).notices[0]
    torch.jit.freeze(torch.jit.trace(net, X)).save("frozen.pt")
    with pytest.raises(InputError, match=r"frozen.*as the MODEL"):
        load("frozen.pt")


@pytest.mark.parametrize("form", ["traced", "pt2"])
def test_a_program_as_the_model(net, cli, tmp_path, form):
    shape = "--input-shape 2,3,8,8" * (form != "pt2")
    report = json.loads(cli(f"convert {tmp_path / save_program(net, form)} {shape} --target onnx -o out --json").stdout)
    session = onnxruntime.InferenceSession("out/model.onnx")
    assert_same(lambda x: torch.from_numpy(session.run(None, {"input": x.numpy()})[0]), net)
    assert report["calls_after"].get("batch_norm", 0) == 0 and report["calls_before"].get("batch_norm", 0) == (
        form == "pt2"
    )
    assert str(tmp_path) not in (tmp_path / "out/manifest.json").read_text()
    cli("verify out")
    assert_same(normopt.load("out", next(tmp_path.glob("program.*")).name), net)


def test_an_exported_module_is_folded(net):
    module = torch.export.export(net, (X,)).module()
    result = normopt.convert(module, (X,), "onnx")
    assert (result.report.calls_before["batch_norm"], result.report.calls_after["batch_norm"]) == (1, 0)
    assert_same(normopt.load(result.save("out", formats=["torchscript"]), module), net)


class Saves(nn.Module):
    def forward(self, x):
        torch.save(x, "ran")
        return x


def test_other_files_are_called_what_they_are(net, tmp_path):
    torch.onnx.export(net, (X,), "model.onnx", dynamo=False)
    torch.save(net.state_dict(), "weights.pt")
    torch.jit.script(Saves()).save("saves.pt")
    for options, message in (
        ({"model": "model.onnx"}, "is an ONNX file.*normopt verify"),
        ({"checkpoint": "model.onnx"}, "is an ONNX file.*normopt verify"),
        ({"model": "weights.pt"}, "no architecture.*--checkpoint"),
        ({"model": "saves.pt"}, "aten::save, which could run code"),
        ({"model": "absent.pt"}, "no file absent.pt"),
    ):
        with pytest.raises(InputError, match=message):
            load(**options)
    assert sources.parse("beit3_base_patch16_224.pt").kind == "timm"


def test_a_pickled_library_model_needs_no_name_and_its_bundle_stands_alone(cli, tmp_path):
    model = timm.create_model("test_resnet", num_classes=3, act_layer="gelu")
    seed_weights(model.eval(), (X,))
    model.bn1.eps, model.trained_on, model.log = 0.1, str(tmp_path / "data"), io.StringIO("private")
    torch.save({"model": model.half()}, "best.pt")
    cli(f"convert {tmp_path}/best.pt --input-shape 2,3,8,8 --recipe fold-bn --no-tune --format torchscript -o out")
    manifest = (tmp_path / "out/manifest.json").read_text()
    assert str(tmp_path) not in manifest and "private" not in manifest
    (tmp_path / "zoo.toml").write_text('[[model]]\nname = "best.pt"\n')
    assert read_zoo(tmp_path / "zoo.toml").entries[0].model == str(tmp_path / "best.pt")
    (tmp_path / "best.pt").unlink()
    assert_same(normopt.load("out"), model.float())


@pytest.mark.parametrize(
    "layer",
    [
        {"class": "subprocess.Popen"},
        {"class": "torch.nn.modules.module.OrderedDict"},
        {"class": "torch.nn.modules.linear.Identity", "forward": {"function": "torch.save"}},
        {"class": "torch.nn.modules.linear.Identity", "forward": {"method": "__init__", "of": 0}},
    ],
)
def test_a_blueprint_names_only_layers_and_activations(layer):
    with pytest.raises(InputError):
        sources.build(sources.Source("layers", "Net", {"layers": [layer]}))


def test_an_attribute_that_was_not_read_cannot_be_used():
    layer = {"class": "torch.nn.modules.activation.LeakyReLU", "negative_slope": 0.1, "inplace": {"unread": "a.Flag"}}
    with pytest.raises(TypeError, match=r"a\.Flag"):
        blueprints.build([layer])(X)


def test_a_pickled_layers_function_and_large_attribute(tmp_path, cli):
    def layer(activation):
        return nn.Sequential(nn.Flatten(2), nn.TransformerEncoderLayer(64, 2, 8, activation=activation)).eval()

    torch.save(model := layer("gelu"), "a.pt")
    torch.save(layer("relu"), "b.pt")
    assert_same(load(model="a.pt").module, model)
    with pytest.raises(InputError, match="activation is relu, and not gelu"):
        load("b.pt", "a.pt")
    del (conv := nn.Conv2d(3, 4, 3)).weight
    conv.weight = torch.randn(4, 3, 3, 3)  # so it is not in the state_dict
    torch.save(conv, "c.pt")
    cli("convert c.pt --input-shape 2,3,8,8 --no-tune --format torchscript -o out")
    assert_same(normopt.load("out"), conv)


def test_a_lightning_checkpoint_builds_its_module_and_gives_its_average(net):
    model = type(net)(gain=3.0, width=5).eval()
    raw = {name: x + 1 for name, x in model.state_dict().items()}
    stored = {"state_dict": model.state_dict(), "current_model_state": raw, "hparams_name": "kwargs"}
    torch.save(stored | {"hyper_parameters": {"gain": np.float32(3), "width": np.int64(5), "rate": 0.1}}, "last.ckpt")
    loaded = load("last.ckpt")
    assert_same(loaded.module, model)
    assert loaded.source.arguments == {"gain": 3.0, "width": 5}
    assert load("last.ckpt", arguments={"gain": 2.0}).module.gain == 2.0
    assert torch.equal(load("last.ckpt", ema=False).module.body[0].bias, raw["body.0.bias"])
    torch.save(stored | {"hyper_parameters": {"gain": io.StringIO()}}, "last.ckpt")
    with pytest.raises(InputError, match="object as its argument 'gain'"):
        load("last.ckpt")

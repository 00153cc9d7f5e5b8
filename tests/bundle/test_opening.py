import json
import shutil
from pathlib import Path

import onnx
import pytest
import timm
import torch
import torchvision
from torch import nn
from toys import BN, assert_same, conv, images, net, randomise, sample

import normopt
from normopt.bundle.manifest import checksum
from normopt.guards.entries import bare
from normopt.layers.std_conv import SplitStdConv2d
from normopt.passes import PASSES

FORMAT_1 = Path(__file__).with_name("format_1")


@pytest.fixture
def bundle(tmp_path):
    return Path(shutil.copytree(FORMAT_1, tmp_path / "bundle"))


def edit_manifest(bundle, change):
    manifest = json.loads((bundle / "manifest.json").read_text())
    change(manifest)
    (bundle / "manifest.json").write_text(json.dumps(manifest))


def test_a_bundle_of_format_1_opens_whole():
    report = normopt.verify_bundle(FORMAT_1)
    names = dict.fromkeys(check.name for check in report.checks())  # with OpenVINO, the ONNX file is checked twice
    assert report.passed and list(names) == [
        "module",
        "model.onnx",
        "model.torchscript.pt",
        "model.pt2",
    ]
    assert normopt.load(FORMAT_1)(images(1, 40)).shape == (1, 10)


@pytest.mark.parametrize(
    "build",
    [
        lambda: timm.create_model("test_resnet", num_classes=5, in_chans=1),
        lambda: torchvision.models.shufflenet_v2_x0_5(num_classes=5),
        lambda: sample("nfnet").half(),
    ],
)
def test_a_library_model_from_python_loads_without_its_architecture(tmp_path, build):
    model = randomise(build())
    stem = next(module for module in model.modules() if isinstance(module, torch.nn.Conv2d))
    x = images(2, 32, stem.in_channels).to(stem.weight.dtype)
    normopt.convert(model, (x,)).save(tmp_path, [])
    assert_same(model, normopt.load(tmp_path), x, rtol=100 * torch.finfo(x.dtype).eps)


def test_a_library_model_that_was_edited_needs_its_architecture(tmp_path):
    model = sample("resnet")
    model.act1 = torch.nn.Tanh()
    normopt.convert(model, (images(size=32),)).save(tmp_path, [])
    with pytest.raises(normopt.InputError, match="model="):
        normopt.load(tmp_path)
    with pytest.raises(normopt.CheckFailed, match="stored outputs"):
        normopt.load(tmp_path, model=sample("resnet"))
    with pytest.raises(normopt.InputError, match="do not fit"):
        normopt.load(tmp_path, model=sample("bit"))
    assert_same(model, normopt.load(tmp_path, model=model), images(3, 32))


@pytest.mark.parametrize("name", ["model.onnx", "source.safetensors", "probes.safetensors", "report.html"])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:-4] + b"oops")])
def test_a_changed_or_missing_file_fails_by_name(cli, bundle, name, damage):
    damage(bundle / name)
    assert name in cli(["verify", str(bundle)], status=1).stderr


def test_a_damaged_export_fails_on_its_numbers_even_with_a_matching_checksum(bundle):
    model = onnx.load(bundle / "model.onnx")
    weight = max(model.graph.initializer, key=lambda tensor: len(tensor.raw_data))
    weight.raw_data = (onnx.numpy_helper.to_array(weight) * 1.01).tobytes()
    onnx.save(model, bundle / "model.onnx")
    edit_manifest(bundle, lambda m: m["checksums"].update({"model.onnx": checksum(bundle / "model.onnx")}))
    [failure] = normopt.verify_bundle(bundle).failures()
    assert failure.startswith("model.onnx differs")


def test_a_wrong_export_is_never_published(tmp_path, monkeypatch):
    def miscopied(model, **options):
        twin = bare(model, **options)
        twin.fc.weight.mul_(1.01)
        return twin

    result = normopt.convert(sample("resnet"), (images(size=32),))
    monkeypatch.setattr("normopt.conversion.pipeline.bare", miscopied)
    with pytest.raises(normopt.CheckFailed, match=r"differs.*Nothing was published"):
        result.save(tmp_path / "b", ["torchscript"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m.update(format_version=3, probes=None), "newer.*Upgrade"),
        (lambda m: m["checksums"].update({"../outside": ""}), "outside the bundle"),
        (lambda m: m["checksums"].update({"/outside": ""}), "outside the bundle"),
        (lambda m: m["checksums"].pop("model.onnx"), "no checksum for model.onnx"),
        (lambda m: m.pop("probes"), "damaged"),
        (lambda m: m["probes"].update(dict.fromkeys(range(17), m["probes"]["example"])), "limit is 16"),
        (lambda m: m["checksums"].update(dict.fromkeys(range(20_000), "")), "limit is 20,000"),
        (lambda m: m["recipe"].update(passes=["fold-bn"] * 101), "101 passes"),
        (lambda m: m.update(dtype="load"), "damaged"),
        (lambda m: m["source"].update(kind="timm", name="local-dir:elsewhere"), "damaged"),
        (lambda m: m["source"]["arguments"].update(checkpoint_path="x"), "not allowed"),
        (lambda m: m["source"].update(kind="code", name="trap.py:build"), "never runs"),
    ],
)
def test_a_manifest_is_not_trusted(bundle, change, message):
    edit_manifest(bundle, change)
    with pytest.raises(normopt.InputError, match=message):
        normopt.load(bundle)


def test_a_link_out_of_the_bundle_is_refused(bundle):
    (bundle / "model.onnx").rename(bundle.parent / "elsewhere")
    (bundle / "model.onnx").symlink_to(bundle.parent / "elsewhere")
    with pytest.raises(normopt.InputError, match="outside the bundle"):
        normopt.verify_bundle(bundle)


def test_a_buffer_outside_the_state_dict_is_stored(tmp_path):
    def build():
        return net(
            lambda s, x: s.conv(x + s.offset),
            conv=conv(),
            offset=torch.nn.Buffer(torch.randn(3, 1, 1), persistent=False),
        )

    model = build()
    normopt.convert(model, (images(),)).save(tmp_path, [])
    assert_same(model, normopt.load(tmp_path, model=build), images())


class Tapped(nn.Sequential):
    def forward_features(self, x):
        return self[1](self[0](x)) * 2


def test_verify_checks_a_stored_bundle_through_its_other_entry_points(tmp_path, monkeypatch):
    model = randomise(Tapped(conv(), BN(8), nn.ReLU()))
    normopt.convert(model, (images(),), "onnx").save(tmp_path, [])
    fold = PASSES["fold-bn"].apply

    def spoiling(self, plan):
        fold(self, plan)
        module = plan.recording.model
        module.__class__ = type("Tapped", (Tapped,), {"forward_features": lambda self, x: self[0](x)})

    monkeypatch.setattr(PASSES["fold-bn"], "apply", spoiling)
    assert "forward_features output is off" in normopt.verify_bundle(tmp_path, model).verdict.reason


def test_a_stored_bundle_for_training_has_its_gradients_checked(tmp_path, monkeypatch):
    model = randomise(nn.Sequential(timm.layers.StdConv2d(3, 8, 3)))
    normopt.convert(model, (images(),), recipe="stdconv-split", train=True).save(tmp_path, [])
    standardize = SplitStdConv2d.standardize
    monkeypatch.setattr(
        SplitStdConv2d, "standardize", lambda s, gain: standardize(s, gain).detach() + s.weight - s.weight.detach()
    )
    assert "gradient of 0.weight" in normopt.verify_bundle(tmp_path, model).verdict.reason
    with pytest.raises(normopt.CheckFailed, match=r"gradient of 0\.weight"):
        normopt.load(tmp_path, model)

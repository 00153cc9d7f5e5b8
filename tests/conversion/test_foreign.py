import copy
import dataclasses
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from toys import BN, conv, images, net, sample

import normopt
from normopt.formats import FORMATS
from normopt.formats.base import Runtime
from normopt.formats.onnx.runtimes import OPENVINO

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")


def residual():
    def forward(self, x):
        x = self.bn0(self.stem(x)).relu()
        return self.bn2(self.conv2(self.conv1(x).relu())) + self.shortcut(x)

    return net(forward, stem=conv(), bn0=BN(8), conv1=conv(8), conv2=conv(8), bn2=BN(8), shortcut=conv(8, kernel=1))


def exported(model, path, *inputs, **options):
    """The TorchScript-based exporter is quick, and folds BatchNorm."""
    torch.onnx.export(model, inputs or (images(1),), path, dynamo=False, **options)
    return path


@pytest.mark.parametrize("layer", ["stem", "conv1", "conv2", "shortcut"])
def test_a_wrong_weight_is_traced_to_its_module(tmp_path, layer):
    wrong = copy.deepcopy(model := residual())
    getattr(wrong, layer).weight.data[2] *= 1.02
    verdict = normopt.verify(model, exported(wrong, tmp_path / "other.onnx"), (images(),))
    assert not verdict and verdict.culprit == layer


def test_right_files_of_each_format_pass_and_wrong_ones_fail(tmp_path):
    model, x = residual(), images()
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "other.pt2")
    torch.jit.trace(model, x).save(tmp_path / "other.pt")
    for path in (exported(model, tmp_path / "other.onnx"), tmp_path / "other.pt2", str(tmp_path / "other.pt")):
        assert normopt.verify(model, path, (x,))
        assert not normopt.verify(residual(), path, (x,))


def test_an_axis_that_the_file_leaves_open_is_checked(tmp_path):
    model = net(lambda s, x: s.conv(x) / len(x), conv=conv())
    path = exported(model, tmp_path / "other.onnx", images(), input_names=["x"], dynamic_axes={"x": {0: "n"}})
    assert normopt.verify(model, path, (images(),)).reason.startswith("at batch 1")


def test_inputs_are_matched_by_name(tmp_path):
    model = net(lambda s, x, y: s.conv(x - y), conv=conv())
    swapped = net(lambda s, y, x: s.model(x, y))
    swapped.model = model
    path = exported(swapped, tmp_path / "other.onnx", images(), images(), input_names=["y", "x"])
    assert normopt.verify(model, path, (images(), images()))


def test_a_half_precision_file_says_what_was_not_shown(tmp_path):
    model = residual()
    path = exported(copy.deepcopy(model).half(), tmp_path / "other.onnx", images().half())
    verdict = normopt.verify(model, path, (images(),))
    assert verdict and any("computes in float32" in notice for notice in verdict.notices)


def test_wrong_numbers_on_the_second_runtime_fail(tmp_path, monkeypatch):
    onnx = FORMATS["onnx"]
    drifting = Runtime("Drift", lambda path: lambda x: [onnx.load(path)(x)[0] * 1.01], lambda: True)
    monkeypatch.setattr("normopt.formats.onnx.ONNX", dataclasses.replace(onnx, second=drifting))
    model = residual()
    assert normopt.verify(model, exported(model, tmp_path / "other.onnx"), (images(),)).reason.startswith("on Drift")


def test_the_command_takes_the_shape_from_the_file(cli):
    model = sample("resnet")
    exported(model, "other.onnx", images(1, 40))
    torch.save(model.state_dict(), "weights.pth")
    np.save("data.npy", images(3, 40).numpy())
    [report] = json.loads(
        cli("verify other.onnx --model sample:tiny_resnet --checkpoint weights.pth --inputs data.npy --json").stdout
    )["bundles"]
    assert report["input_shapes"] == [[1, 3, 40, 40]] and report["inputs"][0]["count"] == 3
    assert (report["files"][0]["second_verdict"] is not None) == OPENVINO.installed()

    name, layer = [(name, m) for name, m in model.named_modules() if isinstance(m, torch.nn.Conv2d)][2]
    layer.weight.data[0] = 0
    torch.save(model.state_dict(), "weights.pth")
    failed = cli("verify other.onnx --model sample:tiny_resnet --checkpoint weights.pth --json", status=1)
    assert f"diverges is {name}." in json.loads(failed.stdout)["bundles"][0]["failures"][0]
    for line, words in {
        "other.onnx": "add --model",
        "absent.onnx --model sample:tiny_resnet": "There is no file",
        "weights.pth --model sample:tiny_resnet": "does not load",
        "other.onnx --model sample:tiny_resnet --input-shape 1,3,32,32": "[1, 3, 40, 40]",
    }.items():
        assert words in json.loads(cli(f"verify {line} --json", status=2).stdout)["bundles"][0]["failures"][0]


@pytest.mark.skipif(not OPENVINO.installed(), reason="OpenVINO is not installed")
def test_openvinos_telemetry_is_never_imported(tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('imported')")
    code = "from normopt.formats.onnx.runtimes import _openvino; _openvino().Core()"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


def shrunk_mask(self, x):
    return F.interpolate(x, [(size + 31) // 32 for size in x.shape[2:]])


def scaled(self, x):
    return F.interpolate(x, scale_factor=0.7, mode="bilinear")


def rare_branch(self, x):
    return x * (2 if x.shape[3] == 300 else 1)


def with_open_sides(model, path):
    return exported(model, path, images(1, 64), input_names=["x"], dynamic_axes={"x": {2: "h", 3: "w"}})


@pytest.mark.parametrize("forward", [shrunk_mask, scaled, rare_branch])
def test_a_file_that_is_wrong_at_a_few_sizes_fails_at_one_of_them(tmp_path, forward):
    model = net(lambda s, x: s.neck(s.conv(x)), conv=conv(3, 2), neck=net(forward))
    verdict = normopt.verify(model, with_open_sides(model, tmp_path / "other.onnx"), (images(1, 64),))
    assert not verdict and verdict.reason.startswith(("at height", "at width"))
    assert verdict.culprit == "neck" and verdict.passing_rtol is None


def test_the_sizes_that_were_tried_are_named(tmp_path):
    model = net(lambda s, x: F.interpolate(s.conv(x), x.shape[2:], mode="bilinear"), conv=conv(stride=2))
    verdict = normopt.verify(model, with_open_sides(model, tmp_path / "other.onnx"), (images(1, 64),))
    assert verdict and "is right, at height 96, width 128; " in verdict.notices[-1]

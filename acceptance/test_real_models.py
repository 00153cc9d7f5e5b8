"""Full-size models through the command line. `make test-models` runs these; they take minutes, and one downloads."""

import json
import subprocess
import sys
from collections import Counter

import onnx
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from skimage import data as photographs

import normopt


def run(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "normopt", *map(str, arguments), "--json"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Warning" not in done.stderr
    return json.loads(done.stdout)


def operators(bundle):
    return Counter(node.op_type for node in onnx.load(bundle / "model.onnx").graph.node)


def test_nfnet_runs_on_xla_with_no_standardisation(tmp_path):
    report = run("convert", "nfnet_f0", "--target", "tpu", "-o", tmp_path)
    assert {file["format"]: file["verdict"]["passed"] for file in report["files"]} == {"jax": True}
    text = (tmp_path / "jax/model.mlir").read_text()
    assert text.count("stablehlo.convolution") == 81 and "batch_norm" not in text and "sqrt" not in text


def test_published_resnet50_on_onnx_runtime(tmp_path):
    run("convert", "resnet50.a1_in1k", "--target", "onnx", "-o", tmp_path)
    assert "BatchNormalization" not in operators(tmp_path)
    model = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_data_config(model=model))
    photos = torch.stack(
        [transform(Image.fromarray(f())) for f in (photographs.chelsea, photographs.coffee, photographs.astronaut)]
    )
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for x in (photos[:1], photos):
        with torch.no_grad():
            expected = model(x)
        actual = torch.from_numpy(session.run(None, {"input": x.numpy()})[0])
        assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()
        assert torch.equal(actual.topk(5).indices, expected.topk(5).indices)
    assert 281 <= actual[0].argmax() <= 285  # ImageNet's cats


@pytest.mark.parametrize("name", ["torchvision:resnet50", "dm_nfnet_f0", "resnetv2_50x1_bit"])
def test_the_cpu_target(tmp_path, name):
    report = run("convert", name, "--random-weights", "--target", "cpu", "--format", "torchscript", "-o", tmp_path)
    assert report["calls_after"]["batch_norm"] == report["calls_after"]["computed_weight"] == 0


def test_densenet121_runs_the_cpp_kernel(tmp_path):
    report = run(
        "convert", "densenet121", "--random-weights", "--target", "cpu", "--format", "torchscript", "-o", tmp_path
    )
    assert [len(step["matches"]) for step in report["passes"] if step["name"] == "compile"] == [1]
    model, x = normopt.load(tmp_path), torch.randn(1, 3, 224, 224)
    for _ in range(3):
        model(x)
    with torch.profiler.profile() as profile:
        model(x)
    assert not [event.name for event in profile.events() if "batch_norm" in event.name]


# What torch.jit.freeze leaves, but for RepVGG, where it leaves 17.
@pytest.mark.parametrize(
    ("name", "left"),
    [
        ("efficientnet_b0", 0),
        ("tf_efficientnet_b0", 0),
        ("regnety_002", 0),
        ("mobilenetv3_small_100", 0),
        ("repvgg_a0", 0),
        ("densenet121", 62),
    ],
)
def test_batch_norm_calls_left(name, left):
    assert run("inspect", name, "--random-weights", "--target", "onnx")["calls_after"]["batch_norm"] <= left


# What onnxslim leaves of a plain export; for NFNet, one fewer.
@pytest.mark.parametrize(
    ("name", "nodes"),
    [("dm_nfnet_f0", 297), ("resnetv2_50x1_bit", 368), ("tf_efficientnet_b0", 239), ("densenet121", 368)],
)
def test_onnx_node_counts(tmp_path, name, nodes):
    run("convert", name, "--random-weights", "--target", "onnx", "-o", tmp_path)
    print(name, operators(tmp_path).total(), "nodes")
    assert operators(tmp_path).total() <= nodes

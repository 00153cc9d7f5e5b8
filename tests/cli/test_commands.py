import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from skimage import data as photographs

import normopt

OWN_MODEL = """
import pathlib
from torch import nn

print("a model that prints")
pathlib.Path("imported").touch()


def build(width=4):
    model = nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width))
    model[1].running_var.uniform_(0.5, 2)
    return model
"""


def test_convert_twice_and_verify(cli):
    for _ in range(2):
        output = cli("convert sample:tiny_densenet --target cpu --format pt2").stdout
    assert "BatchNorm 11 -> 6" in output and 'normopt.load("converted/sample-tiny_densenet-cpu")' in output
    assert "kept" in output and len(output.partition("Published")[0].splitlines()) < 13
    names = sorted(path.name for path in Path("converted/sample-tiny_densenet-cpu").iterdir())
    assert names == [
        "manifest.json",
        "model.pt2",
        "probes.safetensors",
        "report.html",
        "report.json",
        "source.safetensors",
    ]
    document = json.loads(cli("verify --json").stdout)
    assert document["passed"] and document["bundles"][0]["files"][0]["verdict"]["error"] < 1e-4
    assert "would pass with --rtol" in cli("verify --rtol 1e-12", status=1).stderr
    rows = json.loads(cli("bench converted/sample-tiny_densenet-cpu --seconds 0 --batch-size 3 --json").stdout)["rows"]
    assert [row["name"] for row in rows] == ["original", "module", "model.pt2"]


def test_a_wrong_pass_exits_1_and_publishes_nothing(cli, wrong_fold):
    result = cli("convert sample:tiny_resnet --target onnx --json", status=1)
    assert json.loads(result.stdout)["verdict"]["culprit_pass"] == "fold-bn" and "--skip fold-bn" in result.stderr
    assert not list(Path().iterdir())


def test_own_code_runs_only_when_it_is_named(cli):
    Path("own.py").write_text(OWN_MODEL)
    line = "convert own.py:build --model-arg width=6 --input-shape 2,3,8,8 --format torchscript -o out --json"
    assert json.loads(cli(line).stdout)["calls_after"]["batch_norm"] == 0
    Path("imported").unlink()
    assert "Only the exported files were checked" in cli("verify out").stdout
    assert not Path("imported").exists()
    assert "module" in cli("verify out --model own.py:build").stdout
    assert "--force" in cli(line, status=2).stderr
    cli(f"{line} --force")


def test_inputs_are_checked_on_the_module_and_the_files(cli):
    Path("photos").mkdir()
    for name in ("astronaut", "camera", "coffee"):
        Image.fromarray(getattr(photographs, name)()).save(f"photos/{name}.png")
    output = cli("convert sample:tiny_resnet --format torchscript --inputs photos -o out").stdout
    assert output.count("top-1 agrees on 3 of 3") == 2
    np.save("x.npy", np.random.default_rng(0).normal(size=(5, 3, 32, 32)))
    rows = json.loads(cli("verify out --inputs x.npy --json").stdout)["bundles"][0]["inputs"]
    assert [(row["count"], row["top1_agreement"]) for row in rows] == [(5, 1.0)] * 2


def test_inspect_groups_the_reasons_and_writes_nothing(cli):
    output = cli("inspect sample:tiny_densenet --target onnx").stdout
    assert "5 matched, 6 refused" in output and "kept: the tensor before it has another reader" in output
    assert json.loads(cli("inspect sample:tiny_bit --json").stdout)["calls_before"]["computed_weight"] == 9
    assert not list(Path().iterdir())


def test_a_printed_recipe_is_a_valid_one(cli):
    assert "stdconv-split" in cli("recipes").stdout
    Path("mine.toml").write_text(cli("recipes onnx").stdout.replace('"fold-bn",', ""))
    assert "BatchNorm 13 -> 13" in cli("inspect sample:tiny_resnet --recipe mine.toml").stdout


@pytest.mark.skipif(not normopt.ops.native_status().available, reason="the C++ kernels are not built")
def test_bench_kernels(cli):
    output = cli("bench --kernels --only 10x10x10 --threads 1 --no-compile --seconds 0").stdout
    assert output.count("renorm 10x10x10") == 3 and "floor" in output


def test_doctor_and_version(cli):
    parts = json.loads(cli("doctor --json").stdout)["parts"]
    assert parts["onnx"]["available"] and parts["cpu-kernels"]["available"] == normopt.ops.native_status().available
    assert normopt.__version__ in cli("--version").stdout


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("convert resnet5O", "Did you mean 'resnet50'"),
        ("convert sample:tiny_bit --target tup", "Did you mean 'tpu'"),
        ("convert sample:tiny_bit --format onxx", "Did you mean 'onnx'"),
        ("convert sample:tiny_bit --skip foldbn", "Did you mean 'fold-bn'"),
        ("convert sample:tiny_bit --recipe fold_nb", "Did you mean 'fold-bn'"),
        ("convert sample:tiny_bit --recipe absent.toml", "absent.toml"),
        ("convert sample:tiny_bit --dtype float61", "Did you mean 'float16'"),
        ("convert sample:tiny_bit --input-shape 2,3,-1,8", "positive whole numbers"),
        ("convert sample:tiny_bit --input-shape 2,5,32,32", "--input-shape"),
        ("convert sample:tiny_bit --model-arg depth", "KEY=VALUE"),
        ("convert sample:tiny_bit --checkpoint absent.pth", "absent.pth"),
        ("convert sample:tiny_bit --inputs absent", "absent"),
        ("convert sample:tiny_bit --rtol -1", "rtol"),
        ("verify", "no bundle under converted/"),
        ("verify absent", "not a bundle"),
        ("bench", "Name the bundle"),
        ("bench --kernels --only renrom", "renorm"),
    ],
)
def test_bad_input_exits_2_with_the_way_out(cli, line, message):
    result = cli(f"{line} --json", status=2)
    assert message in result.stderr and json.loads(result.stdout)["passed"] is False
    assert not list(Path().iterdir())

"""A bundle in int8: loading, `verify`, its report, and the gate."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from precision.rounded import narrow, narrow_paths, photos
from toys import sample

import normopt
from normopt.bundle.manifest import checksum
from normopt.precision.study import Study


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """With inputs in folders that are named for the classes, the first of them the wrong one."""
    torch.manual_seed(0)
    folder, model, x = tmp_path_factory.mktemp("int8"), sample("resnet"), photos(8, seed=7)
    classes = model(x).argmax(1).tolist()
    for number, label in enumerate([(classes[0] + 1) % 10, *classes[1:]]):
        (folder / f"data/{label}").mkdir(parents=True, exist_ok=True)
        np.save(folder / f"data/{label}/<b>{number}.npy", x[number].numpy())
    result = narrow(model, min_snr=15)
    result.save(folder / "out", ["onnx"], inputs=folder / "data")
    return result, folder


@pytest.fixture
def bundle(published, tmp_path):
    return Path(shutil.copytree(published[1] / "out", tmp_path / "out"))


def forge(bundle, change):
    """Edits the stored numbers or the manifest, and puts the checksum right."""
    manifest, path = json.loads((bundle / "manifest.json").read_text()), bundle / "rounded.safetensors"
    change(numbers := safetensors.torch.load(path.read_bytes()), manifest["precision"])
    safetensors.torch.save_file(numbers, path)
    manifest["checksums"][path.name] = checksum(path)
    (bundle / "manifest.json").write_text(json.dumps(manifest))


def test_it_loads_the_same_module_without_calibrating(published, bundle, monkeypatch):
    monkeypatch.delattr(Study, "calibrate")
    module, x = normopt.load(bundle, sample("resnet")), photos(3)
    assert narrow_paths(module) == narrow_paths(published[0].model) != []
    assert torch.equal(module(x), published[0].model(x))


def test_it_holds_none_of_the_data(bundle):
    content = b"".join(path.read_bytes() for path in bundle.iterdir())
    assert not any(x[0, 0, :4].numpy().tobytes() in content for x in (*photos(48), *photos(8, seed=7)))


def test_the_report_has_the_evidence(bundle):
    report, page = json.loads((bundle / "report.json").read_text()), (bundle / "report.html").read_text()
    assert [(row["candidate"], row["count"], row["original_accuracy"]) for row in report["inputs"]] == [
        ("module", 8, 7 / 8),
        ("model.onnx", 8, 7 / 8),
    ]
    assert report["precision"]["judged_on"] == "8 of your inputs"
    assert page.count(" dB</title></rect>") == len(report["precision"]["layers"]) > 3
    assert "Sensitivity by layer" in page and "0.npy" not in page


def test_verify_holds_it_to_its_budget(published, bundle, tmp_path):
    report = normopt.verify_bundle(bundle, sample("resnet"), inputs=published[1] / "data")
    assert report.passed and [row.count for row in report.inputs] == [8, 8]
    np.save(tmp_path / "bright.npy", photos(8).numpy() * 30)
    failures = normopt.verify_bundle(bundle, sample("resnet"), inputs=tmp_path / "bright.npy").failures()
    assert len(failures) == 2 and all("the budget is SNR 15 dB" in failure for failure in failures)


def test_wrong_numbers_fail_with_no_data(bundle):
    def change(numbers, table):
        numbers[f"{table['layers'][-1]}.weight"].neg_()

    forge(bundle, change)
    with pytest.raises(normopt.CheckFailed, match="differs from the original"):
        normopt.load(bundle, sample("resnet"))


@pytest.mark.parametrize(
    "change",
    [
        lambda numbers, table: table.update(name="int3"),
        lambda numbers, table: table.update(drift={}),
        lambda numbers, table: table.update(min_snr="high"),
        lambda numbers, table: table["layers"].append("absent"),
        lambda numbers, table: numbers[f"{table['layers'][0]}.input"].zero_(),
        lambda numbers, table: numbers.update({f"{table['layers'][0]}.bias": torch.zeros(1)}),
    ],
)
def test_damaged_numbers_get_a_message(bundle, change):
    forge(bundle, change)
    with pytest.raises(normopt.NormoptError, match=r"damaged|Convert the model again"):
        normopt.load(bundle, sample("resnet"))


def test_the_command_line_and_the_gate(cli):
    np.save("x.npy", photos(16).numpy())
    output = cli("convert sample:tiny_resnet --precision int8 --calibration x.npy --min-snr 10 -o out").output
    assert "judged on 4 held-out calibration inputs" in output and "only 12 inputs" in output
    assert "SNR 10 dB" in cli("verify out").output

    entry = '[[model]]\nname = "sample:tiny_resnet"\ninput_shapes = [2, 3, 12, 12]\nuncounted = ["narrow"]\n'
    entry += 'load_bundle = false\nprecision = "int8"\ncalibration = "x.npy"\nmin_snr = {}\n'
    Path("zoo.toml").write_text(entry.format(10) + entry.format(90))
    passing, failing = json.loads(cli("gate zoo.toml --json", 1).stdout)["entries"]
    assert not passing["failures"] and passing["outcome"]["rewrites"]["narrow"] > 3
    assert [failure["kind"] for failure in failing["failures"]] == ["numerics"]
    assert "accuracy budget" in failing["failures"][0]["message"]

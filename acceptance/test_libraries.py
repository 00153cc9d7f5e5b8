"""Models of other libraries convert with no wrapper, lose their BatchNorms, and stay right and fast on other calls."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import normopt
from normopt import trees
from normopt.graph.calls import invoke, join
from normopt.models.data import UserInputs
from normopt.models.loading import adopt

LIBRARY = runpy.run_path(str(Path(__file__).with_name("library_models.py")))


@pytest.mark.parametrize("target", ["cpu", "onnx"])
@pytest.mark.parametrize("name", LIBRARY["MODELS"])
def test_no_batch_norm_is_left(name, target, tmp_path, caplog):
    library, build, size, options = LIBRARY["MODELS"][name]
    pytest.importorskip(library)
    model, x = LIBRARY["seeded"](build, size, options)
    result = normopt.convert(model, (x,), target, tune=False, **options)
    assert result.report.calls_after["batch_norm"] == 0
    assert result.report.changed or not result.report.calls_before["batch_norm"]
    if target == "onnx":
        result.save(tmp_path / "out")
        assert [file.verdict.passed for file in result.report.files] == [True]
    inputs = join((torch.randn(3, *x.shape[1:]),), options.get("kwargs"), options.get("method"))
    with torch.no_grad():
        actual, expected = (trees.tensors(invoke(each, *inputs)) for each in (result.model, model))
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=1e-4 * float(b.abs().max()))
    assert "the original's layers" not in caplog.text


def test_a_hugging_face_model_takes_labels_and_saves_as_its_original(tmp_path, caplog):
    pytest.importorskip("transformers")
    model, x = LIBRARY["seeded"](*LIBRARY["MODELS"]["ResNet"][1:])
    module = normopt.convert(model, (x,), tune=False).model
    options = {"pixel_values": x, "labels": torch.tensor([0, 1]), "output_hidden_states": True}
    with torch.no_grad():
        torch.testing.assert_close(dict(module(**options)), dict(model(**options)), rtol=1e-3, atol=1e-3)
        assert "the original's layers" not in caplog.text
        module.save_pretrained(tmp_path)
        assert torch.equal(type(model).from_pretrained(tmp_path)(x).logits, model(x).logits)


@pytest.mark.parametrize("any_size", [False, True])
def test_photos_reach_a_yolo_as_its_predictor_prepares_them(tmp_path, any_size):
    yolo = pytest.importorskip("ultralytics").YOLO("yolo11n.yaml")
    photo = np.random.default_rng(0).integers(0, 256, (75, 200, 3), dtype=np.uint8)
    Image.fromarray(photo).save(tmp_path / "a.png")
    loaded = adopt(yolo.model, (torch.zeros(1, 3, 128, 128),))
    record = loaded.preprocessing.at_any_size() if any_size else loaded.preprocessing
    [(_, (x,))] = UserInputs(tmp_path / "a.png", loaded.example, record).batches(1, False)
    yolo.predict(photo, imgsz=128, rect=any_size, verbose=False)
    assert torch.equal(x, yolo.predictor.preprocess([photo[..., ::-1].copy()]))

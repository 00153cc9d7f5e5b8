"""A YOLO's best.pt, a ViT's LoRA adapter and DETR, as their libraries save them, each become ONNX from one command.

The files take open sizes, and must give the library's own predictions. NORMOPT_PHOTOS may name a folder of photos.
"""

import os

os.environ |= {"CI": "true", "YOLO_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image
from skimage import data

import normopt
from normopt.models.seeding import seed_weights

VIT, DETR = "google/vit-base-patch16-224", "facebook/detr-resnet-50"


@pytest.fixture(scope="module")
def photos():
    if folder := os.environ.get("NORMOPT_PHOTOS"):
        return [Image.open(path).convert("RGB") for path in sorted(Path(folder).rglob("*.jpg"))]
    return [Image.fromarray(photo()) for photo in (data.astronaut, data.chelsea, data.coffee, data.rocket)]


def converted(model, folder, *options):
    command = [sys.executable, "-m", "normopt", "convert", model, "--target", "onnx", *options, "-o", "out"]
    subprocess.run(command, cwd=folder, check=True)
    assert normopt.verify_bundle(folder / "out").passed
    return onnxruntime.InferenceSession(folder / "out/model.onnx")


def of_one_input(session):
    return lambda x: torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])


def test_a_yolo(tmp_path, photos):
    ultralytics = pytest.importorskip("ultralytics")
    from ultralytics.utils.nms import non_max_suppression

    torch.manual_seed(0)
    fresh = ultralytics.YOLO("yolo11n.yaml")
    seed_weights(fresh.model.eval(), (torch.rand(2, 3, 320, 320),))
    fresh.save(tmp_path / "best.pt")
    file = of_one_input(converted("best.pt", tmp_path, "--dynamic", "batch,height,width"))

    yolo, worst, count, unmatched = ultralytics.YOLO(tmp_path / "best.pt"), 0.0, 0, 0
    for number, photo in enumerate(photos):
        photo = photo.resize([(640, 480), (360, 640), (500, 500), (640, 200)][number % 4])
        [result] = yolo.predict(photo, imgsz=(640, 320, 416)[number % 3], max_det=20, verbose=False)
        x = yolo.predictor.preprocess([np.ascontiguousarray(np.asarray(photo)[..., ::-1])])
        actual, expected = file(x), yolo.predictor.model(x)[0]
        torch.testing.assert_close(actual[:, :4], expected[:, :4], rtol=0, atol=0.05)  # pixels
        torch.testing.assert_close(actual[:, 4:], expected[:, 4:], rtol=0, atol=1e-4)
        worst = max(worst, float((actual - expected)[:, 4:].abs().max()))
        [boxes] = non_max_suppression(actual, 0.25, 0.7, max_det=20)
        boxes[:, :4] = ultralytics.utils.ops.scale_boxes(x.shape[2:], boxes[:, :4], result.orig_shape)
        count += len(result.boxes)
        unmatched += int((torch.cdist(result.boxes.data, boxes, p=float("inf")).min(1).values > 0.1).sum())
    print(f"{len(photos)} photos: {count - unmatched} of {count} detections, scores within {worst:.1e}")
    assert count and unmatched <= count // 100  # of two boxes with scores that all but tie, either may be kept


def test_a_vit_with_a_lora_adapter(tmp_path, photos):
    peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    base = transformers.AutoModelForImageClassification.from_pretrained(VIT)
    targets = r".*\.(query|value|q_proj|v_proj)"
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules=targets, modules_to_save=["classifier"]))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.02 * torch.randn_like(parameter)
    model.eval().requires_grad_(False).save_pretrained(tmp_path / "adapter")
    file = of_one_input(converted("adapter", tmp_path, "--dynamic", "batch"))  # the library takes only 224 px

    processor, worst, moved = transformers.AutoImageProcessor.from_pretrained(VIT), 0.0, 0.0
    for start in range(0, len(photos), 7):
        x = processor(photos[start : start + 7], return_tensors="pt")["pixel_values"]
        actual, expected = file(x), model(x).logits
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-3)
        assert torch.equal(actual.argmax(1), expected.argmax(1))
        worst = max(worst, float((actual - expected).abs().max()))
    with model.disable_adapter():
        moved = float((model(x).logits - expected).abs().max())
    print(f"{len(photos)} photos: logits within {worst:.1e}; the adapter moves them by {moved:.1f}")
    assert moved > 0.5


def test_a_detr_with_its_mask_on_padded_batches(tmp_path, photos):
    transformers = pytest.importorskip("transformers")
    shapes = "--input-shape", "2,3,256,256", "--input-shape", "pixel_mask=2,256,256:int64"
    kept = "--keep-output", "logits", "--keep-output", "pred_boxes"
    session = converted(f"transformers:{DETR}", tmp_path, "--dynamic", "batch,height,width", *shapes, *kept)

    model = transformers.AutoModelForObjectDetection.from_pretrained(DETR).eval().requires_grad_(False)
    processor, worst, count = transformers.AutoImageProcessor.from_pretrained(DETR), 0.0, 0
    chosen = photos[:: max(1, len(photos) // 8)]
    for start in range(0, len(chosen), 2):
        sizes = [(320, 240), (200 + 7 * start, 260)]  # so that one of each pair is padded
        batch = [photo.resize(size) for photo, size in zip(chosen[start : start + 2], sizes, strict=False)]
        given = processor(batch, return_tensors="pt")
        expected = model(**given)
        feed = {"input": given.pixel_values.numpy(), "pixel_mask": given.pixel_mask.numpy()}
        logits, boxes = map(torch.from_numpy, session.run(None, feed))
        ours, theirs = (
            processor.post_process_object_detection(found, threshold=0.5)
            for found in (type(expected)(logits=logits, pred_boxes=boxes), expected)
        )
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-3)
        worst = max(worst, float((logits.softmax(-1) - expected.logits.softmax(-1)).abs().max()))
        count += sum(len(found["labels"]) for found in theirs)
    print(f"{len(chosen)} photos: the same {count} detections, scores within {worst:.1e}")
    assert count

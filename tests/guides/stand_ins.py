"""What each guide takes its reader to have. A function is named for its guide, and fills the working directory.

With NORMOPT_THOROUGH set, as by `make test-libraries`, the models are the real ones, and are downloaded.
"""

import os
import shutil

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

from normopt.formats import stablehlo
from normopt.formats.jax.format import WITHOUT_TPU
from normopt.models.seeding import seed_weights

REAL = bool(os.environ.get("NORMOPT_THOROUGH"))


def photos(folder, count=4):
    folder.mkdir(parents=True)
    for number, pixels in enumerate(np.random.default_rng(count).integers(0, 256, (count, 6, 8, 3), np.uint8)):
        Image.fromarray(pixels).resize((64, 48), Image.BICUBIC).save(folder / f"{number:04}.jpg")


def seeded(model):
    seed_weights(model.eval(), (torch.randn(2, 3, 64, 64),))
    return model


def small_resnets(monkeypatch):
    """timm's ResNets get few channels, and seeded weights in place of a download. Their layers keep their names."""
    create_model = timm.create_model

    def small(name, pretrained=False, **options):
        model = create_model(name, **{"channels": (8, 8, 16, 16), **options})
        return seeded(model) if pretrained else model

    if not REAL:
        monkeypatch.setattr(timm, "create_model", small)


def checkpoint_to_onnx(folder, monkeypatch):
    small_resnets(monkeypatch)
    photos(folder / "photos", 2)
    (folder / "photos/0000.jpg").rename(folder / "photos/shark.jpg")
    state = timm.create_model("resnet18", pretrained=True, num_classes=10).state_dict()
    state = {f"module.{key}": x for key, x in state.items()}
    torch.save({"epoch": 9, "state_dict": state, "state_dict_ema": state, "optimizer": {}}, "last.pth")


def hugging_face_and_yolo(folder, monkeypatch):
    transformers = pytest.importorskip("transformers")
    if REAL:
        samples = pytest.importorskip("matplotlib.cbook")
        shutil.copy(samples.get_sample_data("grace_hopper.jpg", asfileobj=False), "officer.jpg")
        monkeypatch.setenv("YOLO_OFFLINE", "1")  # ultralytics is AGPL, and calls home unless it is told not to
        model = pytest.importorskip("ultralytics.nn.tasks").DetectionModel("yolo11n.yaml", verbose=False)
        torch.save({"model": seeded(model), "train_args": {"task": "detect"}}, "best.pt")
        return
    Image.new("RGB", (64, 48), "navy").save("officer.jpg")
    torch.save({"model": seeded(nn.Sequential(nn.Conv2d(3, 84, 32, 32), nn.BatchNorm2d(84), nn.Flatten(2)))}, "best.pt")
    labels = dict.fromkeys(range(3), "military uniform")
    config = transformers.ResNetConfig(embedding_size=64, hidden_sizes=[128], depths=[1], id2label=labels)
    seeded(transformers.ResNetForImageClassification(config)).save_pretrained("microsoft/resnet-50")
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained("microsoft/resnet-50")


def tpu(folder, monkeypatch):
    monkeypatch.setattr(stablehlo, "missing", lambda: "torch-xla is not installed")
    for name, value in WITHOUT_TPU.items():
        monkeypatch.setenv(name, value)


def int8(folder, monkeypatch):
    small_resnets(monkeypatch)
    photos(folder / "photos", 100 if REAL else 12)
    photos(folder / "more-photos", 3)


train_on_a_tpu = tpu

import argparse
import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.torch
import torch
from PIL import Image
from torch import nn
from toys import chain, conv, images

import normopt
from normopt.conversion.options import Options
from normopt.conversion.pipeline import load_named
from normopt.models import labels
from normopt.models.loading import load_model

NAMES = ["no", "cat, tabby", "Ölkäfer"]
FILES = {
    "a.txt": "\ufeffno\r\ncat, tabby \r\nÖlkäfer\r\n\r\n",
    "a.json": json.dumps(NAMES),
    "list": json.dumps(NAMES),
    "by_index.json": json.dumps({"2": NAMES[2], "0": NAMES[0], "1": NAMES[1]}),
    "by_name.json": json.dumps({NAMES[2]: 2, NAMES[0]: 0, NAMES[1]: 1}),
    "config.json": json.dumps({"id2label": dict(enumerate(NAMES)), "model_type": "vit"}),
    "data.yaml": "path: x\nnames:\n  0: no\n  1: cat, tabby\n  2: Ölkäfer\n",
}


@pytest.mark.parametrize("name", FILES)
def test_files(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name].encode())
    assert labels.given(tmp_path / name) == NAMES


@pytest.mark.parametrize("text", ["a\n\nb\n", "", '{"1": "a", "2": "b"}', '["a", ', '["a", 3]'])
def test_a_file_that_leaves_doubt_is_refused(tmp_path, text):
    (tmp_path / "a").write_text(text)
    with pytest.raises(normopt.InputError, match="--labels"):
        labels.given(tmp_path / "a")


def classifier():
    return chain(conv(3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def test_they_reach_the_files_and_must_fit(tmp_path):
    result = normopt.convert(classifier(), (images(),), "onnx", labels=NAMES)
    metadata = {x.key: x.value for x in onnx.load(result.save(tmp_path / "out") / "model.onnx").metadata_props}
    assert json.loads(metadata["labels"]) == NAMES
    with pytest.raises(normopt.InputError, match=r"2 names, but the model returns \[2, 3\]"):
        result.save(tmp_path / "other", labels=NAMES[:2])


@pytest.fixture(scope="module")
def state():
    return load_model("sample:tiny_resnet", arguments={"num_classes": 3}).module.state_dict()


def loaded_labels(**options):
    return load_named("sample:tiny_resnet", Options(model_args={"num_classes": 3}, **options)).labels


@pytest.mark.parametrize(
    ("beside", "found"),
    [
        ({"class_to_idx": {NAMES[n]: n for n in (2, 0, 1)}}, NAMES),
        ({"meta": {"CLASSES": tuple(NAMES)}, "names": ["loss", "top1"]}, NAMES),
        ({"args": argparse.Namespace(class_names=NAMES)}, NAMES),
        ({"classes": NAMES, "hyper_parameters": {"labels": NAMES[::-1]}}, None),
        ({"classes": NAMES[:2]}, None),
    ],
)
def test_from_a_checkpoint(tmp_path, state, beside, found):
    torch.save({"model": state, **beside}, tmp_path / "a.pt")
    assert loaded_labels(checkpoint=tmp_path / "a.pt") == found


def test_from_a_safetensors_file_unless_the_user_gives_others(tmp_path, state):
    safetensors.torch.save_file(state, path := tmp_path / "a.safetensors", {"classes": json.dumps(NAMES)})
    assert loaded_labels(checkpoint=path) == NAMES and loaded_labels(checkpoint=path, labels=[*"abc"]) == [*"abc"]


def photos(root, *folders):
    for folder in folders:
        Path(root, folder).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.random.randint(0, 255, (8, 8, 3), np.uint8)).save(Path(root, folder, "a.png"))
    return root


@pytest.mark.parametrize(
    "folders", [("a", "b"), ("train", "val", "test"), ("0", "10", "2"), ("a/x", "b", "c"), ("a", "b", "c", ".")]
)
def test_folders_that_need_not_be_classes_name_none(tmp_path, folders):
    assert loaded_labels(inputs=photos(tmp_path, *folders)) is None


def test_from_class_folders(tmp_path):
    result = normopt.convert(classifier(), (images(),), "onnx")
    folder = result.save(tmp_path / "out", [], inputs=photos(tmp_path / "photos", "dog", "Zebra", "cat"))
    assert json.loads((folder / "manifest.json").read_text())["labels"] == ["Zebra", "cat", "dog"]
    assert sum("your 3 folders" in notice for notice in result.report.notices) == 1

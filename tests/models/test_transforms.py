"""What `--inputs` feeds, and what the printed lines do, beside each library's own transform."""

import dataclasses
import json
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest
import timm.data
import torch
import torchvision
import transformers
from PIL import Image, ImageOps
from skimage import data as photographs
from torch import nn
from toys import chain, conv, images, net

import normopt
from normopt.formats.base import Port
from normopt.graph.calls import join, split
from normopt.models import preprocessing, processors, transforms
from normopt.models.data import UserInputs
from normopt.models.sources import Source
from normopt.models.transforms import Preprocessing
from normopt.report import handover
from normopt.report.records import FileReport, Photos

WIDE = Image.fromarray(photographs.astronaut()[:202:2, 100:400:2])
TALL = WIDE.transpose(Image.Transpose.TRANSPOSE).crop((0, 0, 80, 150))


def stored(record):
    return transforms.from_table(json.loads(json.dumps(dataclasses.asdict(record))))


def of_processor(kind, **settings):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    return processor, stored(processors.measured(processor, (3, 32, 32)))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    WIDE.save("photos/a.png"), TALL.save("photos/b.png"), WIDE.save("photo.jpg", "png")
    return tmp_path / "photos"


def fed(folder, record, example=None):
    example = example or (torch.zeros(2, *record.input_size),)
    return [batch for _, batch in UserInputs(folder, example, record).batches(2, False)]


def printed(record, embedded=False, mask=False, batch=1):
    """The variables of the lines that prepare a photo."""
    channels, *area = record.input_size
    shapes = [[batch, *area, channels] if embedded else [batch, channels, *area], [batch, *area]][: 1 + mask]
    ports = [Port("x", "uint8" if embedded else "float32", shapes[0]), Port("m", "int64", shapes[-1])][: 1 + mask]
    file = FileReport("torchscript", "", "", inputs=ports, example_shapes=shapes)
    lines = handover.usage(file, "", Photos(dataclasses.asdict(record), False, embedded, [0], 1 if mask else None))
    exec(lines.partition("\nmodel = ")[0], scope := {})
    return {name: torch.tensor(scope[name]) for name in ("image", "mask")[: 1 + mask]}


def assert_lines_give(record, x):
    torch.testing.assert_close(printed(record, batch=2)["image"].float(), torch.stack([x, x]))
    assert torch.equal(printed(record, embedded=True)["image"][0].permute(2, 0, 1).float(), record.levels(x))


def square(side):
    return {"height": side, "width": side}


@pytest.mark.parametrize(
    ("kind", "settings", "described"),
    [
        ("ConvNext", {"size": {"shortest_edge": 32}, "crop_pct": 0.8}, ("center", 0.8, "RGB")),
        ("DeiT", {"size": square(64), "crop_size": square(32)}, ("squash", 0.5, "RGB")),
        ("DeiT", {"size": square(64), "crop_size": {"height": 32, "width": 64}}, ("custom", 1.0, "RGB")),
        ("Levit", {"size": {"shortest_edge": 28}, "crop_size": square(28)}, ("center", 0.875, "RGB")),
        ("Perceiver", {"size": square(28), "crop_size": square(32)}, ("center", 0.875, "RGB")),
        ("MobileViT", {"size": {"shortest_edge": 40}, "crop_size": square(32)}, ("center", 0.8, "BGR")),
        ("EfficientNet", {"size": square(32)}, ("squash", 1.0, "RGB")),
        ("Donut", {"size": {"height": 48, "width": 32}}, ("custom", 1.0, "RGB")),
    ],
)
def test_a_processor_of_one_size(folder, kind, settings, described):
    processor, record = of_processor(kind, **settings)
    [(x,)] = fed(folder, record)
    assert torch.equal(x, processor([WIDE, TALL], return_tensors="pt")["pixel_values"])
    assert (record.crop_mode, record.crop_pct, record.channel_order) == described
    assert_lines_give(record, x[0])


def test_a_processor_at_another_size(folder):
    record = processors.resized(of_processor("DeiT", size=square(40), crop_size=square(32))[1], (3, 64, 16))
    wanted, _ = of_processor("DeiT", size={"height": 80, "width": 20}, crop_size={"height": 64, "width": 16})
    assert torch.equal(fed(folder, record)[0][0], wanted([WIDE, TALL], return_tensors="pt")["pixel_values"])


def with_mask(*area):
    return join((torch.zeros(2, 3, *area),), {"pixel_mask": torch.zeros(2, *area).long()})


def test_a_processor_that_pads(folder):
    processor, record = of_processor("Detr", size={"shortest_edge": 32, "longest_edge": 56})
    assert (record.crop_mode, record.mask, record.processor["size"]["longest_edge"]) == ("pad", "pixel_mask", 56)
    wanted = processor([WIDE, TALL], return_tensors="pt")
    area = wanted["pixel_mask"].shape[1:]
    for own, example in (record.at_any_size(), with_mask(32, 32)), (record.at((3, *area)), with_mask(*area)):
        [(x,), keywords, _] = split(fed(folder, own, example)[0])
        assert torch.equal(x, wanted["pixel_values"]) and torch.equal(keywords["pixel_mask"], wanted["pixel_mask"])
    alone = [processor(photo, return_tensors="pt")["pixel_values"] for photo in (WIDE, TALL)]
    torch.testing.assert_close([x for (x,) in fed(folder, record.at_any_size())], alone)  # with no mask, no padding
    torch.testing.assert_close(printed(record.at_any_size())["image"], alone[0])

    [(x,), keywords, _] = split(fed(folder, record, with_mask(32, 32))[0])  # too small a frame
    mask = keywords["pixel_mask"]
    assert [(int(m[:, 0].sum()), int(m[0].sum())) for m in mask] == [(22, 32), (32, 17)]
    assert not (x * (1 - mask[:, None])).any() and torch.equal(printed(record, mask=True)["mask"], mask[:1])
    assert_lines_give(record, x[0])


def test_a_manifest_names_only_a_processor_and_no_file(folder):
    record = of_processor("ViT", size=square(32))[1]
    assert "class_info_file" not in vars(transforms.built(record.processor | {"class_info_file": "a.json"}))
    with pytest.raises(normopt.InputError, match="no image processor 'pipeline'"):
        fed(folder, dataclasses.replace(record, processor={"image_processor_type": "pipeline"}))


def of_preset(name):
    record = preprocessing.preprocessing_of(nn.Identity(), Source("torchvision", name))
    return torchvision.models.get_model_weights(name).DEFAULT.transforms(), stored(record)


def test_torchvision_presets(folder):
    preset, record = of_preset("resnet50")
    assert torch.equal(fed(folder, record)[0][0][0], preset(WIDE))
    assert_lines_give(record, preset(WIDE))

    preset, record = of_preset("fcn_resnet50")
    torch.testing.assert_close(fed(folder, record.at_any_size())[1][0][0], preset(TALL))
    assert_lines_give(record.at((3, 40, 40)), fed(folder, record.at((3, 40, 40)))[0][0][0])

    preset, record = of_preset("ssd300_vgg16")
    torch.testing.assert_close(fed(folder, record)[0][0][0, :, :101, :150], preset(WIDE))

    preset, record = of_preset("raft_small")
    [(first, second)] = fed(folder, record, (torch.zeros(2, 3, 160, 160),) * 2)
    torch.testing.assert_close((first[1, :, :101, :150], second[1, :, :150, :80]), preset(WIDE, TALL))


def test_mean_and_std(folder, cli):
    Path("own.py").write_text(
        "import torch\ndef make():\n    torch.manual_seed(0)\n    return torch.nn.Conv2d(3, 4, 3)"
    )
    line = "own.py:make --input-shape 2,3,16,16"
    shown = cli(f"convert {line} -t onnx -o out --mean 0.1,0.2,0.3 --std 0.5 --inputs photos --embed-preprocessing")
    assert "ImageNet" not in shown.output
    exec("\n".join(line[4:] for line in shown.stdout.splitlines() if line.startswith("    ")), scope := {})
    x = timm.data.create_transform((3, 16, 16), mean=(0.1, 0.2, 0.3), std=(0.5,) * 3, interpolation="bicubic")(WIDE)
    torch.testing.assert_close(torch.tensor(scope["outputs"][0]), normopt.load("out", "own.py:make")(x[None]))

    cli("verify out/model.onnx --model own.py:make --inputs photos")
    assert "--mean 0.1,0.2,0.3" in cli("verify out/model.onnx --model own.py:make --mean 0 --std 1", 1).output
    for options, words in {
        "--mean 0.5": "give both",
        "--mean 1,1 --std 1": "3 channel",
        "--mean 127.5 --std 51": "pass --mean 0.5 --std 0.2",
        "--mean 0 --std 0": "above 0",
        "--mean red --std 1": "a number for each",
    }.items():
        assert words in cli(f"convert {line} {options}", 2).stderr


def test_mean_and_std_replace_a_processors(folder):
    record = of_processor("ViT", size=square(32), do_normalize=False)[1]
    changed = preprocessing.with_statistics(record, (images(size=32),), (0.1, 0.2, 0.3), ())
    shift = torch.tensor([0.1, 0.2, 0.3])[:, None, None]
    torch.testing.assert_close(fed(folder, stored(changed))[0][0], fed(folder, record)[0][0] - shift)


def test_a_file_for_a_bgr_model_casts_first_and_takes_rgb(folder):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained("model")
    processor, _ = of_processor("MobileViT", size={"shortest_edge": 36}, crop_size=square(32))
    processor.save_pretrained("model")
    model, x = transformers.ResNetForImageClassification.from_pretrained("model"), images(size=32)
    result = normopt.convert(model, (x,), "onnx", keep_outputs=["logits"])
    result.save("out", ["onnx", "torchscript"], embed_preprocessing=True, inputs=folder)
    graph = onnx.load("out/model.onnx").graph
    assert {node.op_type for node in graph.node if graph.input[0].name in node.input} - {"Shape"} == {"Cast"}
    exec(handover.usage(result.report.files[0], "out/model.onnx", result.report.photos), scope := {})
    batch = processor(WIDE, return_tensors="pt")
    torch.testing.assert_close(torch.tensor(scope["outputs"][0]), model(**batch).logits)
    torch.testing.assert_close(normopt.load("out")(**batch).logits, model(**batch).logits)
    assert normopt.verify_bundle("out", inputs=folder).passed
    assert all(normopt.verify(model, f"out/{file.path}", (x,)) for file in result.report.files)
    model.classifier[1].weight.data *= 1.01
    assert not normopt.verify(model, "out/model.onnx", (x,))


def test_the_image_need_not_be_the_first_input(tmp_path):
    model = net(lambda self, step, x: self.body(x) * step[:, None, None, None], body=chain(conv()))
    result = normopt.convert(model, (torch.rand(2), images()), "onnx", mean=0.5, std=0.5)
    result.save(tmp_path / "out", ["torchscript"], embed_preprocessing=True)
    assert [port.dtype for port in result.report.files[0].inputs] == ["float32", "uint8"]
    assert normopt.verify_bundle(tmp_path / "out").passed


def read(folder, size=(16, 16)):
    inputs = UserInputs(folder, (torch.zeros(1, 1, *size),), Preprocessing((1, *size), (0,), (1,), crop_pct=1.0))
    return {name: given[0][0] for name, given in inputs.items()}


@pytest.mark.parametrize(("dtype", "peak"), [(np.uint16, 60000), (np.uint16, 4000), (np.int32, 2**20), ("f4", 200)])
def test_deep_images_share_one_scale(tmp_path, dtype, peak):
    scene = np.random.default_rng(0).uniform(0, 1, (16, 16))
    for name, share in {"a": 1 / 250, "b": 1, "c": 1 / 2}.items():
        Image.fromarray((scene * peak * share).astype(dtype)).save(tmp_path / f"{name}.tif")
    dark, bright, half = (float(x.mean()) for x in read(tmp_path).values())
    assert dark < bright / 100 and half == pytest.approx(bright / 2, rel=0.05) and bright > 0.3


@pytest.mark.parametrize("orientation", range(1, 9))
def test_odd_exif_tags_do_not_hide_the_orientation(tmp_path, orientation):
    def exif(*more):
        entries = [struct.pack("<HHI4s", *tag) for tag in ((274, 3, 1, bytes([orientation])), *more)]
        return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)

    photo = WIDE.convert("L").resize((16, 16))
    photo.save(tmp_path / "odd.png", exif=exif((282, 2, 3, b"72"), (296, 2, 2, b"2")))
    photo.save(tmp_path / "damaged.png", exif=exif()[:9])
    photo.save(tmp_path / "sound.png", exif=exif())
    photo.save(tmp_path / "sound.tif", tiffinfo={274: orientation})
    found, upright = read(tmp_path), np.array(ImageOps.exif_transpose(Image.open(tmp_path / "sound.png")))
    torch.testing.assert_close(found.pop("damaged.png"), torch.tensor(np.array(photo)) / 255)
    torch.testing.assert_close(list(found.values()), [torch.tensor(upright) / 255] * 3)

"""A bundle is handed to others, so no file of it holds the user's data or a path of their machine."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from toys import conv, images, net

import normopt
from normopt.formats import FORMATS

NET = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, config, branch=False):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, int(open(config).read()), 3), nn.BatchNorm2d(4)

    def forward(self, x):
        assert x.shape[0] < 1000
        with torch.autocast("cpu", enabled=False):  # which gets a graph of its own
            return self.norm(self.conv(x)).mean((2, 3))

class Branching(Net):
    def forward(self, x):
        if x.max() > 10:
            x = x / 255
        return self.conv(x)
"""


def holders(folder, *secrets):
    def holds(data):
        if data.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                if any(holds(archive.read(name)) for name in archive.namelist()):
                    return True
        return any((secret.encode() if isinstance(secret, str) else secret) in data for secret in secrets)

    return [file.name for file in Path(folder).rglob("*") if file.is_file() and holds(file.read_bytes())]


@pytest.fixture
def home(cli, tmp_path):
    home = tmp_path / "secret client"
    (home / "photos").mkdir(parents=True)
    (home / "net.py").write_text(NET)
    (home / "config").write_text("4")
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (8, 12, 12, 3), dtype=np.uint8)):
        Image.fromarray(pixels).save(home / f"photos/secret{number}.png")
    Image.new("RGB", (12, 12)).save(home / "photos/secret-blank.png")
    (home / "photos/secret.txt").touch()
    return home


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("Net", ["--inputs", "PHOTOS", *(f"--format={name}" for name in FORMATS if not FORMATS[name].missing())]),
        ("Net", ["--precision=int8", "--calibration", "PHOTOS", "--min-snr=5", "--format=onnx"]),
        ("Branching", ["--inputs", "PHOTOS", "--format=onnx", "--format=torchscript"]),
    ],
    ids=["every format", "int8", "scripted"],
)
def test_no_photo_and_no_folder_is_named_but_in_the_terminal(cli, home, tmp_path, model, options):
    options = [str(home / "photos") if word == "PHOTOS" else word for word in options]
    named = [f"{home}/net.py:{model}", f"--model-arg=config={home}/config"]
    shown = cli(["convert", *named, "--input-shape=2,3,8,8", "--no-tune", "-o", "out", *options]).stdout
    assert "secret.txt" in shown and any(f"secret{number}.png" in shown for number in range(8))
    libraries = (str(Path(module.__file__).parents[1]) for module in (torch, normopt))
    assert holders("out", "secret", str(tmp_path), *libraries) == []
    assert "Skipped 1 file" in Path("out/report.html").read_text()
    assert "--model-arg config=PATH" in cli(["verify", "out", "--model", named[0]], 2).stderr
    cli(["verify", "out", "--model", *named])


def test_the_folder_of_a_hugging_face_model_is_not_named(cli, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], id2label={0: "/m/01g317"})
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "secret")
    for place in (tmp_path / "secret", "./secret", "secret"):
        cli(f"convert transformers:{place} --input-shape 2,3,32,32 --no-tune --format torchscript -o out --force")
        assert holders("out", "secret") == [] and "manifest.json" in holders("out", "/m/01g317")
    cli("verify out")


def reader(read):
    return net(lambda s, x, meta=None: read(s.conv(x), meta), conv=conv())


class Patient:
    name = "secret"


@pytest.mark.parametrize(
    ("read", "meta"),
    [
        (lambda y, meta: y, "secret"),
        (lambda y, meta: y, Patient()),
        (lambda y, meta: y * meta["scale"], {"scale": 2.5, "secret": 1, "id": 7654321, "file": Path("/secret")}),
        (lambda y, meta: y * meta[0]["scale"], [{"scale": 2.5, "file": b"secret"}, {"file": "secret"}]),
        (lambda y, meta: (y, meta["file"], meta["id"] + 1), {"file": "secret", "id": 7654320}),
        (lambda y, meta: y * len(meta.lower()[:1]), "secret"),
        (lambda y, meta: y.relu() if meta.endswith(".dcm") else y, "/tmp/secret/secret.dcm"),
    ],
    ids=["text", "object", "dict", "list", "returned", "handled", "its extension"],
)
@pytest.mark.parametrize("by_keyword", [False, True])
def test_an_argument_that_the_answer_does_not_need_is_left_out(tmp_path, read, meta, by_keyword):
    model, x = reader(read), images()
    example, kwargs = ((x,), {"meta": meta}) if by_keyword else ((x, meta), None)
    normopt.convert(model, example, kwargs=kwargs, tune=False).save(tmp_path, ["pt2", "torchscript"])
    assert holders(tmp_path, "secret", "765432") == []
    assert normopt.verify_bundle(tmp_path, model).passed
    wanted = normopt.trees.tensors(model(x, meta))
    for output in torch.jit.load(tmp_path / "model.torchscript.pt")(x), normopt.load(tmp_path, model)(x, meta):
        torch.testing.assert_close(normopt.trees.tensors(output), wanted)


def test_text_that_chooses_the_path_is_part_of_the_program(tmp_path):
    model = reader(lambda y, mode: y.relu() if mode == "rectified" else y)
    result = normopt.convert(model, (images(), "rectified"), tune=False)
    result.save(tmp_path, ["torchscript"])
    assert result.report.files[0].frozen == {"meta": "'rectified'"} and normopt.verify_bundle(tmp_path, model).passed


def test_a_prompt_is_stored_only_for_a_file_that_holds_it(tmp_path):
    model = reader(lambda y, prompt: y * sum(prompt.encode()) / 1000)
    normopt.convert(model, (images(), "a secret prompt"), tune=False).save(tmp_path, [])
    assert holders(tmp_path, "secret") == [] and normopt.verify_bundle(tmp_path, model).passed


def test_an_argument_that_only_another_size_reads_still_reaches_the_file(tmp_path):
    model = reader(lambda y, mode: -y if y.shape[0] > 3 and mode == "flip" else y)
    normopt.convert(model, (images(), "flip"), tune=False).save(tmp_path, ["pt2"])
    assert not json.loads((tmp_path / "manifest.json").read_text())["exports"]["pt2"]["dynamic_batch"]


def test_a_complex_example_is_in_no_file(tmp_path):
    model, scan = net(lambda s, x: s.conv(torch.fft.ifft2(x).abs()), conv=conv()), images().cfloat()
    normopt.convert(model, (scan,), tune=False).save(tmp_path)
    assert holders(tmp_path, scan[0, 0, 0].numpy().tobytes()) == []


def test_what_the_model_kept_of_an_earlier_input_is_in_no_file(tmp_path):
    def forward(self, x):
        self.last = x
        return self.conv(self.last)

    model, x = net(forward, conv=conv()), images()
    model(x)
    normopt.convert(model, (x,), tune=False).save(tmp_path, ["pt2", "torchscript", "onnx"])
    assert holders(tmp_path, x[0, 0, 0].numpy().tobytes()) == []


@pytest.mark.parametrize("kind", ["tensor", "path"])
def test_an_example_that_nothing_can_stand_in_for_is_stored_only_when_allowed(tmp_path, kind):
    def read(y, key):
        assert torch.equal(key, secret) if kind == "tensor" else Path(key).exists()
        return y

    secret = torch.randint(999, (8,)) if kind == "tensor" else str(tmp_path)
    result = normopt.convert(model := reader(read), (images(), secret), tune=False)
    with pytest.raises(normopt.InputError, match=r"no made-up value for meta.*share_example=True"):
        result.save(tmp_path / "out", [])
    assert not list(tmp_path.iterdir())
    result.save(tmp_path / "out", [], share_example=True)
    assert normopt.verify_bundle(tmp_path / "out", model).passed


def test_a_buffer_that_holds_the_example_is_refused(tmp_path):
    model = net(lambda s, x: s.conv(x), conv=conv(), last=torch.nn.Buffer(x := images(), persistent=False))
    with pytest.raises(normopt.InputError, match="buffer last holds your example"):
        normopt.convert(model, (x,), tune=False).save(tmp_path, [])

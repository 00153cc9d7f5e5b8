import json
import shlex

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import normopt
from normopt import InputError
from normopt.gate.zoo import read_zoo
from normopt.graph.calls import split
from normopt.models.examples import example_inputs
from normopt.models.input_shapes import InputShape, parse_shape
from normopt.models.loading import load_model

NET = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.steps = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Embedding(2, 4)

    def encode(self, image, step, pixel_mask=None):
        y = self.norm(self.conv(image.to(self.conv.weight.dtype))) * pixel_mask[:, None]
        return y.mean((2, 3)) + self.steps(step)

    def forward(self, x, pixel_mask=None, **kwargs):
        return self.conv(x)
"""
SHAPES = ["2,3,16,16:uint8", "pixel_mask=2,16,16:bool", "step=():int64"]


@pytest.fixture
def net(tmp_path):
    (tmp_path / "net.py").write_text(NET)
    return f"{tmp_path / 'net.py'}:Net"


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("(2, 3, 8, 8)", (2, 3, 8, 8)),
        ("()", ()),
        ("x = 2x3 : torch.UInt8", InputShape((2, 3), "x", "uint8")),
        ("t=:long", InputShape((), "t", "int64")),
    ],
)
def test_spellings(text, shape):
    assert parse_shape(text) == shape == parse_shape(str(InputShape.of(shape)))


@pytest.mark.parametrize("text", ["", "mask=", "=2,3", "a b=2", "2,0", "2,-1:int64", "2,3:", "2,3:int63", "mask:2,3"])
def test_misspellings(text):
    with pytest.raises(InputError, match="--input-shape"):
        parse_shape(text)


def test_the_values_suit_the_types():
    (image,), given, _ = split(example_inputs(nn.Identity(), list(map(parse_shape, SHAPES))))
    assert image.dtype == torch.uint8 and len(image.unique()) > 200
    assert given["step"].shape == () and given["step"].dtype == torch.int64
    mask = given["pixel_mask"]
    assert mask.dtype == torch.bool and mask[..., 0].all() and not mask[..., -1].any() and (mask[0] != mask[1]).any()


def test_a_method_with_keyword_and_integer_inputs(cli, net, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype=np.uint8)).save(tmp_path / "a.png")
    options = [net, "--random-weights", "--method", "encode", *(f"--input-shape={shape}" for shape in SHAPES), "--json"]
    assert json.loads(cli(["inspect", *options]).stdout)["input_shapes"] == [[2, 3, 16, 16], [2, 16, 16], []]
    report = json.loads(cli(["convert", *options, "--format", "torchscript", "--inputs", "a.png", "-o", "out"]).stdout)
    assert report["passed"] and [row["count"] for row in report["inputs"]] == [1, 1]
    assert report["calls_before"]["batch_norm"] == 1
    assert normopt.verify_bundle("out", net).passed


def test_seeding_reaches_a_method_with_a_scalar_input(net):
    loaded = load_model(net, random_weights=True, input_shapes=list(map(parse_shape, SHAPES)), method="encode")
    assert 0.5 < loaded.module.conv(loaded.example[0].float()).square().mean().sqrt() < 2  # from pixels up to 255


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--method encoder", "Did you mean 'encode'"),
        ("--method encode --input-shape 2,3,8,8 --input-shape stp=2", "Did you mean 'step'"),
        ("--input-shape pixel_mask=2,8,8", "also needs 'x'"),
        ("--input-shape 2,3,8,8 --input-shape x=2,3,8,8", "twice"),
        ("--input-shape 2,3,8,8:float16", "--dtype"),
        ("--input-shape x=64,3,100000,100000:uint8", "GiB"),
    ],
)
def test_errors(cli, net, options, message):
    assert message in json.loads(cli(["inspect", net, "--json", *options.split()], 2).stdout)["error"]


def test_a_keyword_that_kwargs_would_swallow_is_named(net):
    loaded = load_model(net, input_shapes=[(2, 3, 8, 8), parse_shape("pixel_masks=2,8,8:bool")])
    assert "Did you mean 'pixel_mask'" in loaded.notices[0]


def test_a_zoo_takes_them_too(net, tmp_path):
    shapes = '[[2, 3, 16, 16], "step=():int64"]'
    table = f'[[model]]\nname = "{net}"\n'
    (tmp_path / "zoo.toml").write_text(f'{table}{table}method = "encode"\ninput_shapes = {shapes}\n')
    _, entry = read_zoo(tmp_path / "zoo.toml").entries
    assert entry.id.endswith("input_shapes=2x3x16x16,step=():int64 method=encode")
    assert "--input-shape 2,3,16,16 --input-shape step=():int64 --method encode" in " ".join(
        shlex.split(entry.command())
    )

"""With no --output, a conversion replaces only itself."""

import json
import shlex
from pathlib import Path

import pytest
import torch
from torch import nn

from normopt.conversion import destination

NET = "from torch import nn\ndef build():\n    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.{}())\n"
USUAL = "converted/net-build-cpu"


@pytest.fixture
def convert(cli):
    Path("net.py").write_text(NET.format("ReLU"))

    def run(options=""):
        line = f"convert net.py:build --input-shape 2,3,8,8 --format torchscript --no-tune --json {options}"
        return json.loads(cli(shlex.split(line)).stdout)["bundle"]

    return run


def train():
    torch.save(nn.Sequential(nn.Conv2d(3, 4, 3)).state_dict(), "last.pth")


def weights(folder):
    return Path(folder, "source.safetensors").read_bytes()


def test_other_weights_move_a_bundle_aside_and_the_same_ones_replace_it(cli, convert):
    train()
    assert convert("--checkpoint last.pth") == USUAL
    first = weights(USUAL)
    train()
    assert convert("--checkpoint last.pth") == convert("--checkpoint last.pth --rtol 1e-3") == USUAL
    assert weights(f"{USUAL}-2") == first != weights(USUAL)
    assert "2 of 2 passed" in cli("verify").stdout
    train()
    assert convert("--checkpoint last.pth --force") == USUAL and len(list(Path("converted").iterdir())) == 2


def dtypes():
    return [json.loads(path.read_text())["dtype"] for path in sorted(Path("converted").glob("*/manifest.json"))]


def test_other_code_or_other_options_move_it_aside_too(convert):
    assert {convert(), convert("--dtype float16")} == {USUAL}
    Path("net.py").write_text(NET.format("Sigmoid"))
    assert convert() == USUAL and dtypes() == ["float32", "float32", "float16"]


def test_a_folder_that_is_taken_during_the_work_is_not_replaced(convert, monkeypatch):
    convert("--dtype float16")
    answers, choose = [(Path("converted/free"), False), (Path(USUAL), False)], destination.own_folder
    monkeypatch.setattr(destination, "own_folder", lambda *given: answers.pop(0) if answers else choose(*given))
    assert convert() == USUAL and dtypes() == ["float32", "float16"]


@pytest.mark.parametrize("text", ["{", '{"format_version": 1, "libraries": {"normopt": ""}, "checksums": {}}', None])
def test_the_advice_for_a_damaged_manifest_works(cli, convert, text):
    manifest = Path(convert("-o 'my bundle'"), "manifest.json")
    manifest.unlink() if text is None else manifest.write_text(text)
    convert(cli(["verify", "my bundle"], 2).stderr.partition("Convert the model again, with:")[2])
    cli(["verify", "my bundle"])


def test_converting_again_mends_a_damaged_default_folder(cli, convert):
    Path(convert(), "manifest.json").write_text("")
    assert convert() == USUAL
    cli("verify")

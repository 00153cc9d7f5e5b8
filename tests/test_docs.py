"""The manual's examples and links.

Every command line is parsed by the real command, and those on sample models are run. Python examples are run on a
tiny model, but for those that need a GPU, which are only compiled. tests/guides/ follows the guides.
"""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import timm
import typer

from normopt.cli import app
from normopt.conversion.recipe import Recipe
from normopt.gate.baseline import Baseline
from normopt.gate.zoo import read_zoo
from normopt.targets.tpu import audit

ROOT = Path(__file__).parents[1]
PAGES = {str(path.relative_to(ROOT)): path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))}

# What the examples take for granted.
GIVEN = """
from dataclasses import dataclass
import onnxruntime, torch, normopt
import torch.nn.functional as F
from torch import nn
from normopt.graph.recording import Recording
from normopt.models.loading import load_model
from normopt.passes.base import Pass, Plan

model, x = load_model("sample:tiny_nfnet").module, torch.randn(2, 3, 32, 32)
mean, var, weight, bias = torch.rand(4, 3)
shortcut, batches = torch.randn_like(x), [(x, torch.tensor([0, 1]))]
"""
SAVED = "normopt.convert(model, (x,), 'tpu', audit=False).save({!r}, {!r})\n"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.MULTILINE | re.DOTALL)


def pages_with(language, wanted=lambda block: True):
    return [page for page in PAGES if "guides/" not in page and any(map(wanted, blocks(page, language)))]


@pytest.mark.parametrize("page", pages_with("sh"))
def test_commands(page, cli):
    lines = [shlex.split(line, comments=True) for block in blocks(page, "sh") for line in block.splitlines()]
    commands, group = [words[1:] for words in lines if words[:1] == ["normopt"]], typer.main.get_command(app)
    converted = False
    for name, *arguments in commands:
        group.commands[name].make_context(name, list(arguments))
        if any(word.startswith("sample:") for word in arguments) or (converted and not arguments):
            cli([name, *arguments])
            converted |= name == "convert"
    makefiles = "".join(path.read_text() for path in (ROOT / "Makefile", *ROOT.glob("*.mk")))
    for words in lines:
        if words[:1] == ["make"]:
            targets = [word for word in words[1:] if not word.startswith("-") and "=" not in word]
            assert targets and all(re.search(rf"^{target}:", makefiles, re.MULTILINE) for target in targets)


def needs_xla(block):
    return "torch_xla" in block


@pytest.mark.parametrize("page", pages_with("python", lambda block: not needs_xla(block)))
def test_python(page, monkeypatch, tmp_path):
    create_model = timm.create_model

    def tiny(name, pretrained=False, **options):
        assert timm.is_model(name)
        return create_model("test_resnet", **options)

    monkeypatch.setattr(timm, "create_model", tiny)
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "builtins"}
    exec(GIVEN + SAVED.format("out", ["onnx", "pt2", "torchscript"]) * (page == "docs/exports.md"), scope)
    for block in blocks(page, "python"):
        program = compile(block, page, "exec")
        if not re.search("torch_xla|cuda|triton|jax", block):  # formats/jax/test_format.py runs the last kind
            exec(program, scope)


@pytest.mark.skipif(bool(audit.missing()), reason=str(audit.missing()))
def test_python_on_xla(tmp_path):
    examples = [block for page in PAGES for block in blocks(page, "python") if needs_xla(block)]
    assert len(examples) >= 2
    program = GIVEN.replace("tiny_nfnet", "tiny_bit")  # half as much to compile
    program += SAVED.format("converted/nfnet_f0-tpu", [])
    examples.sort(key=lambda block: "backward" not in block)  # it must work where nothing has used XLA yet
    program += "".join(f"original = model\n{block}\nmodel = original\n" for block in examples)
    environment = {**os.environ, "PJRT_DEVICE": "CPU", "TPU_SKIP_MDS_QUERY": "1"}
    subprocess.run([sys.executable, "-P", "-c", program], cwd=tmp_path, env=environment, check=True)


@pytest.mark.parametrize("page", pages_with("toml"))
def test_toml(page, tmp_path):
    for block in blocks(page, "toml"):
        table, path = tomllib.loads(block), tmp_path / "example.toml"
        for name in re.findall(r'"([\w/]+/[\w.]+)', block):  # the files that it names
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).touch()
        path.write_text(f"version = 1\n{block}")
        if "passes" in table:
            assert len(Recipe.from_table(table, "example", page).passes) == len(table["passes"])
        elif "entry" in table:
            assert Baseline.read(path).entries.keys() == table["entry"].keys()
        else:
            assert len(read_zoo(path).entries) >= len(table["model"])


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        path = PAGES[page].parent / target if target else PAGES[page]
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]

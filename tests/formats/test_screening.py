"""A file from elsewhere must not run code. Each trap here would only create a marker file."""

import io
import json
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import normopt
from normopt import CheckFailed
from normopt.formats import FORMATS


class Trap:
    def __reduce__(self):
        return open, ("ran", "w")


def pickled_trap():
    buffer = io.BytesIO()
    torch.save(Trap(), buffer)
    return buffer.getvalue()


CODE = "open('ran', 'w')"
PT2_TRAPS = {
    "sample inputs": ("sample_inputs/model.pt", lambda data: pickled_trap()),
    "pickled weight": ("weights_config.json", lambda data: data.replace(b'"use_pickle": false', b'"use_pickle": true')),
    "size expression": (
        "model.json",
        lambda data: data.replace(b'"expr_str": "', f'"expr_str": "{CODE} and '.encode()),
    ),
    "guard": ("model.json", lambda data: json.dumps(json.loads(data) | {"guards_code": [CODE]}).encode()),
    "operator": ("model.json", lambda data: data.replace(b"torch.ops.aten.linear.default", b"torch.save")),
    "container": ("model.json", lambda data: data.replace(b"builtins.dict", b"collections.defaultdict")),
    "name": ("model.json", lambda data: data.replace(b'_names": ["input"]', f'_names": ["x={CODE}"]'.encode())),
}


@pytest.fixture(scope="module")
def archive():
    program = torch.export.export(nn.Linear(2, 2), (torch.ones(2, 2),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    with zipfile.ZipFile(buffer) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def load_pt2(folder, entries):
    with zipfile.ZipFile(folder / "model.pt2", "w") as written:
        for name, data in entries.items():
            written.writestr(name, data)
    return FORMATS["pt2"].load(folder / "model.pt2")


@pytest.fixture(autouse=True)
def _no_trap_fires(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("trap", PT2_TRAPS)
def test_pt2(tmp_path, archive, trap):
    assert load_pt2(tmp_path, archive)(torch.ones(3, 2)).shape == (3, 2)
    suffix, change = PT2_TRAPS[trap]
    with pytest.raises(CheckFailed, match="could run code"):
        load_pt2(tmp_path, {name: change(data) if name.endswith(suffix) else data for name, data in archive.items()})


def test_pt2_with_a_compiled_library(tmp_path, archive):
    root = next(iter(archive)).partition("/")[0]
    with pytest.raises(CheckFailed, match="aotinductor"):
        load_pt2(tmp_path, archive | {f"{root}/data/aotinductor/model/model.so": b""})


class Saves(nn.Module):
    def forward(self, x):
        torch.save(x, "ran")
        return x


def test_torchscript_that_writes_a_file(tmp_path):
    torch.jit.script(Saves()).save(tmp_path / "model.pt")
    with pytest.raises(CheckFailed, match="save"):
        FORMATS["torchscript"].load(tmp_path / "model.pt")


def test_stablehlo_with_a_pickled_array(tmp_path):
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data/weight.npy", np.array([Trap()]))
    with pytest.raises(CheckFailed, match="weight"):
        FORMATS["stablehlo"].load(tmp_path)


class Harmless(nn.Module):
    """With names that are also those of operators."""

    def __init__(self):
        super().__init__()
        self.ops = nn.ModuleDict({"depth (m)": nn.Linear(2, 2)})

    def save(self, x):
        return x + x.new_ones(x.shape[0] << 1).sum()

    def forward(self, x):
        for layer in self.ops.values():
            x = layer(x)
        return {"it's ops.save(x)": self.save(x)}


class SavesInABranch(Harmless):
    def forward(self, x):
        if x.dim() > 1:
            torch.save(x, "ran")
        return x


def test_a_name_alone_is_not_suspect(tmp_path):
    model, x = Harmless().eval(), torch.ones(3, 2)
    torch.jit.script(model).save(tmp_path / "model.pt")
    torch.testing.assert_close(FORMATS["torchscript"].load(tmp_path / "model.pt")(x), model(x))
    normopt.convert(model, (x[:2],), "onnx").save(tmp_path / "out", formats=["pt2"], dynamic=["batch"])
    torch.testing.assert_close(FORMATS["pt2"].load(tmp_path / "out/model.pt2")(x), model(x))
    torch.jit.script(SavesInABranch()).save(tmp_path / "model.pt")
    with pytest.raises(CheckFailed, match="aten::save"):
        FORMATS["torchscript"].load(tmp_path / "model.pt")

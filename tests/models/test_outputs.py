"""--keep-output."""

import copy
import json
import pickle
from collections import namedtuple
from pathlib import Path

import onnx
import pytest
import torch
from replay.planning import plans_of
from torch import nn
from toys import BN, chain, conv, images, needs_kernels, operators, randomise

import normopt
from normopt import trees
from normopt.gate import job
from normopt.gate.zoo import read_zoo
from normopt.guards.entries import guards_in
from normopt.models.outputs import select


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.fc = conv(), BN(8), nn.Linear(8, 4)
        self.aux = chain(conv(8, 5), BN(5), nn.ReLU(inplace=True))
        self.gain = 2.0
        randomise(self)

    def forward(self, x):
        y = torch.relu(self.norm(self.conv(x)))
        return {"aux": self.aux(y).cumsum(1), "logits": self.fc(y.mean((2, 3))) * self.gain, "maps": (y, y + 1)}

    def first(self, x):
        return next(iter(self(x).values()))

    def features(self, x):
        return self.norm(self.conv(x))


def logits_of(model):
    return lambda x: {"logits": model(x)["logits"]}


Pair = namedtuple("Pair", "logits aux")
A, B, C = torch.arange(3).unbind()


@pytest.mark.parametrize(
    ("output", "names", "kept"),
    [
        ((A, [B, C]), ["0"], A),
        ((A, [B, C]), ["output.1"], [B, C]),
        ((A, B, C), ["2", "output.0"], (A, C)),
        ({"a": A, "b": {"c": B, "d": C}}, ["b.d"], {"b": {"d": C}}),
        (Pair(A, B), ["logits"], Pair(A, None)),
        (Pair(A, B), ["output.1"], Pair(None, B)),
        ([{"boxes": A, "masks": B}], ["boxes"], [{"boxes": A}]),
        ([{"boxes": A, "masks": B}] * 2, ["boxes"], [{"boxes": A}] * 2),
        (A, ["output"], A),
    ],
)
def test_what_is_left(output, names, kept):
    found = select(output, tuple(names))
    assert type(found) is type(kept) and found == kept


def test_it_survives_copies_pickles_and_bundles(tmp_path):
    model, x = TwoHeads(), images()
    result = normopt.convert(model, (x,), keep_outputs=["logits"])
    assert isinstance(result.model, TwoHeads) and len(model(x)) == 3 and result.report.calls_after["batch_norm"] == 0
    folder = result.save(tmp_path / "out", ["onnx", "pt2", "torchscript"])
    assert normopt.verify_bundle(folder, TwoHeads).passed
    again = normopt.convert(result.model, (x,), "onnx").model
    others = copy.deepcopy(result.model), pickle.loads(pickle.dumps(result.model)), normopt.load(folder, TwoHeads)
    for module in (result.model, again, *others):
        for _ in range(4):  # the later calls are replayed
            torch.testing.assert_close(module(x), logits_of(model)(x))

    graph = onnx.load(folder / "model.onnx").graph
    assert [y.name for y in graph.output] == ["output.logits"]
    assert [node.op_type for node in graph.node if node.op_type in ("Conv", "CumSum")] == ["Conv"]
    assert str(torch.export.load(folder / "model.pt2").graph).count("aten.conv2d") == 1
    assert str(torch.jit.load(folder / "model.torchscript.pt").inlined_graph).count("aten::_conv") == 1
    for name in ("model.onnx", "model.pt2", "model.torchscript.pt"):
        assert normopt.verify(model, folder / name, (x,)).passed


@needs_kernels
def test_a_replayed_call_leaves_the_others_out():
    x = images()
    module = normopt.convert(TwoHeads(), (x,), keep_outputs="logits").model
    whole = normopt.convert(TwoHeads(), (x,)).model
    kinds = [plans_of(guards_in(m)[0].replayer)[0].program.kinds for m in (whole, module)]
    assert len(kinds[1]) < len(kinds[0]) and not operators(module, x) & {"aten::cumsum", "aten::convolution"}


def test_the_result_still_follows_its_settings_and_weights(tmp_path):
    model, x = TwoHeads(), images()
    result = normopt.convert(model, (x,), keep_outputs=["logits"])
    with torch.no_grad():
        for _ in range(4):
            result.model(x)
        result.model.gain = model.gain = 3.0
        torch.testing.assert_close(result.model(x), logits_of(model)(x))
        for changed in (model, result.model):
            changed.fc.bias.add_(1)
    loaded = normopt.load(result.save(tmp_path / "out", []), model)
    torch.testing.assert_close(loaded(x), logits_of(model)(x))


def test_the_others_are_not_judged():
    model = TwoHeads()
    model.aux[1].running_var.fill_(-1)
    with pytest.raises(normopt.CheckFailed, match="NaN"):
        normopt.convert(model, (images(),), "onnx")
    assert normopt.convert(model, (images(),), "onnx", keep_outputs=["logits", "maps.1"]).report.passed


def test_a_method_that_would_get_another_output_refuses():
    model, x = TwoHeads(), images()
    module = normopt.convert(model, (x,), "onnx", keep_outputs=["logits"]).model
    torch.testing.assert_close(module.features(x), model.features(x))
    with pytest.raises(normopt.InputError, match=r"TwoHeads\.first calls forward"):
        module.first(x)


class Mirrored(TwoHeads):
    def forward(self, x, mirror=True):
        return (self.forward(x.flip(3), False)[0], x) if mirror else (x + 1, x * 2)


def test_a_forward_that_calls_itself_is_refused():
    with pytest.raises(normopt.InputError, match="calls itself"):
        normopt.convert(Mirrored(), (images(),), "onnx", keep_outputs=[0])


class Branching(nn.Module):
    def forward(self, x):
        if x.max() > 10:
            x = x / 255
        return x + 1, x * 2


def test_a_file_that_is_compiled_from_the_source(tmp_path):
    result = normopt.convert(Branching(), (x := images(),), "onnx", keep_outputs=[1])
    result.save(tmp_path / "out", ["torchscript", "onnx"])
    torch.testing.assert_close(torch.jit.load(tmp_path / "out/model.torchscript.pt")(x * 255), x * 2)


@pytest.mark.parametrize("options", [{"precision": "int8", "min_snr": 10}, {"train": True}], ids=["int8", "train"])
def test_with_other_options(tmp_path, options):
    data = {"calibration": [images(8)]} if "precision" in options else {}
    result = normopt.convert(TwoHeads(), (images(),), keep_outputs=["logits"], **options, **data)
    folder = result.save(tmp_path / "out", ["onnx"])
    assert list(normopt.load(folder, TwoHeads)(images())) == ["logits"]


def test_a_child_as_the_method():
    model, x = nn.ModuleDict({"encoder": TwoHeads()}).eval(), images()
    module = normopt.convert(model, (x,), "onnx", method="encoder", keep_outputs=["maps.0"]).model
    torch.testing.assert_close(trees.tensors(module.encoder(x)), [model.encoder(x)["maps"][0]])


def test_a_library_model_opens_without_its_code(cli):
    line = "convert test_resnet --random-weights --model-arg features_only=true --input-shape 2,3,32,32 -o out -t onnx"
    assert "Did you mean 'output.4'" in cli(f"{line} --keep-output output.44", 2).stderr
    report = json.loads(cli(f"{line} --keep-output 1 --keep-output output.3 --json").stdout)
    assert report["source"] == "timm" and len(report["files"][0]["outputs"]) == 2
    assert [y.shape[-1] for y in normopt.load("out")(images(size=32))] == [8, 2]
    cli("verify out")
    cli("verify out/model.onnx --model test_resnet --random-weights --model-arg features_only=true")


def test_a_zoo_takes_the_options(tmp_path):

    Path(tmp_path, "zoo.toml").write_text(
        '[[model]]\nname = "test_resnet"\nrandom_weights = true\nmodel_args = { features_only = true }\nformats = []\n'
        'input_shapes = [2, 3, 32, 32]\nkeep_outputs = ["output.2"]\nmean = [0.1, 0.2, 0.3]\nstd = 0.5\n'
    )
    [entry] = read_zoo(tmp_path / "zoo.toml").entries
    assert "--keep-output output.2 --mean 0.1,0.2,0.3 --std 0.5" in entry.command()
    assert not job.check(entry, tmp_path).failures
    manifest = json.loads((tmp_path / "bundle/manifest.json").read_text())
    assert manifest["keep_outputs"] == ["output.2"] and manifest["preprocessing"]["std"] == [0.5] * 3

"""Tuning, on made-up timings."""

import json

import pytest
import torch
from toys import assert_same, images, needs_kernels, sample

import normopt
from normopt.conversion import tuning
from normopt.host.timing import Timing
from normopt.layers.packed import PackedConv2d
from normopt.ops.onednn import OneDnnConvolver, onednn_works

REAL_CLOCK = tuning.measure

pytestmark = needs_kernels


def clock(monkeypatch, seconds, spread=0.0):
    monkeypatch.setattr(
        tuning, "measure", lambda models, _: {k: Timing(seconds(m), spread, 5) for k, m in models.items()}
    )


def packed(model):
    return [module for module in model.modules() if isinstance(module, PackedConv2d)]


def names(result):
    return [step["name"] for step in result.report.recipe["passes"]]


def test_a_choice_that_clearly_loses_is_dropped_and_stays_dropped(monkeypatch, tmp_path):
    clock(monkeypatch, lambda model: 0.02 if packed(model) else 0.01)
    model, x = sample("resnet"), images(size=32)
    result = normopt.convert(model, (x,))
    assert result.report.speed.changes == ["dropped prepack-convs"]
    assert "prepack-convs" not in names(result) and "channels-last" in names(result) and not packed(result.model)
    assert_same(model, result.model, x)
    assert not packed(normopt.load(result.save(tmp_path / "out", []), model))


def test_a_loss_within_the_noise_changes_nothing(monkeypatch):
    clock(monkeypatch, lambda model: 0.012 if packed(model) else 0.01, spread=0.3)
    result = normopt.convert(sample("resnet"), (images(size=32),))
    assert not result.report.speed.changes and packed(result.model)
    assert result.report.speed.speedup == pytest.approx(1 / 1.2)


@pytest.mark.skipif(not onednn_works(), reason="this torch has no oneDNN")
def test_the_faster_engine_is_recorded(monkeypatch):
    def on_onednn(model):
        return any(isinstance(module._convolver, OneDnnConvolver) for module in packed(model))

    model, x = sample("resnet"), images(size=32)
    default = on_onednn(normopt.convert(model, (x,), tune=False).model)
    clock(monkeypatch, lambda model: 0.01 if packed(model) and on_onednn(model) != default else 0.02)
    result = normopt.convert(model, (x,))
    assert on_onednn(result.model) != default
    assert result.report.recipe["passes"][names(result).index("prepack-convs")]["engine"] != "auto"


def test_no_tune_times_nothing(cli, monkeypatch):
    monkeypatch.setattr(tuning, "measure", None)
    assert json.loads(cli("convert sample:tiny_bit --no-tune --format torchscript --json").stdout)["speed"] is None


def test_the_real_clock_leaves_the_input_alone():
    x = torch.randn(4)
    before = x.clone()
    assert REAL_CLOCK({"relu": torch.nn.ReLU(inplace=True)}, (x,))["relu"].rounds >= 5
    assert torch.equal(x, before)

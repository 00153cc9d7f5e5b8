"""Tuning, on made-up timings."""

import json

import pytest
import torch
from toys import assert_same, images, needs_kernels, sample

import normopt
from normopt.conversion import tuning
from normopt.guards.entries import guards_in
from normopt.host.timing import Timing

REAL_CLOCK = tuning.measure

pytestmark = needs_kernels


def clock(monkeypatch, seconds, spread=0.0):
    monkeypatch.setattr(
        tuning, "measure", lambda models, _: {k: Timing(seconds(m), spread, 5) for k, m in models.items()}
    )


def is_on_trial(model):
    """Whether it is being timed with its calls replayed."""
    return "forward" in vars(model)


def compiled(model):
    return any(guard.replayer for guard in guards_in(model))


def names(result):
    return [step["name"] for step in result.report.recipe["passes"]]


def test_a_choice_that_clearly_loses_is_dropped_and_stays_dropped(monkeypatch, tmp_path):
    clock(monkeypatch, lambda model: 0.02 if is_on_trial(model) else 0.01)
    model, x = sample("resnet"), images(size=32)
    result = normopt.convert(model, (x,))
    assert result.report.speed.changes == ["dropped compile"]
    assert "compile" not in names(result) and "fold-bn" in names(result) and not compiled(result.model)
    assert_same(model, result.model, x)
    assert not compiled(normopt.load(result.save(tmp_path / "out", []), model))


def test_a_loss_within_the_noise_changes_nothing(monkeypatch):
    clock(monkeypatch, lambda model: 0.012 if is_on_trial(model) else 0.01, spread=0.3)
    result = normopt.convert(sample("resnet"), (images(size=32),))
    assert not result.report.speed.changes and compiled(result.model)
    assert result.report.speed.speedup == pytest.approx(1 / 1.2)


def test_no_tune_times_nothing(cli, monkeypatch):
    monkeypatch.setattr(tuning, "measure", None)
    assert json.loads(cli("convert sample:tiny_bit --no-tune --format torchscript --json").stdout)["speed"] is None


def test_the_real_clock_leaves_the_input_alone():
    x = torch.randn(4)
    before = x.clone()
    assert REAL_CLOCK({"relu": torch.nn.ReLU(inplace=True)}, (x,))["relu"].rounds >= 5
    assert torch.equal(x, before)

"""Tuning, on made-up timings."""

import json
from pathlib import Path

import pytest
import torch
from toys import BN, assert_same, chain, conv, images, needs_kernels, net, sample

import normopt
from normopt.conversion import tuning
from normopt.guards.entries import guards_in
from normopt.host.timing import Timing
from normopt.replay.cpu import CpuProgram

REAL_CLOCK = tuning.measure

pytestmark = needs_kernels


def clock(monkeypatch, seconds, quickest=None):
    def measure(models, _):
        return {name: Timing(seconds(x), 0.0, 5, (quickest or seconds)(x)) for name, x in models.items()}

    monkeypatch.setattr(tuning, "measure", measure)


def compiled(model):
    return any(guard.replayer for guard in guards_in(model))


def names(result):
    return [step["name"] for step in result.report.recipe["passes"]]


def test_a_choice_that_clearly_loses_is_dropped_and_stays_dropped(monkeypatch, tmp_path):
    clock(monkeypatch, lambda model: 0.02 if compiled(model) else 0.01)
    model, x = sample("resnet"), images(size=32)
    result = normopt.convert(model, (x,))
    assert result.report.speed.changes == ["dropped compile"]
    assert "compile" not in names(result) and "fold-bn" in names(result) and not compiled(result.model)
    assert_same(model, result.model, x)
    assert not compiled(normopt.load(result.save(tmp_path / "out", []), model))


def has_norms(model):
    return any(isinstance(layer, torch.nn.BatchNorm2d) for layer in model.modules())


def test_programs_that_beat_the_original_but_not_the_folded_layers_are_dropped(monkeypatch):
    clock(monkeypatch, lambda model: 0.012 if has_norms(model) else 0.011 if compiled(model) else 0.008)
    speed = normopt.convert(sample("resnet"), (images(size=32),)).report.speed
    assert speed.changes == ["dropped compile"] and speed.speedup == pytest.approx(1.5)


def test_a_module_whose_guards_cost_more_than_it_gains_gives_way_to_the_original(monkeypatch, cli):
    clock(monkeypatch, lambda model: 2e-5 if guards_in(model) else 1e-5)
    said = " ".join(cli("convert sample:tiny_resnet -o out").stdout.split())
    assert "ran at 0.50x the original's speed" in said and "dropped fold-bn, compile" in said
    report = json.loads(Path("out/report.json").read_text())
    assert report["speed"]["speedup"] == 1 and "the original's layers" in Path("out/report.html").read_text().replace(
        "&#x27;", "'"
    )
    module = normopt.load("out")
    assert has_norms(module) and not guards_in(module)
    assert_same(sample("resnet"), module, images(size=32))
    cli("verify out")


def test_the_users_own_recipe_is_kept_and_the_loss_is_told(monkeypatch):
    clock(monkeypatch, lambda model: 0.02 if guards_in(model) else 0.01)
    result = normopt.convert(sample("resnet"), (images(size=32),), recipe="cpu")
    assert not has_norms(result.model) and "slower than the original" in " ".join(result.report.notices)


def test_a_slow_median_changes_nothing_if_one_round_shows_the_gain(monkeypatch):
    clock(
        monkeypatch, lambda model: 0.012 if compiled(model) else 0.01, lambda model: 0.004 if compiled(model) else 0.009
    )
    result = normopt.convert(sample("resnet"), (images(size=32),))
    assert not result.report.speed.changes and compiled(result.model)
    assert result.report.speed.speedup == pytest.approx(1 / 1.2) and "too noisy" in " ".join(result.report.notices)


def test_a_slow_spell_changes_nothing(monkeypatch):
    spell = iter([0.03] * 4)  # two timings
    clock(monkeypatch, lambda model: next(spell, 0.004) if compiled(model) else 0.01)
    result = normopt.convert(sample("resnet"), (images(size=32),))
    assert compiled(result.model) and result.report.speed.speedup == pytest.approx(2.5)


def test_the_module_that_is_timed_is_the_result_with_its_one_program(monkeypatch):
    timed, programs, make = [], [], CpuProgram.__init__
    clock(monkeypatch, lambda model: timed.append(model) or (0.004 if compiled(model) else 0.01))
    monkeypatch.setattr(CpuProgram, "__init__", lambda *args: programs.append(make(*args)))
    assert normopt.convert(sample("resnet"), (images(size=32),)).model in timed
    assert len(programs) == 1


def test_timing_leaves_nothing_in_a_model_that_remembers(monkeypatch):
    def forward(self, x):
        self.first = x.mean() if self.first is None else self.first
        return self.body(x - self.first)

    def measure(models, inputs):
        REAL_CLOCK(models, inputs)
        return dict.fromkeys(models, Timing(0.01, 0.0, 5))

    monkeypatch.setattr(tuning, "measure", measure)
    model = net(forward, body=chain(conv(), BN(8)), first=None)
    assert_same(model, normopt.convert(model, (images(),)).model, images() + 3)


def test_an_optional_pass_is_timed_before_a_lower_precision(monkeypatch):
    clock(monkeypatch, lambda model: 0.02 if "forward" in vars(model) else 0.01)
    result = normopt.convert(chain(conv(), BN(8), conv(8, 8)), (images(),), precision="fp16")
    assert result.report.speed.changes == ["dropped compile"] and not compiled(result.model)


def test_no_tune_times_nothing(cli, monkeypatch):
    monkeypatch.setattr(tuning, "measure", None)
    assert json.loads(cli("convert sample:tiny_bit --no-tune --format torchscript --json").stdout)["speed"] is None


def test_the_real_clock_leaves_the_input_alone():
    x = torch.randn(4)
    before = x.clone()
    assert REAL_CLOCK({"relu": torch.nn.ReLU(inplace=True)}, (x,))["relu"].rounds >= 5
    assert torch.equal(x, before)

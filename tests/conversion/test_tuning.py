"""Tuning, on made-up timings."""

import copy
import json
import random
from pathlib import Path

import pytest
import torch
from torch import nn
from toys import BN, assert_same, chain, conv, images, needs_kernels, net, sample

import normopt
from normopt.conversion import tuning
from normopt.conversion.training_step import TrainingStep
from normopt.guards.entries import guards_in
from normopt.host.timing import Timing
from normopt.layers.layout import has_channels_last_strides
from normopt.layers.training_norm import KernelBatchNorm2d
from normopt.ops import backend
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


def test_giving_way_still_names_what_held_the_passes_back(monkeypatch, cli):
    monkeypatch.setattr(backend, "_default_kernels", None)
    monkeypatch.setattr(backend._choice, "kernels", None)
    clock(monkeypatch, lambda model: 2e-5 if guards_in(model) else 1e-5)
    said = " ".join(cli("convert sample:tiny_resnet -o out").stdout.split())
    assert "ran at 0.50x the original's speed" in said and "kernels are not built" in said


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


def has_kernel_norms(model):
    return any(isinstance(layer, KernelBatchNorm2d) for layer in model.modules())


def is_channels_last(model):
    return any(map(has_channels_last_strides, model.parameters()))


def block():
    return chain(conv(), BN(8), nn.ReLU(), conv(8, 8))


def test_training_drops_only_the_pass_that_loses(monkeypatch, tmp_path):
    clock(monkeypatch, lambda step: 0.1 + 0.01 * has_kernel_norms(step) - 0.03 * is_channels_last(step))
    result = normopt.convert(model := block(), (images(),), train=True)
    speed = result.report.speed
    assert speed.changes == ["dropped training-norms"] and speed.speedup == pytest.approx(1 / 0.7)
    assert speed.text().startswith("1.43x the original's training step (100.0 ms -> 70.0 ms, batch 2")
    for module in (result.model, normopt.load(result.save(tmp_path / "out", []), model)):
        assert is_channels_last(module) and not has_kernel_norms(module)


def test_training_keeps_passes_that_gain_only_together(monkeypatch):
    seconds = {(False, False): 0.1, (True, False): 0.12, (False, True): 0.13, (True, True): 0.08}
    clock(monkeypatch, lambda step: seconds[has_kernel_norms(step), is_channels_last(step)])
    speed = normopt.convert(block(), (images(),), train=True).report.speed
    assert not speed.changes and speed.speedup == pytest.approx(1.25)


def test_a_training_step_that_loses_however_it_is_converted_gives_way_to_the_original(monkeypatch):
    clock(monkeypatch, lambda step: 0.2 if has_kernel_norms(step) or is_channels_last(step) else 0.1)
    result = normopt.convert(block().train(), (images(),), train=True)
    assert "training step ran at 0.50x" in result.report.shortfall.headline and result.report.speed.speedup == 1
    assert result.model.training and not (has_kernel_norms(result.model) or is_channels_last(result.model))


def test_a_slow_step_that_gains_is_timed_once(monkeypatch):
    timed = []
    clock(monkeypatch, lambda step: timed.append(step) or 3 - 0.6 * has_kernel_norms(step), lambda step: 0)
    assert normopt.convert(block(), (images(),), train=True).report.speed.speedup == pytest.approx(1.25)
    assert len(timed) == 2


def calling_once(monkeypatch):
    """The real timer's calls, without its clock."""

    def time_interleaved(calls, **_):
        return {name: call() or Timing(0.01, 0.0, 5) for name, call in calls.items()}

    monkeypatch.setattr(tuning, "measure", REAL_CLOCK)
    monkeypatch.setattr(tuning, "time_interleaved", time_interleaved)


def test_timing_a_step_leaves_no_trace(monkeypatch):
    def forward(self, x, *, gain):
        y = self.drop(self.body(x.mul_(gain))) * (1 + self.training * random.random() * 0)
        return {"maps": (y, y.argmax(1)), "pooled": self.head(y.mean((2, 3)))}

    calling_once(monkeypatch)
    model = net(forward, body=block(), drop=nn.Dropout(), head=nn.BatchNorm1d(8)).train()
    model.body[0].requires_grad_(False)
    state, x = copy.deepcopy(model.state_dict()), images(batch=1)
    given, generator = x.clone(), torch.get_rng_state()
    results = {}
    for tune in (False, True):
        random.seed(1)
        with torch.inference_mode():
            results[tune] = normopt.convert(model, (x,), train=True, kwargs={"gain": 2}, tune=tune), random.random()
    assert results[False][0].report.speed is None and results[False][1] == results[True][1]
    result = results[True][0]
    assert result.report.speed.training and result.report.speed.batch_size == 2  # for the head
    assert torch.equal(x, given) and torch.equal(generator, torch.get_rng_state())
    for module in (model, result.model):
        torch.testing.assert_close(module.state_dict(), state, rtol=0, atol=0, check_stride=False)
        assert all(weight.grad is None for weight in module.parameters())


@pytest.mark.parametrize("frozen", [False, True])
def test_a_step_is_forward_in_training_mode_and_backward(frozen):
    passed = []

    class Spy(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, gradient):
            passed.append(len(gradient))
            return gradient

    model = net(lambda self, x: self.norm(Spy.apply(self.conv(x.relu_()))), conv=conv(), norm=BN(8))
    step = TrainingStep(model.requires_grad_(not frozen))
    with torch.no_grad():
        step((images(batch=5),))
    assert passed == [5] and step.model.norm.num_batches_tracked == 1 and model.norm.num_batches_tracked == 0


def test_a_step_that_fails_at_the_examples_size_is_told_or_refused(monkeypatch):
    def forward(self, x):
        if self.training and len(x) > 3:
            raise MemoryError("too many") if self.is_full else ValueError("too many")
        return self.body(x)

    calling_once(monkeypatch)
    for is_full in (False, True):
        report = normopt.convert(net(forward, body=block(), is_full=is_full), (images(4),), train=True).report
        assert report.speed is None and "so it is not tuned" in report.notices[-1] and report.changed

    def seconds(step):
        return 1 / (not has_kernel_norms(step))

    clock(monkeypatch, seconds)
    with pytest.raises(normopt.CheckFailed, match="fails where the original does not"):
        normopt.convert(block(), (images(),), train=True)

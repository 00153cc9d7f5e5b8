"""`convert` with a precision, as far as the module."""

import copy
import pickle
import re

import pytest
import torch
from precision.rounded import classifier, fragile, narrow, narrow_paths, photos, snr
from replay.planning import plans_of
from torch import nn
from torchvision.ops import SqueezeExcitation
from toys import BN, chain, conv, needs_kernels, net

import normopt
from normopt.conversion import tuning
from normopt.host.timing import Timing
from normopt.ops import seals


@pytest.fixture(scope="module")
def int8():
    torch.manual_seed(0)
    model = classifier()
    return model, narrow(model)


def test_int8_keeps_its_budget_on_other_data_and_reports_the_truth(int8):
    model, result = int8
    (found,), precision = result.report.inputs, result.report.precision
    assert narrow_paths(result.model)[:3] == ["stem.0", "block.0", "block.3"] and not narrow_paths(model)
    for layer in precision.layers:
        assert layer.precision == getattr(result.model.get_submodule(layer.module), "precision", "float32")
    assert found.count == 12 and precision.calibrated_on == 36 and found.centred_snr_db > 20
    ((_, (judged,)),) = result._conversion.data.judged.batches(12, False, "Reading")
    assert found.snr_db == pytest.approx(snr(model, result.model, judged), abs=0.5) and found.snr_db < 60
    assert snr(model, result.model) > 30  # of other photos, a few exceed the calibrated ranges
    assert all(20 < layer.snr_db < 100 for layer in precision.layers)
    assert precision.gains[0].bytes < precision.gains[0].float32_bytes / 3


def test_the_module_is_an_ordinary_one(int8):
    (model, result), x = int8, photos(3, seed=5)
    first = result.model(x)
    for module in (result.model, copy.deepcopy(result.model), pickle.loads(pickle.dumps(result.model))):
        for _ in range(4):  # the later calls are replayed
            torch.testing.assert_close(module(x), first, rtol=0, atol=0.02 * float(first.abs().max()))
    assert first.dtype == torch.float32 and 20 < snr(model, result.model, photos(5, size=14)) < 60
    assert result.model(x.index_fill(0, torch.tensor(0), torch.nan)).isnan().all(1).tolist() == [True, False, False]


def test_its_weights_can_be_sealed_again_while_the_result_is_kept():
    result = narrow(chain(conv(3, 16), nn.ReLU(), conv(16, 16)), exclude=["2"])
    result.model[2].weight.data_ptr()  # as an exporter does
    assert seals.seal(result.model[2].weight)


def test_other_weights_are_not_run_with_the_old_numbers(int8):
    module, other = copy.deepcopy(int8[1].model), classifier()
    other.block[0].weight.data.neg_()
    with pytest.raises(RuntimeError, match="Load it into the original"):
        module.load_state_dict(other.state_dict())


def test_it_is_not_converted_again(int8):
    with pytest.raises(normopt.InputError, match="Convert its original"):
        normopt.convert(nn.Sequential(int8[1].model), (photos(2),))


@needs_kernels
@pytest.mark.parametrize(("precision", "dtype"), [("int8", torch.uint8), ("bf16", torch.bfloat16)])
def test_activations_stay_narrow_through_a_residual_block(precision, dtype):
    def forward(self, x):
        x = self.stem(x)
        return self.head(self.block(x))

    block = net(lambda self, x: (self.b(self.a(x).relu()) + x).relu(), a=conv(16, 16), b=conv(16, 16))
    module = narrow(net(forward, stem=chain(conv(3, 16), nn.ReLU()), block=block, head=conv(16, 4)), precision).model
    (plan,) = plans_of(module.forward.guard.replayer)
    written = [text.rpartition(" ")[2] for text in plan.program.texts[:4]]
    assert written == [str(dtype).removeprefix("torch.")] * 3 + ["float32"]


def gated_by_linear_layers():
    def forward(self, x):
        return x * self.fc(x.mean((2, 3))).view(len(x), -1, 1, 1).expand_as(x)

    return net(forward, fc=chain(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16), nn.Sigmoid()))


@pytest.mark.parametrize("make", [lambda: SqueezeExcitation(16, 4), gated_by_linear_layers])
def test_layers_that_gate_a_feature_map_stay_float32_and_a_head_on_pooled_values_does_not(make):
    head = nn.AdaptiveAvgPool2d(1), conv(16, 32, 1), nn.ReLU(), nn.Flatten(), nn.Linear(32, 5)
    result = narrow(chain(conv(3, 16), make(), *head), "bf16")
    assert narrow_paths(result.model) == ["0", "3", "6"]
    [(reason, kept)] = result.report.precision.kept_by_reason().items()
    assert "pooled values" in reason and len(kept) == 2


def test_the_sensitive_layer_is_kept_and_no_other():
    result = narrow(model := fragile())
    assert result.report.precision.kept_by_reason() == {"the budget needs it": ["middle"]}
    assert narrow_paths(result.model) == ["first", "last"] and snr(model, result.model) > 20
    assert narrow_paths(narrow(model, min_snr=-20).model) == ["first", "middle", "last"]


def test_a_budget_out_of_reach_fails_and_names_one_that_passes():
    with pytest.raises(normopt.CheckFailed, match=r"misses the accuracy budget.*try --precision bf16") as failure:
        narrow(model := classifier(), min_snr=90)
    least = float(re.search(r"--min-snr (\d+) for \d+%, or --min-snr \d+ for 100%", str(failure.value))[1])
    assert not failure.value.report.passed and narrow(model, min_snr=least).report.inputs[0].snr_db >= least


def test_agreement_is_by_the_pixel_for_a_dense_output():
    result = narrow(model := fragile(), min_agreement=0.9)
    x = photos(32, seed=4)
    agreed = float((model(x).argmax(1) == result.model(x).argmax(1)).float().mean())
    assert agreed > 0.9 and result.report.inputs[0].top1_agreement == pytest.approx(agreed, abs=0.02)


@pytest.mark.parametrize(("precision", "least", "most"), [("bf16", 25, 45), ("fp16", 45, 80)])
def test_the_16_bit_floats_need_no_data_and_say_that_they_had_none(precision, least, most):
    result = narrow(model := classifier(), precision, calibration=None)
    assert len(narrow_paths(result.model)) == 4 and least < snr(model, result.model) < most
    assert "No data was given" in " ".join(result.report.notices) and result.report.inputs[0].top1_agreement is None


def test_fp16_leaves_what_would_overflow():
    def forward(self, x):
        return self.last(self.large(self.first(x).relu() * 1e6).relu() / 1e6)

    model = net(forward, first=conv(3, 8), large=conv(8, 8), last=conv(8, 8))
    result = narrow(model, "fp16", skip=["fold-scales"])
    ((reason, layers),) = result.report.precision.kept_by_reason().items()
    assert "overflow" in reason and layers == ["large"] and snr(model, result.model) > 50


def test_depthwise_layers_stay_float32_where_that_is_faster():
    model = chain(conv(3, 16), BN(16), nn.ReLU(), conv(16, 16, groups=16), BN(16), nn.ReLU(), conv(16, 8, 1))
    result = narrow(model)
    assert narrow_paths(result.model) == ["0", "6"] and "depthwise" in result.report.precision.layers[1].kept
    assert narrow_paths(narrow(model, target="onnx").model) == ["0", "3", "6"]


def test_outliers_after_a_layer_norm_cost_no_layer():
    model = chain(nn.Flatten(2), nn.Linear(144, 32), nn.LayerNorm(32), nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))
    with torch.no_grad():
        model[1].bias[3] = 400  # it dwarfs the others after the norm
        model[3].weight *= 100
        model[3].weight[:, 3] = 0
    result = narrow(model, min_snr=25)
    assert narrow_paths(result.model) == ["1", "3", "5"] and snr(model, result.model) > 25


def test_an_excluded_layer_stays_as_it_is():
    result = narrow(classifier(), exclude=["head"])
    assert "head" not in narrow_paths(result.model) and "exclu" in result.report.precision.layers[-1].kept


def test_without_instructions_it_is_right_and_says_that_there_is_no_gain(monkeypatch):
    monkeypatch.setenv("NORMOPT_WITHOUT", "amx_int8,vnni,byte_pairs,usdot,sdot")
    result = narrow(model := classifier())
    assert snr(model, result.model) > 20 and "no faster than in float32" in " ".join(result.report.notices)


@pytest.mark.parametrize(("seconds", "noted"), [(0.01, True), (0.004, False)])
def test_a_timing_without_gain_is_noted(seconds, noted, monkeypatch):
    def measure(models, inputs):
        return {name: Timing(seconds if narrow_paths(model) else 0.01, 0.0, 5) for name, model in models.items()}

    monkeypatch.setattr(tuning, "measure", measure)
    report = narrow(chain(conv(), nn.ReLU(), conv(8, 8)), tune=True).report
    assert report.precision.gains[0].speedup == report.speed.speedup == pytest.approx(0.01 / seconds)
    assert any("no faster than float32" in notice for notice in report.notices) == noted


def test_a_model_with_nothing_to_round_fails():
    with pytest.raises(normopt.CheckFailed, match="No convolution or linear layer can be int8"):
        narrow(chain(nn.GroupNorm(1, 3), nn.ReLU()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--precision int8", "noise is no substitute"),
        ("--calibration x.npy", "Add --precision int8"),
        ("--precision int8 --calibration missing", "there is no file or folder"),
        ("--precision int8 --calibration x.npy --format pt2", "pt2 format cannot hold --precision int8"),
        ("--precision bf16 --format onnx", "onnx format cannot hold --precision bf16"),
        ("--precision bf16 --target onnx", "takes --precision int8 or fp16"),
        ("--precision int8 --calibration x.npy --target cuda", "For int8, use --target cpu"),
        ("--precision bf16 --train", "cannot go with --train"),
        ("--precision bf16 --dtype float16", "for a float32 model"),
        ("--precision bf16 --min-agreement 0.9", "Add --inputs"),
    ],
)
def test_what_cannot_work_is_refused_before_the_work(cli, options, message):
    output = cli(f"convert sample:tiny_resnet {options}", 2).stderr
    assert message in " ".join(output.split()) and "Rewriting" not in output

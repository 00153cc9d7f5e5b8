"""The mixed-precision search of a module: bf16 before float32, by measured time."""

import logging
import re

import pytest
import torch
import torch.nn.functional as F
from precision.rounded import fragile, narrow, photos, snr
from torch import nn
from toys import chain, conv, needs_kernels, net

import normopt
from normopt.conversion import narrowing
from normopt.precision.costs import Times
from normopt.precision.spending import Search, Trial
from normopt.precision.work import Multiplications
from normopt.replay.cpu import CpuPlanner
from normopt.replay.profile import seconds_by_weight
from normopt.replay.trial import replaying
from normopt.targets.cpu import Cpu
from normopt.verification.accuracy import Accuracy
from normopt.verification.budget import Budget


def spiky():
    """One pixel sets the range of `middle`, and the result ignores it. That ruins int8, and not bf16."""

    def forward(self, x):
        y = self.first(x)
        y = y * (1 + 500 * F.pad(torch.ones_like(y[..., :1, :1]), [0, y.shape[3] - 1, 0, y.shape[2] - 1]))
        return self.last(self.middle(y)[..., 1:, 1:].relu())

    torch.manual_seed(0)
    return net(forward, first=conv(3, 16), middle=conv(16, 16, 1), last=conv(16, 16)).eval()


def precisions(result):
    reported = {layer.module: layer.precision for layer in result.report.precision.layers}
    assert reported == {path: getattr(result.model.get_submodule(path), "precision", "float32") for path in reported}
    return reported


@pytest.fixture
def has_bf16(monkeypatch):
    monkeypatch.setattr(Cpu, "falls_back_to_bf16", lambda self: True)


def test_a_layer_that_misses_int8_is_bf16_and_stays_so_in_a_bundle(has_bf16, tmp_path):
    result = narrow(model := spiky())
    assert precisions(result) == {"first": "int8", "middle": "bf16", "last": "int8"}
    assert "and 1 in bf16" in result.report.precision.gains[0].text() and snr(model, result.model) > 20
    loaded = normopt.load(result.save(tmp_path / "out", []), model)
    assert loaded.middle.precision == "bf16"
    torch.testing.assert_close(loaded(photos(2)), result.model(photos(2)), rtol=0, atol=0.02)


def test_it_is_float32_where_the_processor_lacks_bf16(monkeypatch):
    monkeypatch.setenv("NORMOPT_WITHOUT", "bf16,amx_bf16,bfdot")
    assert precisions(narrow(spiky()))["middle"] == "float32"


def test_a_layer_that_misses_bf16_too_is_float32_and_takes_no_other_with_it(has_bf16):
    assert precisions(narrow(fragile())) == {"first": "int8", "middle": "float32", "last": "int8"}


def test_bf16_is_passed_over_where_it_is_measured_to_be_no_faster(has_bf16, monkeypatch):
    monkeypatch.setattr(narrowing, "seconds_by_weight", lambda model, example, weights: dict.fromkeys(weights, 1e-3))
    assert precisions(narrow(spiky(), tune=True))["middle"] == "float32"


@pytest.mark.parametrize(("others", "kept"), [(1e-3, "float32"), (4e-3, "bf16")])
def test_a_layer_that_is_timed_as_slower_stays_float32_if_the_rest_gain(others, kept, monkeypatch):
    def seconds(model, example, weights):
        return {p: 3e-3 if w.dtype is torch.float32 else 4e-3 if p == "2" else others for p, w in weights.items()}

    monkeypatch.setattr(narrowing, "seconds_by_weight", seconds)
    result = narrow(chain(conv(3, 16), nn.ReLU(), conv(16, 16)), "bf16", tune=True)
    assert precisions(result) == {"0": "bf16", "2": kept}


def test_what_was_not_timed_is_estimated_on_the_scale_of_the_rest():
    times = Times.of({"a": 100, "b": 300}, {"float32": {"a": 2.0}})
    assert times.by_precision["float32"] == {"a": 2.0, "b": 6.0} and 0 < times.cost("b", "int8", "bf16") < 6


@needs_kernels
def test_each_layer_of_a_program_is_found_by_its_weight():
    model = chain(conv(3, 8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 144, 4)).eval().requires_grad_(False)
    weights = {"conv": model[0].weight, "linear": model[3].weight, "other": torch.ones(1)}
    with replaying(model, "forward", CpuPlanner), torch.no_grad():
        assert seconds_by_weight(model, (photos(2),), weights).keys() == {"conv", "linear"}


@pytest.mark.parametrize(("total", "kept"), [(2, set()), (5, set()), (20, {"cheap"}), (999, {"cheap", "dear"})])
def test_the_search_goes_beyond_the_budget_only_while_that_is_cheap(total, kept):
    noises, costs = {"cheap": 1e-3, "dear": 1e-3, "quiet": 1e-5}, {"cheap": 1, "dear": 50, "quiet": 50}

    def measure(kept):
        return Accuracy(
            "module", snr_db=-10 * torch.tensor(sum(noises[p] for p in noises.keys() - kept)).log10().item()
        )

    first = Trial(frozenset(), measure(frozenset()))
    search = Search(first, measure, noises, costs, lambda kept: True)
    assert search.improve(first, Budget(min_snr=20), 10, total, noises).kept == kept


def test_the_search_counts_its_trials(caplog):
    with caplog.at_level(logging.INFO, "normopt"):
        narrow(fragile())
    assert any(re.match(r"Searching: 0 of \d trials", message) for message in caplog.messages)


def test_the_share_counts_the_products_that_no_layer_makes():
    def forward(self, x):
        tokens = self.first(x).flatten(2).mT[:, None]
        return F.scaled_dot_product_attention(tokens, tokens, tokens)

    (gain,) = narrow(net(forward, first=conv(3, 16)).eval(), min_snr=10).report.precision.gains
    assert gain.share == pytest.approx(27 / (27 + 2 * 144))


@pytest.mark.parametrize(
    ("layer", "shape", "count"),
    [
        (nn.LSTM(5, 7, batch_first=True), (2, 3, 5), 6 * 4 * 7 * (5 + 7)),
        (nn.GRU(5, 7, batch_first=True), (2, 3, 5), 6 * 3 * 7 * (5 + 7)),
        (nn.ConvTranspose2d(4, 6, 2, 2), (1, 4, 3, 3), 9 * 4 * 6 * 4),
    ],
)
def test_multiplications(layer, shape, count):
    with torch.no_grad(), Multiplications() as tally:
        layer.eval()(torch.randn(shape))
    assert tally.count == count

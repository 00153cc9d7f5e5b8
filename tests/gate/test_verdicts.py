"""What passes and what fails, through the command line and real processes."""

import json
import shlex
from pathlib import Path

import gate_models
import pytest
import torch

from normopt.formats import FORMATS
from normopt.gate import job as checking
from normopt.gate.entry import Entry
from normopt.host.timing import Timing
from normopt.targets.tpu import audit


def kinds(entry):
    return [failure["kind"] for failure in entry["failures"]]


def message(entry):
    return " ".join(failure["message"] for failure in entry["failures"])


def test_the_least_zoo_passes_and_says_that_it_has_no_baseline(cli):
    Path("zoo.toml").write_text('[[model]]\nname = "sample:tiny_bit"\ntargets = ["cpu"]\n')
    result = cli("gate zoo.toml")
    assert "The gate passes: 1 passed" in result.stdout and "No baseline guards" in result.stdout
    outcome = json.loads(Path("gate-results/results.json").read_text())["entries"][0]["outcome"]
    assert set(outcome["errors"]) == {"module"} and outcome["rewrites"]["bake-weights"] == 9
    assert sorted(path.name for path in Path().iterdir()) == ["gate-results", "zoo.toml"]


def test_each_kind_of_failure_fails_its_own_entry(zoo, gate):
    zoo(
        "crashes",
        "exits",
        "hangs; timeout = 1",
        "hoards; memory_gb = 0.9; timeout = 600",
        "overflows",
        'unexportable; formats = ["pt2"]',
        "small; model_args.colour = 1",
        "counted; model_args.file = 'marks'",
    )
    entries = gate(status=1)
    assert {name: kinds(entry) for name, entry in entries.items()} == {
        "crashes": ["crash"],
        "exits": ["crash"],
        "hangs": ["timeout"],
        "hoards": ["memory"],
        "overflows": ["numerics"],
        "unexportable": ["export"],
        "small": ["input"],
        "counted": [],
    }
    assert "signal 11" in message(entries["crashes"]) and "Loading the model" in message(entries["crashes"])
    assert "last words" in entries["crashes"]["outcome"]["log"]
    assert "colour" in message(entries["small"])


def test_tolerance_checkpoint_and_the_command_that_repeats_a_failure(zoo, gate, cli):
    model = gate_models.small()
    for norm in model[1::3]:
        norm.running_var.uniform_(0.5, 1.5)
    torch.save(model.state_dict(), "my weights.pt")
    zoo("small; checkpoint = 'my weights.pt'; model_args.blocks = 2; rtol = 1e-12")
    entry = gate(status=1)["small"]
    assert kinds(entry) == ["numerics"] and "It would pass with" in message(entry)
    assert message(entry) in " ".join(cli(shlex.split(entry["command"])[1:], 1).stderr.split())


def test_an_expected_failure_passes_until_it_stops_failing_in_that_way(zoo, gate):
    zoo("overflows; expected_failure = 'upstream bug'; expected_error = 'NaN'")
    assert gate()["overflows"]["status"] == "expected failure"
    zoo("small; expected_failure = 'upstream bug'", "exits; expected_failure = 'a bug'; expected_error = 'NaN'")
    entries = gate(status=1)
    assert kinds(entries["small"]) == ["expectation"] and "upstream bug" in message(entries["small"])
    assert kinds(entries["exits"]) == ["crash", "expectation"] and entries["exits"]["status"] == "failed"


def check(tmp_path, factory, target="cpu", **settings):
    settings = {"formats": (), "random_weights": True, "input_shapes": ((2, 3, 8, 8),), "load_bundle": False} | settings
    return checking.check(Entry("x", f"gate_models:{factory}", target=target, **settings), tmp_path)


@pytest.mark.parametrize(("floor", "failures"), [(1.9, []), (2.1, ["speed"])])
def test_the_speed_floor_is_a_ratio_to_the_original(tmp_path, monkeypatch, floor, failures):
    def clock(calls, **_):
        return {name: Timing(0.2 if name == "original" else 0.1, 0.0, 5) for name in calls}

    monkeypatch.setattr("normopt.bench.bundles.time_interleaved", clock)
    outcome = check(tmp_path, "small", min_speedup=floor)
    assert outcome.speedup == pytest.approx(2) and [failure.kind for failure in outcome.failures] == failures


def test_a_bundle_that_does_not_load_again_fails(tmp_path, monkeypatch):
    assert not check(tmp_path / "a", "small", load_bundle=True).failures
    monkeypatch.setattr("normopt.bundle.opening.Bundle.original", lambda *_: gate_models.small().eval())
    assert [failure.kind for failure in check(tmp_path / "b", "small", load_bundle=True).failures] == ["reload"]


@pytest.mark.skipif(bool(audit.missing()), reason="needs torch-xla")
def test_an_xla_fallback_fails(tmp_path):
    (failure,) = check(tmp_path, "falls_back", "tpu", recipe="fold-bn").failures
    assert failure.kind == "fallback" and "renorm" in failure.message


def test_a_check_that_this_install_cannot_make_is_named(zoo, cli, monkeypatch):
    monkeypatch.setattr(audit, "missing", lambda: "torch-xla is not installed")
    assert "XLA fallbacks are not looked for" in checking.unchecked(Entry("x", "x", target="tpu"))[-1]
    monkeypatch.setitem(vars(FORMATS["stablehlo"]), "missing", audit.missing)
    zoo("small; formats = ['stablehlo']")
    assert "nets.py:small cpu: Cannot write stablehlo" in cli("gate zoo.toml", 3).stderr

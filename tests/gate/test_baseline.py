import shutil
import tomllib
from dataclasses import replace
from pathlib import Path

import pytest

from normopt.conversion.recipe import load_recipe
from normopt.gate import job
from normopt.gate.baseline import Baseline, Counts
from normopt.gate.zoo import BUNDLED, read_zoo
from normopt.ops import backend

BASELINE = Path("zoo.baseline.toml")


def test_fewer_rewrites_fail_with_the_cause_until_the_baseline_is_updated(zoo, gate, cli):
    zoo("small; recipe = 'fold-bn'")
    gate("--update-baseline")
    assert tomllib.loads(BASELINE.read_text())["entry"] == {"nets.py:small cpu": {"rewrites": {"fold-bn": 2}}}
    gate()

    zoo("small; recipe = 'fold-bn'; model_args.between = true; expected_failure = 'no excuse'")
    BASELINE.write_text(BASELINE.read_text().replace('timm = "', 'timm = "0.'))
    text = cli("gate zoo.toml", 1).stdout
    assert "fold-bn made 0 of the baseline's 2 rewrites. It refused 2 because" in text
    assert "2 of 2 batch_norm calls are left, and the baseline has 0" in text
    assert "Since the baseline: timm 0." in text

    zoo("small; recipe = 'fold-bn'; model_args.between = true")
    gate("--update-baseline --resume")
    gate("--resume")
    zoo("small; recipe = 'fold-bn'")
    assert "More rewrites than the baseline" in cli("gate zoo.toml").stdout


def test_a_pass_that_left_the_recipe_fails_unless_it_is_uncounted(zoo, gate):
    zoo("small")
    gate("--update-baseline")
    zoo("small; recipe = 'fold-bn'")
    assert "The recipe no longer runs it" in gate(status=1)["small"]["failures"][0]["message"]
    others = [name for name in Baseline.read(BASELINE).entries["nets.py:small cpu"].rewrites if name != "fold-bn"]
    zoo(f"small; recipe = 'fold-bn'; uncounted = {others}")
    gate("--resume")


def test_an_update_keeps_failed_and_unselected_entries_and_drops_removed_ones(zoo, gate):
    old = Counts({"fold-bn": 7}, {})
    Baseline({f"nets.py:{name} cpu": old for name in ("small", "overflows", "exits", "gone")}).write(BASELINE)
    zoo("small; recipe = 'fold-bn'", "overflows", "exits")
    gate("--update-baseline --only *small --only *overflows", 1)
    assert Baseline.read(BASELINE).entries == {
        "nets.py:small cpu": Counts({"fold-bn": 2}, {}),
        "nets.py:overflows cpu": old,
        "nets.py:exits cpu": old,
    }


def test_a_model_that_a_glob_has_lost_fails_the_run(zoo, cli):
    zoo("small")
    Path("zoo.toml").write_text(Path("zoo.toml").read_text() + '[[model]]\nname = "sample:tiny_*"\n')
    Baseline({"sample:tiny_renamed cpu": Counts({}, {}), "vgg11 cpu": Counts({}, {})}).write(BASELINE)
    result = cli("gate zoo.toml --only *small", 1)
    assert "A glob no longer finds sample:tiny_renamed cpu," in result.stderr
    assert "entries that the zoo does not: vgg11 cpu." in result.stdout


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "has no 'version'"),
        ("version = 2", "Upgrade"),
        ("<<<<<<< HEAD", "not valid TOML"),
        ('version = 1\n[entry."a cpu"]\nrewrites.fold-bn = "3"', "'fold-bn' must be a whole number"),
        ('version = 1\n[entry."a cpu"]\nrewrite.fold-bn = 3', "Did you mean 'rewrites'"),
    ],
)
def test_a_damaged_baseline_is_refused_and_kept(zoo, cli, text, words):
    zoo("small")
    BASELINE.write_text(text)
    assert words in cli("gate zoo.toml --update-baseline", 2).stderr
    assert BASELINE.read_text() == text


def test_a_named_baseline_must_exist(zoo, cli):
    zoo("small")
    assert "Cannot read the baseline typo.toml" in cli("gate zoo.toml --baseline typo.toml", 2).stderr


def test_files_of_version_1_still_work(zoo, cli):
    shutil.copytree(Path(__file__).with_name("version_1"), ".", dirs_exist_ok=True)
    assert len(read_zoo(Path("zoo.toml")).entries) == 5
    assert "The gate passes" in cli("gate-merge results-1-of-1.json").stdout
    result = cli("gate zoo.toml --only nets.py:small")
    assert "No baseline" not in result.stdout and "1 passed" in result.stdout


def test_the_bundled_baseline_covers_the_bundled_zoo():
    baseline = Baseline.read(BUNDLED.with_name("zoo.baseline.toml"))
    entries = read_zoo(BUNDLED).entries
    assert set(baseline.entries) == {entry.id for entry in entries}
    assert all(entry.random_weights for entry in entries)  # nothing is downloaded


def test_the_bundled_baseline_counts_every_pass_of_the_cpu_recipe():
    baseline = Baseline.read(BUNDLED.with_name("zoo.baseline.toml"))
    entries = [entry for entry in read_zoo(BUNDLED).entries if entry.target == "cpu"]
    counted = {name for e in entries for name in baseline.entries[e.id].rewrites if name not in e.uncounted}
    assert counted == {step.name for step in load_recipe("cpu").passes}


def test_an_install_without_kernels_fails_the_bundled_baseline_and_is_told_why(monkeypatch, tmp_path):
    monkeypatch.setattr(backend, "_default_kernels", None)
    monkeypatch.setattr(backend, "_why_missing", "they were not built")
    monkeypatch.setattr(backend._choice, "kernels", None)
    baseline = Baseline.read(BUNDLED.with_name("zoo.baseline.toml"))
    entry = replace(read_zoo(BUNDLED).select(["sample:tiny_resnet"], ["cpu"])[0], formats=(), load_bundle=False)
    outcome = job.check(entry, tmp_path)
    message = " ".join(loss.message for loss in baseline.losses(entry, outcome))
    assert not outcome.failures and "compile made 0" in message
    assert "kernels, which this install lacks: they were not built" in message
    earlier = ("prepack-convs", "prepack-linears", "native-layers", "fuse-squeeze-excite", "fuse-blocks", "replay")
    assert not any(baseline.losses(replace(entry, uncounted=advised), outcome) for advised in (("compile",), earlier))

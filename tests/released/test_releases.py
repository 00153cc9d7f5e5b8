"""What each release offered and wrote must keep working. A release's folder is never regenerated."""

import contextlib
import dataclasses
import inspect
import json
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import typer

import normopt
from normopt import ops
from normopt.cli import app
from normopt.guards.entries import bare
from normopt.layers.narrow import NarrowLayer
from normopt.passes.retired import RETIRED

HERE = Path(__file__).parent


def each(pattern):
    paths = sorted(HERE.glob(f"*/{pattern}"))
    assert paths
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.relative_to(HERE).as_posix())


def tolerance(path):
    """A sum that another processor takes in another order may round to the next bfloat16."""
    return 2**-8 if "bf16" in path.name else 1e-4


def member(dotted):
    found = normopt
    for name in dotted.split("."):
        fields = {field.name: field for field in dataclasses.fields(found)} if dataclasses.is_dataclass(found) else {}
        found = fields.get(name) or getattr(found, name)
    return found


def is_offered(line, listed):
    match line.split():
        case ["normopt", command, flag]:
            return any(flag in option.opts for option in typer.main.get_command(app).commands[command].params)
        case ["passes" | "recipes" as kind, name]:
            return name in [entry["name"] for entry in listed[kind]]
    name, argument, position = re.fullmatch(r"([\w.]+)(?:\((\w+)(?:=| at (\d+))\))?", line).groups()
    found = member(name)
    if argument is None:
        return True
    parameters = inspect.signature(found).parameters
    kind = parameters[argument].kind
    if position is None:
        return kind in (kind.POSITIONAL_OR_KEYWORD, kind.KEYWORD_ONLY)
    return list(parameters).index(argument) == int(position) and kind is not kind.KEYWORD_ONLY


@each("interface.txt")
def test_every_name_and_flag_is_still_there(path, cli):
    listed = json.loads(cli("recipes --json").stdout)
    assert [line for line in path.read_text().splitlines() if not is_offered(line, listed)] == []
    assert not any(is_offered(line, listed) for line in ("normopt convert --nothing", "passes no", "load(model at 0)"))


@each("recipes.json")
def test_every_recipe_still_reads_with_its_options(path, cli):
    for recipe in json.loads(path.read_text())["recipes"]:
        passes = [", ".join(f"{key} = {json.dumps(x)}" for key, x in step.items()) for step in recipe["passes"]]
        Path("stored.toml").write_text(f"passes = [{', '.join(f'{{{step}}}' for step in passes)}]")
        read = json.loads(cli("recipes stored.toml --json").stdout)["passes"]
        if recipe["name"] == "cpu":  # the passes after its folds have become `compile`
            assert read == json.loads(cli("recipes cpu --json").stdout)["passes"]
        else:
            assert all(old.items() <= new.items() for old, new in zip(recipe["passes"], read, strict=True))


def keys(tree, name=""):
    if isinstance(tree, dict):
        return {name}.union(*(keys(child, f"{name}.{key}") for key, child in tree.items()))
    return {name}.union(*(keys(child, name) for child in tree)) if isinstance(tree, list) else {name}


@each("bundles/*")
def test_bundles_verify_and_load(path, cli):
    [report] = json.loads(cli(["verify", str(path), "--json"]).stdout)["bundles"]
    exports = json.loads((path / "manifest.json").read_text())["exports"]
    assert report["verdict"]["passed"] and [file["format"] for file in report["files"]] == list(exports)
    stored = keys(json.loads((path / "report.json").read_text()))
    by_conversion = (".seconds.", ".speed.", ".audit.", ".recipe.", ".passes.", ".rounding.")
    if report["precision"]:  # its study ran on inputs that a bundle does not hold
        by_conversion += (".inputs.", ".precision.layers.", ".precision.gains.", ".verdict.sites.")
    assert {key for key in stored if not key.startswith(by_conversion)} <= keys(report)
    probes = safetensors.torch.load_file(path / "probes.safetensors")
    x, expected = probes["example.input.0"], probes["example.output"]
    with ops.use_backend("reference") if report["precision"] else contextlib.nullcontext():
        if report["precision"]:  # the probes are the original's, so it is held to the release's own layers
            expected = without_rounded_residuals(path.parents[1] / f"modules/{path.name}.pt")(x).double()
        actual = normopt.load(path)(x)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=tolerance(path) * actual.abs().max())


def without_rounded_residuals(pickled):
    """That rounding is the compiler's choice now, and no layer's."""
    module = bare(torch.load(pickled, weights_only=False))
    for layer in module.modules():
        if isinstance(layer, NarrowLayer):
            layer.output_scale, layer.output_zero_point, layer.rounds_output = None, None, False
    return module


@each("modules/*.pt")
def test_pickled_modules_give_their_outputs_and_pickle_again(path, tmp_path):
    stored = {}
    for file in path.parent.glob("*outputs.safetensors"):
        stored |= safetensors.torch.load_file(file)
    module, expected = torch.load(path, weights_only=False), stored[path.stem]
    torch.save(module, tmp_path / "again.pt")
    for model in (module, torch.load(tmp_path / "again.pt", weights_only=False)):
        with torch.no_grad():
            actual = model(stored["input"].clone())
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance(path) * expected.abs().max())


@each("gate")
def test_a_zoo_meets_its_baseline_and_its_results_merge(path, cli):
    shutil.copytree(path, ".", dirs_exist_ok=True)
    old = json.loads(Path("results.json").read_text())
    assert json.loads(cli("gate-merge results.json --json").stdout)["entries"] == old["entries"]
    new = json.loads(cli("gate zoo.toml --json").stdout)
    assert new["selection"] == old["selection"] and not any("No baseline" in notice for notice in new["notices"])
    assert [entry["command"] for entry in new["entries"]] == [entry["command"] for entry in old["entries"]]
    retired = {f".entries.outcome.rewrites.{name}" for name in RETIRED}  # a count for each pass that ran
    assert {key for key in keys(old) - retired if not key.startswith(".libraries.")} <= keys(new)

from pathlib import Path

import pytest

from normopt.gate.zoo import read_zoo


def entries(tmp_path, text, encoding="utf-8"):
    (tmp_path / "zoo.toml").write_bytes(text.encode(encoding))
    return {entry.id: entry for entry in read_zoo(tmp_path / "zoo.toml").entries}


def test_globs_defaults_and_a_name_that_replaces_a_match(tmp_path):
    text = """
        [defaults]
        targets = ["cpu", "onnx"]
        rtol = 1e-3
        [[model]]
        name = "densenet169"
        target = "onnx"
        expected_failure = "a reason"
        [[model]]
        name = ["densenet1??", "torchvision:squeezenet*", "resnet18.a[12]_in1k"]
        except = ["*161", "*1_0"]
    """
    found = entries(tmp_path, text)
    models = ["densenet121", "densenet169", "torchvision:squeezenet1_1", "resnet18.a1_in1k", "resnet18.a2_in1k"]
    assert set(found) == {f"{model} {target}" for model in models for target in ("cpu", "onnx")}
    assert [name for name, entry in found.items() if entry.expected_failure] == ["densenet169 onnx"]
    assert {entry.rtol for entry in found.values()} == {1e-3}


def test_paths_start_at_the_zoo_and_stay_out_of_names(tmp_path):
    for name in ("net.py", "a.pt", "b.pt"):
        (tmp_path / name).touch()
    text = "".join(f'[[model]]\nname = "net.py:build"\ncheckpoint = "{name}"\n' for name in ("a.pt", "b.pt", "a.pt"))
    found = entries(tmp_path, text)
    assert list(found) == ["net.py:build cpu", "net.py:build cpu checkpoint=b.pt"]
    first = found["net.py:build cpu"]
    assert (first.model, first.checkpoint) == (f"{tmp_path.resolve()}/net.py:build", f"{tmp_path.resolve()}/a.pt")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_zoo_as_windows_saves_it(tmp_path, encoding):
    text = '[[Model]]\r\nName = "resnet18"\r\nTargets = "ONNX"\r\ninput-shapes = [1, 3, 64, 64]\r\n'
    assert entries(tmp_path, text, encoding)["resnet18 onnx"].input_shapes == ((1, 3, 64, 64),)


ONE = '[[model]]\nname = "resnet18"\n'


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        ("", "", "has no [[model]] table"),
        ('[model]\nname = "resnet18"', "", "has no [[model]] table"),
        ("[[model]\n", "", "not valid TOML"),
        ("version = 2\nlater = 1", "", "Upgrade normopt"),
        ("[[model]]\ntargets = ['cpu']", "", "'name' is missing"),
        ('[[model]]\nname = "resnet81"', "", "[[model]] 1: unknown model 'resnet81'. Did you mean"),
        (ONE + '[[model]]\nname = "nosuch*"', "", "[[model]] 2: 'nosuch*' matches no timm model"),
        ('[[model]]\nname = "resnet1*"\nexcept = "*"', "", "once 'except' is applied"),
        ('[[model]]\nname = "net.py:build"', "", "there is no file"),
        (ONE + "targets = []", "", "'targets' is missing or empty"),
        (ONE + "targets = ['gpu']", "", "unknown target 'gpu'"),
        (ONE + "checkpiont = 'a'", "", "Did you mean 'checkpoint'"),
        (ONE + "checkpoint = 'a.pt'", "", "a.pt, which does not exist"),
        (ONE + "recipe = 'fold'", "", "unknown recipe 'fold'"),
        (ONE + "expected_failure = true", "", "must be the reason why it fails"),
        (ONE + "expected_failure = ' '", "", "must be the reason why it fails"),
        (ONE + "expected_error = 'NaN'", "", "needs a reason too"),
        (ONE + "rtol = nan", "", "'rtol' must be a number"),
        (ONE + "timeout = 0", "", "'timeout' must be a number above 0"),
        (ONE + "input_shapes = [2, 3, -1]", "", "must be a shape"),
        (ONE + "targets = ['tpu']\nmin_speedup = 2", "", "List the target tpu in a table without it"),
        (ONE + ONE + "timeout = 5", "", "lists 'resnet18 cpu' twice"),
        (ONE, "--only vgg*", "unknown entry 'vgg*'"),
        (ONE, "--only resnet18 --target onnx", "Nothing to run"),
        (ONE, "--shard 2/2", "Shard 2/2 is empty"),
        (ONE, "--shard 0/2", "counted from 1"),
        (ONE, "--jobs 2 --scheduler 127.0.0.1:1", "--jobs is for this machine"),
        (ONE, "--output zoo.toml", "Choose another --output"),
    ],
)
def test_bad_input_and_empty_selections_are_refused_before_anything_runs(cli, text, options, words):
    Path("zoo.toml").write_text(text)
    assert words in cli(f"gate zoo.toml {options}", 2).stderr
    assert not list(Path().glob("gate-results/*"))

"""Files that are too deep or too large get a message with the limit, whichever command reads them."""

from pathlib import Path

import pytest

from normopt import InputError, json_files, toml_files

TOML = {
    "lists": ("a = " + "[" * 5000 + "]" * 5000, "more than 32 deep"),
    "tables": ("a = " + "{a = " * 40 + "1" + "}" * 40, "more than 32 deep"),
    "a key": ("a" + ".a" * 200_000 + " = 1", "more than 32 deep"),
    "a quoted heading": ("[a" + ' . \'a.b\' . "\\""' * 100_000 + "]", "more than 32 deep"),
    "400 digits": ("a = [" + "9" * 400 + "]", "64 bits"),
    "5000 digits": ("a = " + "9" * 5000, "64 bits"),
    "hexadecimal": ("a = 0x" + "f" * 5000, "64 bits"),
    "bytes": ("#" * (toml_files.MOST_BYTES + 1), "4 MiB"),
}


@pytest.mark.parametrize("command", ["recipes odd.toml", "gate odd.toml", "gate zoo.toml --baseline odd.toml"])
@pytest.mark.parametrize(("text", "words"), TOML.values(), ids=TOML)
def test_toml(cli, command, text, words):
    Path("zoo.toml").write_text('[[model]]\nname = "sample:tiny_bit"\n')
    Path("odd.toml").write_text(text)
    assert words in cli(command, 2).stderr


@pytest.mark.parametrize(
    "nested", [lambda n: "a = " + "[" * n + "]" * n, lambda n: ".".join("a" * n) + " = 1"], ids=["lists", "a key"]
)
def test_the_limit_on_nesting_is_exact(nested):
    assert toml_files.parse(nested(32), "file", "")
    with pytest.raises(InputError, match="32 deep"):
        toml_files.parse(nested(33), "file", "")


def test_an_endless_file_is_not_read_to_its_end(cli):
    assert "4 MiB" in cli("recipes /dev/zero", 2).stderr
    assert "64 MiB" in cli("gate-merge /dev/zero", 2).stderr


@pytest.mark.parametrize("depth", [json_files.MOST_LEVELS + 2, 100_000])
def test_json(cli, depth):
    Path("b").mkdir()
    Path("b/manifest.json").write_text("[" * depth + "]" * depth)
    for command in "verify b", "gate-merge b/manifest.json":
        assert "limit of 100 levels" in cli(command, 2).stderr
    assert "is not a bundle" in cli("convert sample:tiny_bit -o b --force", 2).stderr


@pytest.mark.parametrize("path", ["x" * 5000, "~nobody-of-this-name/x", "a\\u0000b"], ids=["long", "home", "NUL"])
def test_a_path_that_no_file_can_have(cli, path):
    for lines in f'name = "resnet18"\ncheckpoint = "{path}"', f'name = "{path}.py:build"':
        Path("zoo.toml").write_text(f"[[model]]\n{lines}\n")
        assert "Paths start at the zoo" in cli("gate zoo.toml", 2).stderr


def zoo(lines):
    return "gate odd.toml", f'[[model]]\nname = "sample:tiny_bit"\n{lines}'


COUNTS = {
    "axes": ("convert sample:tiny_bit --input-shape " + "1," * 100_000, "", "100,000 axes"),
    "axes in a zoo": (*zoo(f"input_shapes = {[1] * 65}"), "65 axes"),
    "axes as text": (*zoo(f'input_shapes = "{"1," * 100_000}"'), "100,000 axes"),
    "inputs": (*zoo(f"input_shapes = {[[1]] * 1001}"), "1,001 shapes"),
    "passes": ("inspect sample:tiny_bit --recipe odd.toml", f"passes = {['fold-bn'] * 101}", "101 passes"),
    "a list": (*zoo(f"exclude = {['*'] * 10_001}"), "10,001 items"),
    "entries": ("gate odd.toml", '[[model]]\nname = "*"\n' * 1000, "limit is 20,000"),
}


@pytest.mark.parametrize(("command", "text", "words"), COUNTS.values(), ids=COUNTS)
def test_too_many_of_anything(cli, command, text, words):
    Path("odd.toml").write_text(text)
    assert words in (message := cli(command, 2).stderr) and len(message) < 500

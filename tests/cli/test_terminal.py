"""The command in odd surroundings."""

import json
import os
import subprocess
import sys

import pytest

NORMOPT = [sys.executable, "-m", "normopt"]
ASCII = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}


def test_an_ascii_locale_gets_a_recipe_as_it_is_stored(tmp_path):
    text = 'description = "caf\u00e9\t[bold]"\npasses = ["fold-bn"]\n'.encode()
    (tmp_path / "recipe.toml").write_bytes(text)
    assert subprocess.check_output([*NORMOPT, "recipes", tmp_path / "recipe.toml"], env=ASCII) == text


def test_an_ascii_locale_gets_other_text_escaped():
    code = """if True:
        from normopt import cli
        cli.app.command("say")(lambda: cli.Terminal(False, False).out.print("caf\\u00e9"))
        cli.main()
    """
    assert subprocess.check_output([sys.executable, "-c", code, "say"], env=ASCII) == b"caf\\xe9\n"


@pytest.mark.parametrize(("line", "status"), [("recipes --json", 0), ("--help", 0), ("convert --json", 2)])
def test_a_reader_that_has_left_does_not_change_the_status(line, status):
    read, write = os.pipe()
    os.close(read)
    with open(write, "wb") as pipe:
        done = subprocess.run([*NORMOPT, *line.split()], stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert done.returncode == status and "Broken" not in done.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("convert --json", "Missing argument"),
        ("convert resnet18 --rtol much --json", "Invalid value for '--rtol'"),
        ("gate --json --jbos 2", "--jbos"),
        ("covert --json", "No such command"),
        ("--json doctor", "--json"),
    ],
)
def test_a_usage_error_gives_a_document_only_under_json(cli, line, words):
    document = json.loads(cli(line, 2).stdout)
    assert words in document.pop("error") and document == {"passed": False, "exit_code": 2}
    assert not cli(line.replace("--json", "--no-such-flag"), 2).stdout

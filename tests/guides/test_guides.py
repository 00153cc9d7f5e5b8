import contextlib
import os
import sys

import pytest
from guides import stand_ins
from guides.walking import GUIDES, walk


@pytest.fixture(autouse=True)
def _empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)
    yield
    sys.modules.pop("net", None)  # other tests have a net.py of their own


@pytest.mark.parametrize("name", [name for name in GUIDES if name != "serve-from-a-container"])  # see test_serving.py
def test_a_guide_prints_what_it_shows(name, tmp_path, monkeypatch):
    if prepare := getattr(stand_ins, name.replace("-", "_"), None):
        prepare(tmp_path, monkeypatch)
    walk(GUIDES[name].read_text())


@pytest.mark.parametrize(
    ("block", "right"),
    [
        ("$ echo ok, error 1.5e-06 in conv2; echo b; echo c\nok,  error 3.0e-07 in ...\nc", True),
        ("$ echo FAILED\nok", False),
        ("$ echo conv2\nconv1", False),
        ("$ echo a; echo b\nb\na", False),
        ("$ false", False),
        ("$ false\n$ echo $?\n1", True),
        ("$ true\n$ echo $?\n1", False),
    ],
)
def test_the_walk_notices_other_output_and_another_status(block, right):
    with contextlib.nullcontext() if right else pytest.raises(AssertionError):
        walk(f"```console\n{block}\n```\n")

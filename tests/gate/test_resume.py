import os
import signal
import threading
import time
from pathlib import Path

import gate_models
import pytest
import torch
from processes import has_ended, wait_for

from normopt.gate import fingerprints


def test_an_interrupted_run_leaves_no_process_or_verdict_and_goes_on(zoo, gate, cli):
    zoo("counted; model_args.file = 'marks'", "hangs_once; model_args.file = 'pids'")
    Path("gate-results").mkdir()
    Path("gate-results/results.json").write_text('{"passed": true, "zoo_digest": "0"}')

    def interrupt():
        wait_for(lambda: Path("pids").exists() and list(Path("gate-results/entries").glob("*.json")))
        time.sleep(0.5)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    threading.Thread(target=interrupt, daemon=True).start()
    try:
        assert "--resume goes on" in cli("gate zoo.toml", 130).stderr
    finally:
        signal.signal(signal.SIGINT, before)
    wait_for(lambda: all(has_ended(int(pid)) for pid in Path("pids").read_text().split()))
    assert not Path("gate-results/results.json").exists()

    entries = gate("--resume")
    assert [entry["resumed"] for entry in entries.values()] == [True, False] and Path("marks").read_text() == "x"


def append(name):
    Path(name).write_text(Path(name).read_text() + "\n# edited\n")


CHANGES = {
    "code": lambda _: append("nets.py"),
    "imported code": lambda _: append("neighbour.py"),
    "checkpoint": lambda _: torch.save(gate_models.small().state_dict(), "weights.pt"),
    "recipe": lambda _: Path("mine.toml").write_text('passes = ["fold-bn", "channels-last"]'),
    "setting": lambda _: Path("zoo.toml").write_text(Path("zoo.toml").read_text() + "rtol = 1e-3\n"),
    "library": lambda patch: patch.setitem(fingerprints.libraries(), "timm", "99"),
    "normopt": lambda patch: patch.setattr(fingerprints, "code_digest", lambda _: "other"),
    "damaged record": lambda _: os.truncate(next(Path("gate-results/entries").iterdir()), 100),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_result_is_reused_only_while_nothing_has_changed(zoo, gate, monkeypatch, change):
    zoo("small; checkpoint = 'weights.pt'; recipe = 'mine.toml'")
    Path("nets.py").write_text(Path("nets.py").read_text() + "import neighbour\n")
    Path("neighbour.py").touch()
    Path("mine.toml").write_text('passes = ["fold-bn"]')
    torch.save(gate_models.small().state_dict(), "weights.pt")
    gate()
    assert gate("--resume")["small"]["resumed"]
    CHANGES[change](monkeypatch)
    assert not gate("--resume")["small"]["resumed"]


def test_a_crash_is_tried_again_and_nothing_is_reused_unasked(zoo, gate):
    zoo("exits", "overflows")
    gate(status=1)
    assert [entry["resumed"] for entry in gate("--resume", 1).values()] == [False, True]
    assert [entry["resumed"] for entry in gate("", 1).values()] == [False, False]

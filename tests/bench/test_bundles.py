import json
import sys
from pathlib import Path

import pytest
import torch

from normopt.bench import bundles, peers
from normopt.bench.memory import peak_bytes
from normopt.formats.onnx.runtimes import OPENVINO
from normopt.gate import job
from normopt.gate.entry import Entry
from normopt.host.timing import Timing


def test_peers_are_timed_and_one_that_fails_is_named(cli, monkeypatch):
    def no_compiler(model, inputs):
        raise RuntimeError("no C++ compiler")

    monkeypatch.setitem(peers.PEERS, "torch.compile", no_compiler)  # compiling takes half a minute
    monkeypatch.setitem(peers.PEERS, "idle", lambda model, inputs: lambda: None)  # the fastest of all
    cli("convert sample:tiny_resnet --format torchscript -o out")
    result = json.loads(cli("bench out --peers --seconds 0 --json").stdout)
    prepared = [row["name"] for row in result["rows"] if row["setup_seconds"]]
    assert [name for name in prepared if "OpenVINO" not in name] == ["jit optimize", "plain ONNX", "idle"]
    assert [row["name"] for row in result["rows"] if row["precision"] == "float32"] == prepared
    assert min(result["rows"], key=lambda row: row["median"])["name"] == "idle"
    assert ("plain ONNX on OpenVINO in float32" in prepared) == OPENVINO.installed()
    assert result["fastest"] in ("original", "module", "model.torchscript.pt")
    assert "torch.compile is not timed" in result["notices"][0] and "no C++ compiler" in result["notices"][0]


def test_a_peer_is_said_to_run_in_what_it_computes_in():
    half = torch.nn.Linear(2, 2).half()
    assert [peers.precision(name, half) for name in peers.PEERS] == ["float16", "float16", "float32", "float32"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a process reset its high-water mark")
def test_peak_memory_sees_a_tensor_that_is_gone_again():
    assert 190e6 < peak_bytes(lambda: torch.ones(50_000_000).sum()) < 260e6
    assert peak_bytes(lambda: torch.ones(10).sum()) < 50e6


def test_a_bundle_for_training_has_its_step_timed_too(cli, monkeypatch):
    def time_interleaved(calls, **_):
        timed.append([call() for call in calls.values()])  # a step returns nothing
        return {name: Timing(0.5 if name == "module" and timed[-1][0] is None else 1.0, 0, 1) for name in calls}

    timed = []
    monkeypatch.setattr(bundles, "time_interleaved", time_interleaved)
    assert "x the original's training step" in cli("convert sample:tiny_std_mean --train -o out").stdout
    result = json.loads(cli("bench out --json").stdout)
    assert (result["batch_size"], [row["speedup"] for row in result["rows"]]) == (1, [1, 1])
    assert (result["training"]["batch_size"], [row["speedup"] for row in result["training"]["rows"]]) == (2, [1, 2])
    assert "A training step, batch 3" in cli("bench out --batch-size 3").stdout

    entry = Entry("net", "sample:tiny_std_mean", train=True, min_speedup=3, load_bundle=False)
    assert "training step runs at 2.00x" in job.check(entry, Path()).failures[0].message

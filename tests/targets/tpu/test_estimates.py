import json
import os
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from toys import BN, chain, conv, images

import normopt
from normopt.formats import stablehlo
from normopt.formats.jax.format import WITHOUT_TPU
from normopt.targets.tpu import TPUS
from normopt.targets.tpu import estimates as compiler

needs_compiler = pytest.mark.skipif(bool(compiler.missing()), reason=str(compiler.missing()))
needs_xla = pytest.mark.skipif(bool(stablehlo.missing()), reason=str(stablehlo.missing()))


@needs_compiler
@pytest.mark.parametrize("format", ["jax", pytest.param("stablehlo", marks=needs_xla)])
def test_the_export_compiles_and_baking_saves_cycles(cli, format):
    line = f"convert sample:tiny_std_mean --target tpu --no-audit --format {format} --tpu V5E -o out --json"
    result = cli(line)
    compilation = json.loads(result.stdout)["compilation"]
    before, after = compilation["original"], compilation["converted"]
    assert before["compiles"] and after["compiles"]
    for figure in ("flops", "bytes_moved", "estimated_cycles"):
        assert 0 < after[figure] < before[figure]
    assert 0 < after["memory_bytes"] < compilation["chip_memory_bytes"] == 16 * 2**30
    assert "estimates, not timings" in result.stderr
    assert compiler.worker.call("os:getenv", "TPU_SKIP_MDS_QUERY") == "1"


def test_the_jax_program_and_its_training_step_reach_the_compiler(cli, monkeypatch):
    """With XLA's CPU device in the place of the chip, so that it runs where libtpu is missing."""
    monkeypatch.setattr(compiler, "missing", lambda: None)
    stand_in = "import jax, normopt.targets.tpu.estimates_in_child as child; child._device = lambda _: jax.devices()[0]"
    compiler.worker.call("builtins:exec", stand_in, {})
    options = "sample:tiny_std_mean --target tpu --no-audit --tpu v5e"
    try:
        serving = json.loads(cli(f"inspect {options} --json").stdout)["compilation"]
        result = cli(f"convert {options} --train -o out --json")
    finally:
        compiler.worker.stop()
    training = json.loads(result.stdout)["compilation"]
    before, after = serving["original"], serving["converted"]
    assert serving["format"] == "jax" and 0 < after["flops"] < before["flops"] and after["memory_bytes"] > 0
    assert serving["training"] is None and re.search(r"converted\s+training\s+step", result.stderr)
    assert 1.5 < training["training"]["flops"] / training["original"]["flops"] < 10


def program(tmp_path, size):
    (file := tmp_path / "program.mlir").write_text(
        f"func.func @main(%x: {(kind := f'tensor<{size}x1024xf32>')}) -> {kind} "
        f"{{ %y = stablehlo.multiply %x, %x : {kind}\n return %y : {kind} }}"
    )
    return str(file)


@needs_compiler
@pytest.mark.parametrize("chip", TPUS)
def test_each_chip_has_a_compiler_and_the_memory_that_is_listed(chip, tmp_path):
    topology, gib = TPUS[chip]
    assert (
        compiler.worker.call("normopt.targets.tpu.estimates_in_child:build", program(tmp_path, 8), topology)["flops"]
        == 8 * 1024
    )
    with pytest.raises(normopt.ExportError, match="RESOURCE_EXHAUSTED") as caught:
        compiler.worker.call(
            "normopt.targets.tpu.estimates_in_child:build", program(tmp_path, 2**18 * gib * 3 // 4), topology
        )
    assert float(re.search(r"available HBM \(([\d.]+)G", str(caught.value))[1]) == pytest.approx(gib, rel=0.05), (
        caught.value
    )


@needs_compiler
@needs_xla
def test_an_original_that_xla_cannot_hold_is_shown_as_such(cli):
    output = cli("convert sample:tiny_fallbacks --target tpu --no-audit --format stablehlo --tpu v4").stdout
    assert re.search(r"compiles +no +yes", output) and "The original does not compile" in output


def test_a_missing_compiler_or_an_unknown_chip_is_refused_at_once(cli, monkeypatch):
    assert "Did you mean 'v5e'" in cli("convert sample:tiny_resnet -t tpu --tpu v5ee", status=2).stderr
    monkeypatch.setitem(compiler._VERSIONS, "jax", "0.0.1")
    assert "pip install jax==" in cli("convert sample:tiny_resnet -t tpu --tpu v5e", status=3).stderr


@needs_xla
def test_resizing_is_not_exported_as_the_cpu_device_lowers_it(tmp_path):
    model = chain(conv(3, 2), nn.Upsample(300, mode="bilinear"), nn.Upsample(512))
    result = normopt.convert(model, (images(1, 50),), "tpu", dtype="bfloat16")
    result.save(tmp_path, ["stablehlo"])
    assert result.report.files[0].verdict.error < 2e-2


@needs_xla
def test_the_readme_of_a_folder_serves_it_without_torch(tmp_path):
    model, x = chain(conv(), BN(8), nn.GELU()), images()
    folder = normopt.convert(model, (x,), "tpu", audit=False).save(tmp_path, ["stablehlo"])
    [serving] = re.findall(r"```python\n(.*?)```", (folder / "stablehlo/README.md").read_text(), re.DOTALL)
    np.save(folder / "x.npy", x)
    script = f"{serving}np.save('y', model(np.load('x.npy'))[0])\nassert 'torch' not in __import__('sys').modules"
    subprocess.run([sys.executable, "-P", "-c", script], cwd=folder, env=os.environ | WITHOUT_TPU, check=True)
    torch.testing.assert_close(torch.from_numpy(np.load(folder / "y.npy")), model(x))
    loading = "__import__('torch_xla').stablehlo.StableHLOGraphModule.load(folder)(x).cpu()"
    y = stablehlo.worker.call("builtins:eval", loading, {"folder": str(folder / "stablehlo"), "x": x})
    torch.testing.assert_close(y, model(x))


@needs_xla
def test_the_readme_of_a_bfloat16_folder_leads_to_each_argument(tmp_path):
    result = normopt.convert(chain(conv(), BN(8)), (images(),), "tpu", dtype="bfloat16")
    folder = result.save(tmp_path, ["stablehlo"]) / "stablehlo"
    rows = re.findall(
        r"\| (\d) \| `?(data/[^`]+|input 0)`? \| bfloat16 \| (\w+) \|", (folder / "README.md").read_text()
    )
    signature = re.findall(r"%arg(\d): tensor<(\w+)xbf16>", (folder / "functions/forward.mlir").read_text())
    assert len(rows) == 3 and [(position, shape) for position, _, shape in rows] == signature
    for name, weight in result.model.state_dict().items():
        assert torch.equal(torch.from_numpy(np.load(folder / "data" / name)).view(torch.bfloat16), weight)

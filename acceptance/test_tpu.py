"""Full-size models on torch-xla and through the TPU compiler. `make test-tpu` runs these; none downloads anything."""

import json
import subprocess
import sys

import pytest

from normopt.targets.tpu import audit
from normopt.targets.tpu import estimates as compiler

pytestmark = pytest.mark.skipif(bool(audit.missing()), reason=str(audit.missing()))


def inspected(model, shape, *options):
    arguments = ["inspect", model, "--random-weights", "--input-shape", shape, "--target", "tpu", "--strict", "--json"]
    done = subprocess.run([sys.executable, "-m", "normopt", *arguments, *options], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert not report["audit"]["after"]["fallbacks"]
    return report


def compiled(model, size, folder, *options):
    arguments = [model, "--random-weights", "--input-shape", f"1,3,{size},{size}", "--target", "tpu", "--tpu", "v5e"]
    command = [sys.executable, "-m", "normopt", "convert", *arguments, *options, "--json", "-o", folder]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)["compilation"]


@pytest.mark.parametrize("options", [(), ("--train",)])
def test_vgg_at_160_pixels_loses_its_fallbacks(options):
    before = inspected("torchvision:vgg11", "2,3,160,160", *options)["audit"]["before"]["fallbacks"]
    assert [event["module"] for event in before] == ["avgpool"] * (1 + len(options))


@pytest.mark.skipif(bool(compiler.missing()), reason=str(compiler.missing()))
@pytest.mark.parametrize(
    ("model", "size"), [("nfnet_f0", 192), ("dm_nfnet_f0", 192), ("resnetv2_50x1_bit", 224), ("resnet50", 224)]
)
def test_no_fallbacks_and_compiles_for_v5e(model, size, tmp_path):
    """With bfloat16 products, as in the manual's table."""
    compilation = compiled(model, size, tmp_path, "--strict", "--precision", "bf16")
    before, after = compilation["original"], compilation["converted"]
    assert after["compiles"] and after["estimated_cycles"] <= before["estimated_cycles"] / (
        5 if "nfnet" in model else 1
    )


@pytest.mark.skipif(bool(compiler.missing()), reason=str(compiler.missing()))
@pytest.mark.parametrize(("model", "size"), [("nfnet_f0", 192), ("resnetv2_50x1_bit", 224), ("resnet50", 224)])
def test_the_jax_program_costs_no_more_cycles_than_torch_xlas(model, size, tmp_path):
    found = (compiled(model, size, tmp_path / name, "--no-audit", "--format", name) for name in ("jax", "stablehlo"))
    by_jax, by_torch_xla = (compilation["converted"]["estimated_cycles"] for compilation in found)
    assert by_jax <= by_torch_xla


@pytest.mark.skipif(bool(compiler.missing()), reason=str(compiler.missing()))
def test_a_training_step_of_an_nfnet_compiles_for_v5e():
    compilation = inspected("nfnet_f0", "8,3,192,192", "--tpu", "v5e", "--train")["compilation"]
    assert compilation["training"]["flops"] > 2 * compilation["original"]["flops"]

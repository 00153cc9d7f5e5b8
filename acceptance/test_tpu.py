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


@pytest.mark.parametrize("options", [(), ("--train",)])
def test_vgg_at_160_pixels_loses_its_fallbacks(options):
    before = inspected("torchvision:vgg11", "2,3,160,160", *options)["audit"]["before"]["fallbacks"]
    assert [event["module"] for event in before] == ["avgpool"] * (1 + len(options))


@pytest.mark.skipif(bool(compiler.missing()), reason=str(compiler.missing()))
@pytest.mark.parametrize(
    ("model", "size"), [("nfnet_f0", 192), ("dm_nfnet_f0", 192), ("resnetv2_50x1_bit", 224), ("resnet50", 224)]
)
def test_no_fallbacks_and_compiles_for_v5e(model, size):
    compilation = inspected(model, f"1,3,{size},{size}", "--tpu", "v5e")["compilation"]
    before, after = compilation["original"], compilation["converted"]
    assert after["compiles"] and after["estimated_cycles"] <= before["estimated_cycles"] / (
        5 if "nfnet" in model else 1
    )


@pytest.mark.skipif(bool(compiler.missing()), reason=str(compiler.missing()))
@pytest.mark.parametrize(("model", "size"), [("nfnet_f0", 192), ("resnetv2_50x1_bit", 224), ("resnet50", 224)])
def test_the_jax_program_costs_no_more_cycles_than_torch_xlas(model, size, tmp_path):
    """In bfloat16, which is how a TPU multiplies in torch-xla's program."""
    shape, options = f"1,3,{size},{size}", ["--target", "tpu", "--tpu", "v5e", "--precision", "bf16", "--no-audit"]
    arguments = ["convert", model, "--random-weights", "--input-shape", shape, *options, "--json", "-o", tmp_path]
    done = subprocess.run([sys.executable, "-m", "normopt", *arguments], capture_output=True, text=True, check=True)
    reports = json.loads(done.stdout), inspected(model, shape, "--tpu", "v5e")
    by_jax, by_torch_xla = (report["compilation"]["converted"]["estimated_cycles"] for report in reports)
    assert by_jax <= by_torch_xla

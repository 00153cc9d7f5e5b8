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

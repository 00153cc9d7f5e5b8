"""A file that is written on this machine gives the same answers on each kind of Arm processor, and on old x86 ones.

`make test-arm-files` builds the programs in build/arm and then runs this, which is why its name has no `test_`.
"""

import io
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from runtime.cases import CASES, make
from runtime.tables import Table
from torch import nn
from toys import BN, chain, conv, images, net, sample

import normopt
import normopt_runtime

BUILT = Path(__file__).parents[2] / "build" / "arm"
# qemu stops at an instruction that its processor lacks.
CHOICES = {"max": "neon usdot bfdot", "neoverse-n1": "neon sdot floats", "cortex-a53": "neon floats floats"}
MACHINES = [
    *(["env", f"QEMU_CPU={cpu}", BUILT / "run_file"] for cpu in CHOICES),
    ["env", "QEMU_CPU=cortex-a53", "NORMOPT_INSTRUCTION_SET=portable", BUILT / "run_file"],
    *(["qemu-x86_64", "-cpu", cpu, BUILT / "run_file_x86"] for cpu in ("Nehalem", "Haswell,check=off")),
]
SHAPES = (1, 3, 64, 64), (2, 3, 33, 47)


def choices(**environment):
    return subprocess.check_output([BUILT / "choices"], env=os.environ | environment, text=True).strip()


def header(x):
    return np.array([*x.shape, x.nbytes], np.int64).tobytes()


def assert_same_answers(path, inputs, tolerance):
    """Integers must be equal, and floats within `tolerance` of the largest."""
    expected = normopt_runtime.load(path)(*inputs)
    given = b"".join(header(x) + x.tobytes() for x in inputs)
    for machine in MACHINES:
        answers = io.BytesIO(subprocess.check_output([*machine, path], input=given))
        for y in expected if isinstance(expected, list) else [expected]:
            assert answers.read(len(header(y))) == header(y)
            actual = np.frombuffer(answers.read(y.nbytes), y.dtype).reshape(y.shape)
            if y.dtype.kind == "f":
                allowed = tolerance * np.abs(y[np.isfinite(y)]).max(initial=0)
                np.testing.assert_allclose(actual, y, rtol=0, atol=allowed, err_msg=str(machine))
            else:
                np.testing.assert_array_equal(actual, y, err_msg=str(machine))
        assert not answers.read()


def assert_same_at_open_sizes(model, folder, tolerance, **options):
    result = normopt.convert(model, images(1, 64), tune=False, **options)
    result.save(folder / "out", ["native"], dynamic=["height", "width"])
    for shape in SHAPES:
        assert_same_answers(folder / "out" / "model.normopt", [torch.randn(shape).numpy()], tolerance)
    return result.report


def convolutions():
    """Strided, residual, grouped and dilated, with channels that fill no tile."""

    def unit(inputs, outputs, kernel, **options):
        return chain(conv(inputs, outputs, kernel, **options), BN(outputs), nn.ReLU())

    return net(
        lambda self, x: self.head((y := self.stem(x)) + self.block(y)),
        stem=chain(unit(3, 21, 7, stride=2), nn.MaxPool2d(3, 2, 1), unit(21, 64, 3)),
        block=chain(unit(64, 72, 1), unit(72, 48, 3, groups=3), conv(48, 64, 1), BN(64)),
        head=chain(unit(64, 35, 3, dilation=2), conv(35, 10, 1)),
    )


@pytest.mark.parametrize("cpu", CHOICES)
def test_each_processor_gets_its_microkernels(cpu):
    assert choices(QEMU_CPU=cpu) == CHOICES[cpu]


def test_a_microkernel_can_be_barred():
    assert choices(QEMU_CPU="max", NORMOPT_WITHOUT="usdot,bfdot") == "neon sdot floats"


# numpy has no bfloat16.
@pytest.mark.parametrize("name", [name for name in CASES if "float16" not in name or "False" in name])
def test_each_kernel(name, tmp_path):
    table, _ = make(name)
    exact = any(step["kernel"] == "narrow_conv" for step in table.table["steps"])
    assert_same_answers(table.write(tmp_path / "file"), [x.numpy() for x in table.examples], 0 if exact else 2e-5)


@pytest.mark.parametrize("aligned", [False, True])
def test_a_sample_that_is_just_on_an_edge_falls_on_the_same_side(aligned, tmp_path):
    table, boxes = Table(), F.pad(torch.randint(-3, 9, (400, 4)) / 0.1, (1, 0))
    x, y = table.input(torch.randn(1, 5, 5, 3)), table.output([len(boxes), 3, 7, 7])
    table.step("roi_align", x=x, boxes=table.input(boxes), y=y, scale=0.1, samples=1, aligned=aligned)
    assert_same_answers(table.write(tmp_path / "file"), [x.numpy() for x in table.examples], 2e-5)


@pytest.mark.parametrize("name", ["resnet", "nfnet", "bit", "densenet"])
def test_float32_models(name, tmp_path):
    assert_same_at_open_sizes(sample(name), tmp_path, 2e-5)


# A bf16 layer's sums differ in their last bits, so the next layer may round an input the other way.
@pytest.mark.parametrize(("precision", "tolerance"), [("int8", 0), ("bf16", 2**-8)])
def test_low_precision_models(precision, tolerance, tmp_path):
    options = {"precision": precision, "calibration": [images(8, 32) for _ in range(4)], "min_snr": 5}
    report = assert_same_at_open_sizes(convolutions(), tmp_path, tolerance, **options)
    assert not any(layer.kept for layer in report.precision.layers)

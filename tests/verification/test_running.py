"""Models that keep state, or draw noise."""

import copy
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import BN, chain, conv, images, needs_kernels, net

import normopt
from normopt import ops
from normopt.verification.running import run


class Smoother(nn.Module):
    def __init__(self, weight=0.5):
        super().__init__()
        self.body, self.weight = chain(conv(), BN(8), nn.ReLU()), weight
        self.register_buffer("mean", torch.zeros(8))
        self.register_buffer("frames", torch.zeros(()))

    def forward(self, x):
        self.mean.lerp_(self.body(x)[..., :3].mean((0, 2, 3)), self.weight**self.frames)
        self.frames += 1
        return self.mean


def test_verify_leaves_no_trace_and_checks_a_second_call():
    model = Smoother().eval()
    candidate = copy.deepcopy(model)
    assert normopt.verify(model, candidate, (images(),)).notices == []
    assert model.frames == candidate.frames == 0 and not candidate.mean.any()
    candidate.weight = 0.6
    assert "on a second call" in normopt.verify(model, candidate, (images(),)).reason


DRAWS = {
    "randn_like": lambda s, y: y + torch.randn_like(y),
    "randn": lambda s, y: y + torch.randn(y.shape, dtype=y.dtype),
    "float32": lambda s, y: y + torch.rand(y.shape).to(y),
    "in place": lambda s, y: y + torch.empty_like(y).uniform_(),
    "normal": lambda s, y: torch.normal(y, 0.5),
    "dropout": lambda s, y: F.dropout(y, 0.3, training=True),
    "permutation": lambda s, y: y[:, torch.randperm(8)] + torch.randint_like(y, 3),
    "own generator": lambda s, y: y + torch.randn(y.shape, dtype=y.dtype, generator=s.generator),
    "numpy and python": lambda s, y: y + np.random.rand() + random.random(),
}


def noisy(draw):
    body = chain(conv(), BN(8), nn.ReLU())
    return net(lambda s, x: draw(s, s.body(x)) * s.gain, body=body, gain=1.0, generator=torch.Generator())


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_noise_is_the_same_in_every_dtype_and_layout(draw):
    model, x = noisy(draw), images()
    candidate = copy.deepcopy(model).to(memory_format=torch.channels_last)
    before = torch.get_rng_state(), random.getstate()
    verdict = normopt.verify(model, candidate, (x,))
    assert verdict.passed and verdict.tolerance == 1e-4 and not verdict.notices
    assert normopt.verify(model, copy.deepcopy(candidate).half(), (x,)).tolerance < 1e-2
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    candidate.gain = 1.001
    assert not normopt.verify(model, candidate, (x,)).passed


@needs_kernels
def test_a_noisy_model_is_checked_with_its_kernels_on():
    model = normopt.convert(noisy(DRAWS["randn_like"]), (images(),), tune=False).model
    with ops.use_backend("native"):
        assert run(model, (images(),)).shape == (2, 8, 12, 12)


@pytest.mark.parametrize(
    ("gain", "strength", "passes"), [(1, 1, True), (1.1, 1, False), (1, 0, False), (1, 1.3, False)]
)
def test_a_runtime_with_noise_of_its_own_is_compared_over_many_runs(gain, strength, passes):
    model, generator = noisy(lambda s, y: y + 0.1 * torch.randn_like(y)), np.random.default_rng(0)

    def runtime(x):
        y = model.body(x)
        return y * gain + 0.1 * strength * torch.from_numpy(generator.standard_normal(y.shape, np.float32))

    verdict = normopt.verify(model, runtime, (images(),))
    assert verdict.passed == passes and (not passes or "mean and the spread" in verdict.notices[0])


def test_the_files_of_a_noisy_model_are_checked_again_without_the_model(tmp_path):
    result = normopt.convert(noisy(DRAWS["randn_like"]), (images(),), "onnx")
    result.save(tmp_path / "out", formats=["onnx", "pt2", "torchscript"])
    for report in result.report, normopt.verify_bundle(tmp_path / "out"):
        assert report.failures() == [] and all(file.dynamic_batch for file in report.files)
        assert [notice.split(":")[0] for notice in report.notices if "noise" in notice] == ["model.onnx"]


def test_a_file_of_a_stateful_model_carries_its_state_or_is_not_written(tmp_path):
    model, x = net(lambda s, x: s.body(x) * s.frames.add_(1), body=chain(conv(), BN(8))), images()
    model.register_buffer("frames", torch.zeros(()))
    result = normopt.convert(model, (x,))
    with pytest.raises(normopt.ExportError, match=r"model\.onnx was not written: the model keeps state"):
        result.save(tmp_path, formats=["onnx", "pt2", "torchscript"])
    assert result.model.frames == 0 and not (tmp_path / "model.onnx").exists()
    files = torch.jit.load(tmp_path / "model.torchscript.pt"), torch.export.load(tmp_path / "model.pt2").module()
    for _ in range(3):
        torch.testing.assert_close([file(x) for file in files], [model(x)] * 2)

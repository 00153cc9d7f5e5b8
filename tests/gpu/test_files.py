"""A bundle is written from the CPU, and its files follow their inputs to another device.

Without a GPU, torch's lazy device holds the model, and the meta device shows what a file leaves on the CPU.
"""

import functools

import pytest
import torch
from gpu.devices import DEVICE, ON_GPU
from toys import BN, assert_same, chain, conv, images, net

import normopt
from normopt.conversion import moving
from normopt.conversion.pipeline import Result
from normopt.formats import FORMATS
from normopt.guards.entries import bare
from normopt.targets.cuda import device

NAMES = ["pt2", "torchscript"]


@functools.cache
def elsewhere():
    if ON_GPU:
        return DEVICE
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return torch.device("lazy", 0)


def forward(self, x):
    y = self.stem(x).double().to(x.dtype)
    ramp = torch.arange(y.shape[-1], device=x.device) * torch.tensor([2.0]).to(y)
    return y * ramp + torch.ones_like(y, device=x.device), torch.zeros(x.shape[0], 2, dtype=x.dtype, device=x.device)


def original(forward=forward):
    return net(forward, stem=chain(conv(), BN(8)))


def converted_elsewhere(model, target):
    if ON_GPU:
        return normopt.convert(model.to(DEVICE), (images().to(DEVICE),), target, tune=False)
    result = normopt.convert(model, (images(),), target, tune=False)
    return Result(moving.moved(result._conversion.with_model(bare(result.model)), elsewhere()))


def test_the_files_follow_their_inputs(tmp_path):
    model = original()
    result = normopt.convert(model, (images(),), "cuda", tune=False)
    result.save(tmp_path / "out", [*NAMES, "onnx"])
    assert all(file.verdict and file.dynamic_batch for file in result.report.files)
    place = DEVICE if ON_GPU else torch.device("meta")
    for format in map(FORMATS.get, NAMES):
        assert_same(model, format.load(tmp_path / "out" / format.path), images(3))
        outputs = format.load_on(tmp_path / "out" / format.path, place)(images(3).to(place))
        assert [y.device for y in outputs] == [place, place]
    assert "aten::_convolution" not in str(torch.jit.load(tmp_path / "out/model.torchscript.pt").inlined_graph)  # TF32


def test_a_model_on_another_device_is_saved_from_the_cpu(tmp_path):
    model = original(lambda self, x: self.stem(x) * self.scales[0] + torch.ones(1, device=self.home))
    model.scales, model.home = [torch.rand(8, 1, 1).to(DEVICE)], DEVICE
    result = converted_elsewhere(model, "onnx")
    result.save(tmp_path / "out", NAMES)
    assert {parameter.device for parameter in result.model.parameters()} == {elsewhere()}
    assert all(file.verdict for file in result.report.files)
    assert all(x.is_cpu for x in torch.export.load(tmp_path / "out/model.pt2").state_dict.values())
    assert torch.jit.load(tmp_path / "out/model.torchscript.pt")(images()).is_cpu


def test_a_model_that_names_its_device_stays_there_with_a_notice():
    named = [DEVICE]
    result = converted_elsewhere(original(lambda self, x: self.stem(x) + torch.ones(12, device=named[0])), "onnx")
    named[0] = elsewhere()
    kept = moving.on_cpu(result._conversion)
    assert kept.candidate is result._conversion.candidate
    assert "does not run on the CPU" in kept.report.notices[-1] and kept.report.notices != result.report.notices


def test_the_files_are_checked_on_the_gpu(tmp_path, monkeypatch):
    result = normopt.convert(chain(conv(), BN(8)), (images(),), "cuda", tune=False)
    monkeypatch.setattr(device, "find", lambda inputs: DEVICE)
    result.save(tmp_path / "out", ["pt2"])
    (file,) = result.report.files
    assert file.second_runtime == device.name(DEVICE) and file.second_verdict

    monkeypatch.setattr(device, "place", lambda inputs, _: tuple(1.01 * x.to(DEVICE) for x in inputs))
    assert f"On {file.second_runtime}, model.pt2 differs" in normopt.verify_bundle(tmp_path / "out").failures()[0]
    with pytest.raises(normopt.CheckFailed, match="Nothing was published"):
        result.save(tmp_path / "again", ["pt2"])

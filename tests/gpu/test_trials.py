"""Which kernel a layer chooses, and what tuning and the report make of the times."""

import contextlib
import warnings

import pytest
import torch
import torch.nn.functional as F
from gpu.devices import DEVICE, ON_GPU, needs_gpu
from gpu.stand_ins import Gpu, example, fused_convolutions, model
from normopt.kernels import Unsupported
from timm.layers import Conv2dSame
from torch import nn
from toys import assert_same, chain, conv, images

import normopt
from normopt.guards.entries import bare
from normopt.host import launches, timing
from normopt.layers.triton import arm
from normopt.ops import cudnn, reference, trials
from normopt.targets.cuda import device

stands_in = pytest.mark.skipif(ON_GPU, reason="stands in for cuDNN on the CPU")


@pytest.fixture
def gpu(monkeypatch):
    return Gpu(monkeypatch)


@pytest.fixture
def no_triton(gpu, monkeypatch):
    monkeypatch.setattr(device, "makers", lambda: ("cuDNN",))
    return gpu


def armed(original, x, makers, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(device, "find", lambda inputs: None)
        module = bare(normopt.convert(original, (x,), "cuda").model).to(DEVICE)
    arm(module, DEVICE.type, makers)
    return module


def test_a_kernel_that_is_slow_to_launch_runs_only_in_a_graph(gpu, monkeypatch):
    module, x = armed(chain(conv(), nn.ReLU()), example(), ("Triton",), monkeypatch), example().to(DEVICE)
    gpu.host["Triton"] = 3.0
    module(x)
    before = gpu.launches
    module(x)
    assert gpu.launches == before
    monkeypatch.setattr(trials, "_is_captured", lambda x: True)
    module(x)
    assert gpu.launches == before + 1


@stands_in
@pytest.mark.parametrize(("seconds", "layers"), [(1.0, 2), (1.99, 0)])
def test_cudnn_serves_convolutions_with_relu_where_it_is_faster(no_triton, monkeypatch, seconds, layers):
    no_triton.seconds["cuDNN"] = seconds
    with fused_convolutions(monkeypatch) as calls:
        result = normopt.convert(model(), (example(),), "cuda", tune=False)
        assert ("cuDNN kernels are on in 2 of 5 layers" in " ".join(result.report.notices)) == bool(layers)
        calls.clear()
        no_triton.launches_of(result.model, example())
    assert len(calls) == layers


@stands_in
def test_each_layer_takes_the_fastest_maker_and_its_own_padding(gpu, monkeypatch):
    original = chain(Conv2dSame(3, 8, 3, 2), nn.ReLU(), conv(8, 8, dilation=2, groups=2), nn.SiLU())
    module = armed(original, images(size=6), ("Triton", "cuDNN"), monkeypatch)
    gpu.seconds["cuDNN"] = 0.5
    with fused_convolutions(monkeypatch) as calls:
        for size in (6, 7):  # the first is padded to the size of the second
            module(images(size=size))
            calls.clear()
            before = gpu.launches
            assert_same(original, module, images(size=size))
            assert (len(calls), gpu.launches - before) == (1, 1)


@stands_in
@pytest.mark.parametrize(
    ("relu", "notice", "warns"),
    [
        (lambda y: torch.fmax(y, torch.zeros(())), "it turns a NaN into a number", False),
        (lambda y: F.relu(y) * 1.001, "its result is off by 1.0e-03", True),
        (lambda y: F.relu(y)[:, :1], "its result is off by inf", True),
        (lambda y: y.view(-1, 1_000_003), "RuntimeError: ", True),
    ],
)
def test_a_cudnn_that_is_wrong_stays_off(no_triton, monkeypatch, relu, notice, warns):
    no_triton.seconds["cuDNN"] = 0.5
    with (
        fused_convolutions(monkeypatch, relu) as calls,
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        result = normopt.convert(model(), (example(),), "cuda", tune=False)
        calls.clear()
        no_triton.launches_of(result.model, example())
    (refusal,) = (text for text in result.report.notices if text.startswith("No cuDNN kernel is switched on"))
    assert notice in refusal and not calls
    assert any("The cuDNN kernel conv_act failed" in str(warning.message) for warning in caught) == warns


@stands_in
@pytest.mark.parametrize("residual", [torch.ones(2, 4, 1, 1), torch.ones(2, 4, 4, 4).half(), torch.ones(4, 4, 4)])
def test_cudnn_is_not_given_a_residual_that_it_would_misread(monkeypatch, residual):
    arguments = images(size=7), torch.randn(4, 3, 3, 3), None, (2, 2), (2, 2), (2, 2), 1
    with fused_convolutions(monkeypatch) as calls:
        with pytest.raises(Unsupported):
            cudnn.conv_act(*arguments, residual, "relu")
        assert not calls
        fitting = *arguments, torch.randn(2, 4, 4, 4), "relu"
        torch.testing.assert_close(cudnn.conv_act(*fitting), reference.conv_act(*fitting))


def test_a_pass_that_loses_on_the_gpu_is_dropped_and_the_ratio_is_reported(no_triton):
    no_triton.seconds |= {"original": 0.006, "result": 3.0, "native-norms": 2.0, "fuse-blocks": 3.0, "without": 0.004}
    no_triton.seconds |= {"channels-last": 3.0, "conv-epilogue": 3.0}
    result = normopt.convert(model(), (example(),), "cuda")
    assert "native-norms" not in str(result.report.recipe["passes"])
    assert result.report.speed.text() == (
        f"1.50x the original (6.0 ms -> 4.0 ms, batch 2, {device.name(DEVICE)}); dropped native-norms"
    )


def test_a_model_that_cannot_be_timed_is_converted_all_the_same(no_triton, monkeypatch):
    def fail(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(timing, "time_interleaved", fail)
    report = normopt.convert(model(), (example(),), "cuda").report
    assert report.speed is None and report.changed
    assert "CUDA out of memory" in " ".join(report.notices)


class Clocks:
    """A host, and a GPU that runs what it is sent in order."""

    def __init__(self, monkeypatch):
        self.now = self.busy_until = 0.0
        clocks = self

        class Event:
            def __init__(self, enable_timing):
                self.time = None

            def record(self):
                self.time = clocks.launch(0, 0)

            def query(self):
                return self.time <= clocks.now

            def synchronize(self):
                clocks.now = max(clocks.now, self.time)

            def elapsed_time(self, end):
                return (end.time - self.time) * 1000

        monkeypatch.setattr(launches, "perf_counter", lambda: self.now)
        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
        monkeypatch.setattr(torch.cuda, "_sleep", lambda cycles: self.launch(0, cycles / 2e9))

    def launch(self, host, on_device):
        self.now += host
        self.busy_until = max(self.busy_until, self.now) + on_device
        return self.busy_until


@pytest.mark.parametrize("cost", [(40e-6, 3e-6), (5e-6, 300e-6), (1e-3, 2e-6)])
def test_host_time_and_device_time_are_told_apart(monkeypatch, cost):
    clocks = Clocks(monkeypatch)
    assert launches.time_launches({"a": lambda: clocks.launch(*cost)}, DEVICE)["a"] == pytest.approx(cost)


@needs_gpu
def test_the_launch_timer_runs_on_a_gpu():
    x = torch.ones(8, device=DEVICE)
    assert min(launches.time_launches({"add": lambda: x + 1}, DEVICE)["add"]) > 0

"""The `cuda` target. Without a GPU, the CPU stands in for one, with Triton's interpreter. Times are made up."""

import copy
import pickle

import pytest
import torch
from gpu.devices import DEVICE, large
from gpu.stand_ins import LAYERS, Gpu, example, model
from torch import nn

import normopt
from normopt import ops
from normopt.conversion.training_step import TrainingStep
from normopt.host import timing
from normopt.layers.epilogue_conv import EpilogueConv2d
from normopt.layers.layout import has_channels_last_strides
from normopt.layers.triton import switches
from normopt.ops import trials
from normopt.targets.base import Candidate
from normopt.targets.cuda import device
from normopt.targets.cuda import examination as checking
from normopt.verification.tf32 import without_tf32

TRIAL = 2  # launches: on noise, and on NaN


@pytest.fixture
def gpu(monkeypatch):
    return Gpu(monkeypatch)


def convert(**options):
    result = normopt.convert(model(), (example(),), "cuda", tune=False, **options)
    return result.model, " ".join(result.report.notices)


def test_without_a_gpu_nothing_is_switched_on_and_load_makes_the_check(gpu, monkeypatch, tmp_path):
    with monkeypatch.context() as patch:
        patch.setattr(device, "find", lambda inputs: None)
        result = normopt.convert(model(), (example(),), "cuda")
        assert checking.NO_GPU in result.report.notices and result.report.speed is None
        result.save(tmp_path / "bundle", formats=[])
        assert gpu.launches_of(result.model, example()) == 0
        assert gpu.launches_of(normopt.load(tmp_path / "bundle", model), example()) == 0
    assert gpu.launches == 0

    loaded = normopt.load(tmp_path / "bundle", model)
    assert next(loaded.parameters()).is_cpu
    assert gpu.launches_of(loaded, example()) == LAYERS

    gpu.damage = 1.01
    with pytest.warns(UserWarning) as caught:
        loaded = normopt.load(tmp_path / "bundle", model)
    assert "No Triton kernel is switched on: its result is off by 1.0e-02" in str(caught[-1].message)
    assert not switches(loaded)

    monkeypatch.setattr(Candidate, "judge", lambda *_: normopt.Verdict.failure("planted"))
    with pytest.raises(normopt.CheckFailed, match="differs from the original: planted"):
        normopt.load(tmp_path / "bundle", model)
    assert "planted" in " ".join(normopt.verify_bundle(tmp_path / "bundle", model).failures())


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_kernels_run_only_on_what_has_had_a_trial(gpu, monkeypatch):
    module, notices = convert()
    assert f"Triton kernels are on in {LAYERS} of {LAYERS} layers" in notices and "TF32 off" in notices
    assert gpu.launches_of(module, example()) == LAYERS
    # A new shape, and a copy that may have travelled: a trial and then the call, for each layer.
    assert gpu.launches_of(module, example(5)) == (TRIAL + 1) * LAYERS
    assert gpu.launches_of(module, example(5)) == LAYERS
    assert gpu.launches_of(copy.deepcopy(module), example()) == (TRIAL + 1) * LAYERS
    assert gpu.launches_of(pickle.loads(pickle.dumps(module)), example()) == LAYERS  # whose load made the trials

    gpu.damage = 1.01
    with pytest.warns(UserWarning, match="its result is off by"):
        assert gpu.launches_of(module, example(4)) == LAYERS
    assert gpu.launches_of(module, example(4)) == 0
    monkeypatch.setattr(trials, "MOST_TRIALS", 1)
    assert gpu.launches_of(module, example(7)) == 0

    gpu.damage, before, x = 1.0, gpu.launches, example().to(DEVICE)
    with ops.use_backend("reference"):
        module(x)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        module(x)
    assert module(x.clone().requires_grad_()).requires_grad
    layers = nn.Sequential(*module)  # without the hook that restores the layout, which TorchScript rejects
    with without_tf32():
        captured = torch.jit.trace(module, x), torch.jit.script(layers), torch.export.export(module, (x,)).module()
        for program in captured[1:]:
            assert gpu.launches_of(program, example()) == 0
    assert "relu" in str(captured[0].inlined_graph)
    assert gpu.launches - before == LAYERS  # jit.trace runs the module once more, to check the trace


@pytest.mark.parametrize("slower", ["Triton", pytest.param("with", marks=large)], ids=["each layer", "the whole model"])
def test_slower_kernels_stay_off_at_that_shape(gpu, slower):
    gpu.seconds[slower] = 3.0
    module, notices = convert()
    assert "The kernels are right, but" in notices
    assert gpu.launches_of(module, example()) == 0
    gpu.seconds[slower] = 1.0
    assert gpu.launches_of(module, example(5)) == (TRIAL + 1) * LAYERS


def test_a_fault_that_only_the_whole_model_shows_keeps_every_kernel_off(gpu, monkeypatch):
    monkeypatch.setattr(trials._Standard, "error_of", lambda *_: None)
    gpu.damage = 1.01
    module, notices = convert()
    assert "No Triton kernel is switched on: with them, output is off" in notices
    assert not switches(module)


def test_a_module_that_is_wrong_on_the_gpu_fails_the_conversion(gpu, monkeypatch):
    def find_gpu(inputs):  # which is called once the check on the CPU is over
        monkeypatch.setattr(EpilogueConv2d, "_convolve", lambda self, x, bias: self._conv_forward(x, self.weight, None))
        return DEVICE

    monkeypatch.setattr(device, "find", find_gpu)
    with pytest.raises(normopt.CheckFailed, match="the converted module differs from the original"):
        convert()


@pytest.mark.parametrize(
    ("where", "error", "notice"),
    [
        ("normopt.kernels.cuda.normalize", RuntimeError("Failed to find C compiler"), "stay off: RuntimeError: Failed"),
        ("normopt.kernels.require_cuda", ImportError("Triton is not installed"), "on: Triton is not installed"),
        (
            "normopt.targets.cuda.examination.Reference",
            torch.OutOfMemoryError("CUDA out of memory"),
            "could not be made",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The Triton kernel .* failed")
def test_what_a_machine_lacks_is_a_notice(gpu, monkeypatch, where, error, notice):
    def fail(*_):
        raise error

    monkeypatch.setattr(where, fail)
    module, notices = convert()
    assert notice in notices
    gpu.launches_of(module, example())


class PtxasError(Exception):
    pass


def test_a_kernel_that_fails_later_leaves_its_layer_to_torch_and_warns_once(gpu, monkeypatch, recwarn):
    def fail(*_):
        raise PtxasError("out of resources")

    module, _ = convert()
    monkeypatch.setattr("normopt.kernels.cuda.normalize", fail)
    for x in example(), example(5):  # at the launch of a kernel that has won, and in a new trial
        with pytest.warns(UserWarning, match=r"Triton kernel conv_act failed \(PtxasError: out of resources\)"):
            gpu.launches_of(module, x)
        recwarn.clear()
        assert gpu.launches_of(module, x) == 1  # GroupNorm's, which has another launcher
        assert not recwarn.list


def test_a_triton_that_breaks_on_import_is_missing(monkeypatch):
    def fail(_):
        raise AttributeError("module 'triton' has no attribute 'knobs'")

    with monkeypatch.context() as patch:
        patch.setattr("normopt.kernels.importlib.import_module", fail)
        status = ops.triton_status()
    assert not status.available and "no attribute 'knobs'" in status.reason


@pytest.mark.parametrize("dtype", ["float16", pytest.param("bfloat16", marks=large)])
def test_16_bit_models(gpu, dtype):
    module, notices = convert(dtype=dtype, skip=["native-norms"])
    assert "on in 3 of 3 layers" in notices
    assert {parameter.dtype for parameter in module.parameters()} == {getattr(torch, dtype)}


def test_a_conversion_for_training_is_tuned_on_its_steps(gpu, monkeypatch):
    def time_interleaved(calls, **_):
        steps = {name: call.args[0] for name, call in calls.items()}
        assert all(type(step) is TrainingStep and calls[name]() is None for name, step in steps.items())
        slow = {name: any(map(has_channels_last_strides, step.parameters())) for name, step in steps.items()}
        return {name: timing.Timing(1.0 + slow[name], 0, 1) for name in calls}

    monkeypatch.setattr(timing, "time_interleaved", time_interleaved)
    speed = normopt.convert(model(), (example(),), "cuda", train=True).report.speed
    assert speed.training and speed.device == device.name(DEVICE) and speed.changes == ["dropped channels-last"]


FULL = "CUDA error: out of memory"


@pytest.mark.parametrize(
    ("where", "error"),
    [
        ("normopt.targets.cuda.examination.duplicate", torch.AcceleratorError(FULL)),
        ("normopt.targets.cuda.speed.medians", RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")),
        ("normopt.layers.epilogue_conv.finish", torch.AcceleratorError(FULL)),
    ],
)
def test_a_full_gpu_is_a_note_and_a_warning(gpu, monkeypatch, tmp_path, where, error):
    def fail(*_):
        raise error

    def examine(*args, **options):
        with monkeypatch.context() as patch:
            patch.setattr(where, fail)
            return examine_for_real(*args, **options)

    examine_for_real = checking.examine
    monkeypatch.setattr(checking, "examine", examine)
    result = normopt.convert(model(), (example(),), "cuda", tune=False)
    assert "could not be made" in " ".join(result.report.notices) and not switches(result.model)
    result.save(tmp_path / "bundle", formats=[])
    with pytest.warns(UserWarning, match="could not be made"):
        normopt.load(tmp_path / "bundle", model)


def test_a_budget_on_a_full_gpu_names_the_way_out(gpu, monkeypatch):
    def fail(*_):
        raise torch.AcceleratorError(FULL)

    monkeypatch.setattr("normopt.targets.cuda.target.duplicate", fail)
    with pytest.raises(normopt.InputError, match=r"too little memory.*CUDA_VISIBLE_DEVICES"):
        convert(precision="fp16")


def test_the_timer_calls_everything_and_gives_each_a_time():
    calls, x = [], torch.ones(8, device=DEVICE)
    seconds = timing.time_interleaved(
        {name: lambda name=name: calls.append((name, x + 1)) for name in "ab"}, seconds=0, device=DEVICE
    )
    assert seconds.keys() == {name for name, _ in calls} == {"a", "b"}
    assert min(found.median for found in seconds.values()) > 0

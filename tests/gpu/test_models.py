"""Whole models on a GPU, with real trials and timings. What is asserted does not depend on who wins."""

import pytest
import torch
from gpu import devices
from gpu.devices import DEVICE, large, needs_gpu

import normopt
from normopt import ops
from normopt.host import timing
from normopt.layers.triton import switches
from normopt.models.loading import load_model
from normopt.targets.cuda import device
from normopt.verification.compare import DEFAULT_RTOL, relative_error
from normopt.verification.tf32 import without_tf32

pytestmark = large


@pytest.fixture(autouse=True)
def _device(monkeypatch):
    devices.prepare(monkeypatch)
    if not devices.ON_GPU:
        monkeypatch.setattr(device, "find", lambda inputs: DEVICE)
        monkeypatch.setattr(
            timing, "time_interleaved", lambda calls, **_: dict.fromkeys(calls, timing.Timing(1.0, 0, 1))
        )


def with_every_kernel(module, maker="Triton"):
    board = switches(module).values()
    assert board
    for switch in board:
        switch.forced = maker
    return module.to(DEVICE)


def assert_right(module, original, x, dtype):
    x = x.to(DEVICE, dtype)
    with torch.no_grad(), without_tf32():
        actual = module(x)
        exact = original.to(DEVICE, torch.float64)(x.double())
        rounding = relative_error(original.to(dtype)(x), exact)
    assert relative_error(actual, exact) <= max(DEFAULT_RTOL[dtype], 4 * rounding)
    problems = {t.problems.get("Triton") for switch in switches(module).values() for t in switch.trials.values()}
    assert problems <= {None, "nothing follows the convolution"}


@pytest.mark.parametrize(
    ("name", "dtype", "side"),
    [
        pytest.param("resnet50", torch.float16, 224, marks=needs_gpu),
        pytest.param("resnetv2_50x1_bit", torch.float32, 224, marks=needs_gpu),
        pytest.param("torchvision:resnet18", torch.bfloat16, 224, marks=needs_gpu),
        ("sample:tiny_densenet", torch.float16, 32),
        ("sample:tiny_nfnet", torch.float32, 32),
        ("sample:tiny_bit", torch.bfloat16, 32),
    ],
    ids=str,
)
def test_a_converted_model_is_right_with_every_kernel_on(name, dtype, side):
    original = load_model(name, random_weights=True).module
    # A small example keeps the check on the CPU short; the larger input then gets trials of its own.
    result = normopt.convert(original, (torch.randn(2, 3, 32, 32),), "cuda", dtype=dtype)
    assert not [notice for notice in result.report.notices if "switched on" in notice and "cuDNN" not in notice]
    assert_right(with_every_kernel(result.model), original, torch.randn(5, 3, side, side), dtype)


@pytest.mark.filterwarnings("error:Some Triton kernels")
def test_convert_verify_and_load_a_bundle(cli):
    assert "TF32 off" in cli("convert sample:tiny_bit --target cuda -o out --input-shape 2,3,16,16 --json").stdout
    assert "TF32 off" in cli("verify out --json").stdout
    original = load_model("sample:tiny_bit", input_shapes=[(2, 3, 16, 16)]).module  # seeding depends on the shape
    assert_right(with_every_kernel(normopt.load("out")), original, torch.randn(3, 3, 16, 16), torch.float32)


@needs_gpu
def test_a_model_that_is_already_on_the_gpu_stays_there():
    original, x = load_model("sample:tiny_resnet").module.to(DEVICE), torch.randn(2, 3, 32, 32, device=DEVICE)
    module = normopt.convert(original, (x,), "cuda").model
    assert all(parameter.is_cuda for parameter in module.parameters())
    assert_right(with_every_kernel(module), original, x, torch.float32)


@needs_gpu
@pytest.mark.parametrize("warm", [True, False], ids=["with kernels", "before any trial"])
def test_a_cuda_graph_replays_the_model(warm):
    original, x = load_model("sample:tiny_bit").module, torch.randn(4, 3, 32, 32, device=DEVICE)
    module = with_every_kernel(normopt.convert(original, (torch.randn(2, 3, 32, 32),), "cuda").model)
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad(), without_tf32():
        with ops.use_backend("auto" if warm else "reference"):
            module(x)
        with torch.cuda.graph(graph):
            y = module(x)
        x.normal_()
        graph.replay()
        assert relative_error(y, original.to(DEVICE)(x)) <= DEFAULT_RTOL[torch.float32]

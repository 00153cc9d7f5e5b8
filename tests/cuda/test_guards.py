"""What the triton backend refuses, and what differs on a GPU."""

import mmap
import os
import subprocess
import sys

import pytest
import torch
from gpu import emulation
from gpu.devices import DEVICE, ON_GPU, Move, large, needs_gpu
from ops.operations import on
from ops.oracle import assert_near
from ops.test_backend import ODD_CALLS, UNUSUAL
from torch.utils._python_dispatch import TorchDispatchMode

from normopt import ops

pytestmark = pytest.mark.usefixtures("triton_kernels")

CALLS = {
    "std": ops.std,
    "standardize_weight": ops.standardize_weight,
    "batch_norm_act": lambda x: ops.batch_norm_act(x, None, None, training=True),
    "group_norm_act": lambda x: ops.group_norm_act(x, 2),
    "adaptive_avg_pool2d": lambda x: ops.adaptive_avg_pool2d(x, 2),
    "renorm": lambda x: ops.renorm(x, 2, 0, 1),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def refused():
    return pytest.raises(ops.BackendError, match="the triton backend cannot serve")


def is_plain(x):
    return isinstance(x, torch.Tensor) and not (x.is_meta or x.is_neg())


def test_unusual_tensors_are_refused():
    for name, make in UNUSUAL.items():
        for call in CALLS.values() if name not in ("gaps", "overlaps") else ():
            with refused():
                on("triton", call, make())


def test_arguments_that_no_cpu_kernel_takes_are_refused():
    for function, _, arguments in ODD_CALLS:
        moved = [Move.apply(x, DEVICE) if ON_GPU and is_plain(x) else x for x in arguments]
        with refused():
            on("triton", function, *moved)


def test_nothing_that_watches_torch_misses_a_kernel():
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    x = torch.randn(2, 6, 5, 5, device=DEVICE)
    with Watch(), refused():
        on("triton", ops.std, x)
    with refused():
        on("triton", torch.vmap(ops.std), x)
    with refused():
        on("triton", ops.concat_batch_norm_act, [x], *torch.ones(2, 6, device=DEVICE))


@every_call
def test_only_the_triton_backend_uses_these_kernels(call):
    x = torch.randn(2, 6, 5, 5, device=DEVICE, requires_grad=True)
    assert "Triton" in type(on("triton", call, x).grad_fn).__name__
    assert "Triton" not in type(call(x).grad_fn).__name__


@large
def test_triton_is_imported_late_and_its_absence_is_explained():
    code = """if True:
        import sys, torch
        from normopt import ops
        ops.std(torch.ones(3))
        assert "triton" not in sys.modules
        for missing in (True, False):
            sys.modules.update(triton=None) if missing else sys.modules.pop("triton")
            try:
                with ops.use_backend("triton"):
                    ops.std(torch.ones(3))
            except ops.BackendError as error:
                print(error)
    """
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert "Triton is not installed" in done.stdout and "not on a GPU" in done.stdout, done.stderr


def huge(*shape):
    """bfloat16 zeros. On the CPU, pages that are not touched take no memory."""
    if ON_GPU:
        if torch.cuda.mem_get_info()[0] < 16 << 30:
            pytest.skip("needs 16 GiB of free GPU memory")
        return torch.zeros(shape, dtype=torch.bfloat16, device=DEVICE)
    memory = mmap.mmap(-1, 2 * torch.Size(shape).numel(), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    return torch.frombuffer(memory, dtype=torch.bfloat16).view(shape)


def test_more_than_two_to_the_31_elements(monkeypatch):
    x = huge(2**19 + 16, 4096)
    x[-1] = row = torch.randn(4096, device=DEVICE).bfloat16()
    wide = row.double()
    if not ON_GPU:
        emulation.only_the_last_program(monkeypatch)
    with ops.use_backend("triton"):
        assert_near(ops.std(x, 1)[-1], wide.std())
        assert_near(ops.renorm(x, 2, 0, 1)[-1], wide / wide.norm())
        assert_near(ops.standardize_weight(x)[-1], (wide - wide.mean()) / wide.std(correction=0))
        images = x.view(-1, 8, 8, 64).permute(0, 3, 1, 2)
        statistics = torch.ones(2, 64, device=DEVICE)
        assert_near(ops.batch_norm_act(images, *statistics)[-1, :, -1, -1], wide[-64:] - 1)
        pooled = ops.adaptive_avg_pool2d(images.requires_grad_(), (8, 4))
        assert_near(pooled[-1, :, -1, -1], (wide[-64:] + wide[-128:-64]) / 2)
        assert torch.equal(torch.autograd.grad(pooled, images, pooled)[0][-1, :, -1, -1], pooled[-1, :, -1, -1] / 2)
        if ON_GPU:  # one slice of that many
            assert_near(ops.var(x), wide.square().sum() / x.numel())
    del x, images, pooled
    torch.cuda.empty_cache()


@needs_gpu
@every_call
def test_autocast_gives_torchs_dtype(call):
    x = torch.randn(2, 6, 5, 5, device=DEVICE, dtype=torch.float16)
    with torch.autocast("cuda", torch.float16):
        actual, expected = on("triton", call, x), on("reference", call, x)
    assert actual.dtype == expected.dtype
    assert_near(actual, on("reference", call, x.double()))


@needs_gpu
def test_a_kernel_waits_for_its_own_stream():
    x, stream = torch.zeros(64, 4096, device=DEVICE), torch.cuda.Stream(DEVICE)
    on("triton", ops.std, x, 1)  # so that the launch below is at once
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
        x.normal_()
        found = on("triton", ops.std, x, 1)
    stream.synchronize()
    assert_near(found, x.double().std(1))


@pytest.mark.skipif(not ON_GPU or torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_another_gpu_than_the_current_one():
    for index in (0, 1, 1):
        x = torch.randn(64, 4096, device=f"cuda:{index}")
        assert_near(on("triton", ops.std, x, 1), x.double().std(1))

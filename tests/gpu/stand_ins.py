"""The CPU in the part of a GPU: Triton's interpreter, made-up times, and cuDNN's operators in plain torch."""

import contextlib
import functools
from unittest import mock

import torch
import torch.nn.functional as F
from gpu import devices
from gpu.devices import DEVICE
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves
from torchvision.models.resnet import BasicBlock
from toys import BN, assert_same, chain, conv, images

from normopt.compiler.modes import OperatorMode
from normopt.host import launches, timing
from normopt.ops import cudnn, seals
from normopt.replay.cuda import CudaPlanner, capture
from normopt.targets.cuda import device
from normopt.verification.tf32 import without_tf32

LAYERS = 5


def model():
    """A convolution with each kind of epilogue, a BatchNorm that cannot be folded, and a GroupNorm."""
    torch.manual_seed(0)
    return chain(conv(), nn.GroupNorm(2, 8), nn.SiLU(), BN(8), nn.ReLU(), BasicBlock(8, 8))


def example(batch=2):
    return images(batch, size=6)


class Gpu:
    """Counts Triton's launches, and says how long things take: 2 seconds, but for what is in `seconds` and `host`."""

    def __init__(self, monkeypatch, graphs=False):
        devices.prepare(monkeypatch)
        from normopt.kernels import cuda

        self.seconds, self.host = {"Triton": 1.0, "with": 1.0}, {}
        self.launches, self.damage = 0, 1.0
        monkeypatch.setattr(device, "find", lambda inputs: DEVICE)
        monkeypatch.setattr(cudnn, "is_usable", lambda x: False)
        monkeypatch.setattr(timing, "time_interleaved", self._time_models)
        monkeypatch.setattr(launches, "time_launches", self._time_kernels)
        if not graphs:  # whose trial would add to the launches
            monkeypatch.setattr(CudaPlanner, "takes", lambda self, x: False)
        for name in ("normalize", "standardize"):
            monkeypatch.setattr(cuda, name, self._counted(getattr(cuda, name)))

    def _time_models(self, calls, **_):
        for name, warmup in ("with", 1), ("replayed", 2):  # which hold the layers' trials, and a graph's
            for _ in range(warmup if name in calls else 0):
                calls[name]()
        return {name: timing.Timing(self.seconds.get(name, 2.0), 0, 1) for name in calls}

    def _time_kernels(self, calls, _):
        return {name: launches.Cost(self.host.get(name, 0.0), self.seconds.get(name, 2.0)) for name in calls}

    def _counted(self, launcher):
        def launch(x, residual, y, *rest):
            self.launches += 1
            result = launcher(x, residual, y, *rest)
            y.mul_(self.damage)
            return result

        return launch

    def launches_of(self, module, x):
        """In one forward pass, which must be right."""
        module, before = module.to(DEVICE), self.launches
        with without_tf32():
            assert_same(model(), lambda x: module(x.to(DEVICE)).cpu(), x)
        return self.launches - before


@contextlib.contextmanager
def fused_convolutions(monkeypatch, relu=F.relu):
    """As CPU kernels of torch's own operators, so that the calls go through its schemas. Yields a list of the calls."""
    calls = []

    def conv_add_relu(x, weight, residual, alpha, *rest):
        calls.append(x.shape)
        return relu(F.conv2d(x, weight, *rest) + alpha * residual)

    monkeypatch.setattr(cudnn, "is_usable", lambda x: True)
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("cudnn_convolution_add_relu", conv_add_relu, "CPU")
        library.impl("cudnn_convolution_relu", lambda x, weight, *rest: conv_add_relu(x, weight, 0, 0, *rest), "CPU")
        yield calls


class Graph:
    """torch's CUDAGraph, on the CPU: it runs the captured operators and kernels again on the same memory."""

    capturing = None

    def capture_begin(self, pool, capture_error_mode):
        self._pool, self.calls, Graph.capturing = pool, [], self
        self._mode = _Capturing()
        self._mode.__enter__()

    def capture_end(self):
        Graph.capturing = None
        self._mode.__exit__(None, None, None)

    def pool(self):
        return self._pool

    def replay(self):
        for func, args, kwargs, result in self.calls:
            for place, x in zip(tree_leaves(result), tree_leaves(func(*args, **kwargs)), strict=True):
                if isinstance(place, torch.Tensor) and place.data_ptr() != x.data_ptr():
                    place.copy_(x)


class _Capturing(OperatorMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if not func._opname.startswith(("empty", "new_empty")):
            Graph.capturing.calls.append((func, args, kwargs or {}, result))
        return result


def _captured(launch):
    def launching(*args, **kwargs):
        if Graph.capturing:
            Graph.capturing.calls.append((launch, args, kwargs, None))
        with _disable_current_modes():
            launch(*args, **kwargs)

    return launching


def graphs_on_the_cpu(monkeypatch):
    """Its tensors count as a GPU's for the guards too."""
    from triton.runtime.interpreter import GridExecutor

    stream = mock.Mock()
    monkeypatch.setattr(GridExecutor, "__call__", _captured(GridExecutor.__call__))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
    monkeypatch.setattr(capture, "new_stream", lambda device: mock.Mock())
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    monkeypatch.setattr(torch.cuda, "default_generators", mock.MagicMock())
    for name in ("stream", "device"):
        monkeypatch.setattr(torch.cuda, name, contextlib.nullcontext)
    monkeypatch.setattr(CudaPlanner, "takes", lambda self, x: True)
    monkeypatch.setattr(seals, "is_remote", lambda x: True)
    monkeypatch.setattr(capture, "_capture_stream", functools.cache(capture._capture_stream.__wrapped__))

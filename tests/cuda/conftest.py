import pytest
import torch
from gpu import devices

from normopt import kernels, ops


@pytest.fixture
def triton_kernels(monkeypatch):
    devices.prepare(monkeypatch)


@pytest.fixture
def triton_for_native(triton_kernels, monkeypatch):
    """Points the helpers and tests in tests/ops at the Triton kernels. Memory that a kernel fails to write is NaN."""
    use_backend = ops.use_backend
    monkeypatch.setattr(ops, "use_backend", lambda name, **_: use_backend("triton" if name == "native" else name))
    monkeypatch.setattr(kernels, "runnable", lambda: ["triton"])
    monkeypatch.setattr(ops.functional, "run", devices.on_device(ops.functional.run))
    torch._C._set_deterministic_algorithms(True, warn_only=True)  # the public function imports the compiler
    yield
    torch._C._set_deterministic_algorithms(False)

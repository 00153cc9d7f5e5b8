"""Compares every build of a kernel, forward and backward, with torch in float64."""

import torch
import torch.nn.functional as F
from hypothesis import settings
from hypothesis import strategies as st

from normopt import kernels, ops

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# Of the largest value. A 16-bit result is rounded once, which costs half of its dtype's epsilon.
TOLERANCE = {torch.float32: 4e-6, torch.float16: 6e-4, torch.bfloat16: 4.2e-3}

ACTIVATIONS = {
    None: (lambda x: x, ()),
    "relu": (F.relu, (0,)),
    "relu6": (F.relu6, (0, 6)),
    "silu": (F.silu, ()),
    "gelu": (F.gelu, ()),
    "hardswish": (F.hardswish, (-3, 3)),
    "gelu_tanh": (ops.activations.gelu_tanh, ()),
}

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
seeds = st.integers(0, 2**16)
dtypes = st.sampled_from(DTYPES)
activations = st.sampled_from(list(ACTIVATIONS))
# On and beside the vector widths.
widths = st.sampled_from([1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 48, 67])


def each_build():
    """Runs the body of a loop once per build, with the native backend forced."""
    for name in kernels.runnable() or ["portable"]:  # with none, fail rather than loop over nothing
        with ops.use_backend("native", instruction_set=name):
            yield name


def without_onednn():
    """On Arm, torch 2.9's convolutions by oneDNN lose NaNs, and transposed ones are wrong for some output paddings."""
    return torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def random(*shape, dtype=torch.float32, last=False):
    x = torch.randn(shape).to(dtype)
    return channels_last(x) if last and len(shape) >= 4 else x


def assert_near(actual, expected, dtype=None, floor=0.0):
    """The error must be small beside the largest expected value, or beside `floor` if that is larger."""
    assert actual.shape == expected.shape
    allowed = TOLERANCE[dtype or actual.dtype] * max(expected.abs().max().item(), floor)
    allowed += torch.finfo(actual.dtype).smallest_normal * torch.finfo(actual.dtype).eps
    error = (actual.double() - expected).abs().max().item()
    assert error <= allowed


def assert_same(actual, expected):
    """Agreement with torch in the same dtype, including where the NaNs and infinities are."""
    torch.testing.assert_close(actual, expected, equal_nan=True)


def check(ours, exact, *tensors, act=None, floor=1.0):
    """`exact` is torch's spelling up to the activation. A tensor may be None."""

    def leaves(convert):
        return [None if t is None else convert(t.detach()).requires_grad_() for t in tensors]

    activate, kinks = ACTIVATIONS[act]
    wide = leaves(torch.Tensor.double)
    before = exact(*wide)
    expected = activate(before)
    grad = torch.randn(expected.shape).to(tensors[0].dtype)
    for kink in kinks:  # where rounding could choose the other side
        grad[(before - kink).abs() < 1e-4] = 0
    expected_grads = torch.autograd.grad(expected, [t for t in wide if t is not None], grad.double())

    for _ in each_build():
        inputs = leaves(lambda t: t)
        actual = ours(*inputs)
        assert actual.dtype == tensors[0].dtype
        assert_near(actual, expected, floor=floor)
        given = [t for t in inputs if t is not None]
        for found, wanted in zip(torch.autograd.grad(actual, given, grad), expected_grads, strict=True):
            assert_near(found, wanted, floor=floor)
    return actual

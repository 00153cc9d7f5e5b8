"""Pooling on slices of the channels of wider tensors, through the raw kernel."""

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from ops.oracle import seeded, widths

from normopt import kernels

margins = st.sampled_from([0, 1, 8])


def framed(values, margin):
    """A wider channels-last tensor that is NaN but for a slice with the values, and that slice."""
    whole = F.pad(values.movedim(1, -1), (margin, margin), value=torch.nan).contiguous()
    return whole, whole[..., margin : margin + values.shape[1]].movedim(-1, 1)


@seeded
@given(widths, margins, margins)
def test_max_pool(channels, before, after):
    values = torch.randn(2, channels, 7, 9)
    expected = F.max_pool2d(values, 3, 2, 1)
    for build in map(kernels.load, kernels.runnable()):
        (_, x), (whole, y) = framed(values, before), framed(expected * 0, after)
        shape = 2, 7, 9, channels, 4, 5, channels, channels, 3, 3, 2, 2, 1, 1, 1, 1, x.stride(3), 0, y.stride(3)
        build.max_pool(shape, x.data_ptr(), y.data_ptr(), 2)
        assert torch.equal(y, expected) and whole.isfinite().sum() == y.numel()

"""`nms` and `roi_align` give what torchvision's do, in every build."""

import math
import platform

import pytest
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from normopt.kernels import Unsupported
from ops.oracle import assert_same, each_build, random, seeded, seeds, widths
from toys import needs_kernels

from normopt.ops import backend
from normopt.ops.native import boxes as native

pytestmark = needs_kernels
NMS, ROI_ALIGN = torchvision.ops.nms, torch.ops.torchvision.roi_align
ODD = torch.tensor([math.nan, math.inf, -math.inf, 0.0])
sides = st.integers(1, 40)
# On Arm, torchvision fuses a position's products with its sums, which moves a sample that is just on an edge. The
# kernel rounds as on x86 everywhere, so there the two agree only on products that are exact. tests/arm has the others.
BINS, SCALES = ([1, 2, 4], [1, 0.5]) if platform.machine() == "aarch64" else (range(1, 8), [1, 0.1, 1 / 3])


def spoilt(x, share):
    return torch.where(torch.rand(x.shape) < share, ODD[torch.randint(4, x.shape)], x)


@seeded
@given(
    seeds, st.integers(1, 300), st.sampled_from([-0.1, 0, 0.1, 0.2, 0.25, 1 / 3, 0.5, 0.7, 1, math.nan]), st.booleans()
)
def test_nms(seed, count, threshold, is_odd):
    """Small whole numbers make equal scores, empty boxes, and overlaps that are just the threshold."""
    torch.manual_seed(seed)
    corners, unit = torch.randint(12, (count, 2)), [1.0, 0.1, 37.3][seed % 3]
    boxes = torch.cat([corners, corners + torch.randint(-1, 7, (count, 2))], 1) * unit
    boxes, scores = (spoilt(x, 0.05 * is_odd) for x in (boxes, torch.randint(20, (count,)).float()))
    for _ in each_build():
        for layout in boxes, boxes.T.contiguous().T:
            assert torch.equal(
                native.nms(backend.chosen_kernels(), layout, scores, threshold), NMS(boxes, scores, threshold)
            )


def _regions(corners, batch, in_order):
    corners = corners.view(-1, 2, 2).sort(1).values.flatten(1) if in_order else corners
    return torch.cat([torch.randint(batch, (len(corners), 1)), corners], 1)


@seeded
@given(
    seeds, widths, sides, sides, st.integers(1, 7), st.integers(1, 7), st.integers(-1, 3), st.booleans(), st.booleans()
)
def test_roi_align_against_float64(seed, channels, height, width, rows, columns, samples, aligned, last):
    torch.manual_seed(seed)
    x = random(2, channels + 1, height, width, last=last)[:, 1:, :: 1 + seed % 2]
    boxes = _regions((torch.rand(9, 4) * 1.4 - 0.2) * 2 * torch.tensor([width, height] * 2), 2, aligned and samples < 1)
    expected = ROI_ALIGN(x.double(), boxes.double(), 0.5, rows, columns, samples, aligned)
    for _ in each_build():
        y = native.roi_align(backend.chosen_kernels(), x, boxes, 0.5, rows, columns, samples, aligned)
        assert y.is_contiguous()
        # A position near 40 is rounded by some millionths of a pixel, and neighbours differ by up to 8.
        torch.testing.assert_close(y.double(), expected, rtol=0, atol=5e-5)


@seeded
@given(seeds, st.integers(1, 9), st.sampled_from(BINS), st.integers(0, 3), st.booleans(), st.sampled_from(SCALES))
def test_roi_align_on_the_edges_and_among_nans(seed, side, size, samples, aligned, scale):
    torch.manual_seed(seed)
    x = spoilt(random(2, 3, side, side), 0.03)
    boxes = _regions(torch.randint(-3, side + 4, (40, 4)) / scale, 2, aligned and not samples)
    for _ in each_build():
        y = native.roi_align(backend.chosen_kernels(), x, boxes, scale, size, size, samples, aligned)
        assert_same(y, ROI_ALIGN(x, boxes, scale, size, size, samples, aligned))


@pytest.mark.parametrize(
    "box",
    [
        *([image, 0, 0, 4, 4] for image in (2, -1, math.nan)),
        *([0, 0, 0, far, 4] for far in (math.nan, math.inf, 1e30)),
        [0, -math.inf, 0, 4, 4],
        [0, 9, 0, 1, 4],
        [0, 0, 4, 4],
    ],
)
def test_roi_align_declines_a_box_that_would_lead_it_astray(box):
    for _ in each_build():
        with pytest.raises(Unsupported):
            native.roi_align(
                backend.chosen_kernels(), random(2, 3, 5, 5), torch.tensor([box]).float(), 1, 2, 2, 0, True
            )

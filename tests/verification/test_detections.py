import pytest
import torch
from toys import images

import normopt


def detections():
    """Forty boxes that do not touch, of which two are confident."""
    corners = torch.arange(40.0)[:, None].expand(40, 2) * 20
    scores = torch.cat([torch.tensor([0.99, 0.98]), torch.linspace(0.4, 0.05, 38)])
    return {"boxes": torch.cat([corners, corners + 18], 1), "scores": scores, "labels": torch.zeros(40).long()}


def verdict(wanted, actual):
    def answering(found):
        return lambda x: ([found], x)

    return normopt.verify(answering(wanted), answering(actual), (images(),))


def without(found, row):
    return {key: torch.cat([rows[:row], rows[row + 1 :]]) for key, rows in found.items()}


@pytest.mark.parametrize(("row", "passes"), [(0, False), (20, False), (38, False), (39, True)])
def test_only_the_row_at_the_threshold_may_be_lost_or_added(row, passes):
    found = detections()
    for result in verdict(found, without(found, row)), verdict(without(found, row), found):
        assert result.passed == passes and not result.notices


@pytest.mark.parametrize(
    ("key", "value"), [("labels", 1), ("boxes", torch.tensor([300.0, 0, 318, 18])), ("scores", 0.6)]
)
def test_a_confident_row_may_not_change(key, value):
    changed = detections()
    changed[key][0] = value
    result = verdict(detections(), changed)
    assert not result.passed or (key == "labels" and "0.99" in result.notices[0])


def test_a_tie_between_overlapping_boxes_may_fall_either_way():
    for row, noticed in ((0, True), (30, False)):
        other = detections()
        other["boxes"][row, 2] += 9
        result = verdict(detections(), other)
        assert result.passed and bool(result.notices) == noticed


@pytest.mark.parametrize(("overlap", "passes"), [(0.5, True), (0.43, False)])
def test_a_box_may_be_suppressed_only_at_the_threshold(overlap, passes):
    found = detections()
    found["boxes"][10] = torch.tensor([0, 0, 18, 18 * overlap])
    assert verdict(found, without(found, 10)).passed == passes

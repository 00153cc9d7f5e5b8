import pytest
import torch
from hard_models import CASES
from toys import assert_same, bn_left, converted

import normopt


@pytest.mark.parametrize("target", ["cpu", "cuda", "tpu", "onnx"])
@pytest.mark.parametrize("name", CASES)
def test_is_right_and_reaches_the_best_count(name, target):
    factory, left, _ = CASES[name]
    model = factory()
    result = converted(model, target, torch.randn(2, 3, 32, 32))
    assert bn_left(result) == left
    assert result.report.calls_after["computed_weight"] == 0
    assert isinstance(result.model, type(model))
    assert sum(len(step.refusals) for step in result.report.passes if step.name == "fold-bn") == left
    if name != "linear_bn1d":
        assert_same(model, result.model, torch.randn(1, 3, 21, 26))


@pytest.mark.parametrize("target", ["cpu", "cuda", "onnx"])
@pytest.mark.parametrize("name", CASES)
def test_a_second_conversion_changes_nothing(name, target):
    x = torch.randn(2, 3, 32, 32)
    again = normopt.convert(normopt.convert(CASES[name][0](), (x,), target).model, (x,), target)
    assert [(step.name, step.matches) for step in again.report.passes if step.matches] == []
    [notice] = [notice for notice in again.report.notices if notice.startswith("Nothing to change")]
    assert ("fold-bn" in notice) == (CASES[name][1] > 0)

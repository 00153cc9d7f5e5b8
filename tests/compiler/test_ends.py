"""What a plan takes from its caller, and what it gives back."""

import logging

import pytest
import torch
from compiler.random_models import layouts
from replay.planning import plan_of
from torch import nn
from toys import chain, needs_kernels

import normopt
from normopt.replay.cpu import CpuPlan

pytestmark = needs_kernels
RESULTS = {
    "whole": lambda x: [x * 2],
    "large": lambda x: [x.repeat(1, 1, 20, 20) * 2],
    "flattened": lambda x: [x.mean((2, 3), keepdim=True).flatten(1)],
    "permuted": lambda x: [(x * 2).permute(0, 2, 3, 1)],
    "a part": lambda x: [(x * 2)[:, 1:]],
    "as many values as its memory, but other ones": lambda x: [(x * 2).flatten(1)[:1, :4].sin()[:, 1:].unfold(1, 2, 1)],
    "several of one": lambda x: [y := x * 2, y[:, 0], *y.chunk(2, 3)],
    "from torch": lambda x: [torch.special.i0(x).flatten(1)],
    "no dimensions": lambda x: [x.sum()],
    "empty": lambda x: [(x * 2)[:, :0], x + 1],
    "other dtypes": lambda x: [x.argmax(1), x > 0, x.double()],
    "constants": lambda x: [torch.arange(3.0), x * 2, torch.ones(x.shape[2], 2)],
}


@pytest.mark.parametrize("name", RESULTS)
def test_results_are_tensors_of_their_own(name):
    """A view that was made without gradients could not be added to in place, once they are back on."""
    function, plan = RESULTS[name], plan_of(RESULTS[name], torch.randn(2, 3, 8, 8))
    for x in torch.randn(2, 3, 8, 8), torch.randn(3, 3, 8, 8):
        with torch.no_grad():
            results, later = (plan.resized([x])([x]) for _ in range(2))
        torch.testing.assert_close(results, function(x))
        assert layouts(results) == layouts(function(x)) and not any(y._is_view() for y in results)
        offset = nn.Parameter(torch.ones(()))
        for y in results:
            y += offset if y.is_floating_point() else True
            assert y.requires_grad == y.is_floating_point()
        torch.testing.assert_close(later, function(x))


INPUTS = {
    "grey": lambda n: torch.randn(n, 1, 9, 8).expand(-1, 3, -1, -1),
    "one image for the batch": lambda n: torch.randn(1, 3, 9, 8).expand(n, -1, -1, -1),
    "one colour": lambda n: torch.randn(n, 3, 1, 1).expand(-1, -1, 9, 8),
    "one number": lambda n: torch.randn(()).expand(n, 3, 9, 8),
    "a crop": lambda n: torch.randn(n, 3, 12, 12)[..., 2:11, 1:9],
    "without alpha": lambda n: torch.randn(n, 9, 8, 4).permute(0, 3, 1, 2)[:, :3],
    "transposed": lambda n: torch.randn(n, 3, 8, 9).mT,
    "the batch innermost": lambda n: torch.randn(3, 9, 8, n).movedim(-1, 0),
    "tiles that overlap": lambda n: torch.randn(3, 9, 4 * n + 4).unfold(2, 8, 4).movedim(2, 0),
    "late in its memory": lambda n: torch.randn(n + 1, 3, 9, 8)[1:],
}


@pytest.fixture(scope="module")
def pair():
    model = chain(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 4, 3))
    return model, normopt.convert(model, (torch.randn(2, 3, 32, 32),), tune=False).model


@pytest.mark.parametrize("name", INPUTS)
@torch.no_grad()
def test_an_input_with_any_strides_runs_a_program(name, pair, monkeypatch, caplog):
    (model, module), served, run = pair, [], CpuPlan.__call__
    monkeypatch.setattr(CpuPlan, "__call__", lambda plan, inputs: served.append(inputs[0]) or run(plan, inputs))
    with caplog.at_level(logging.INFO, "normopt"):
        for batch in 2, 2, 3, 1:
            x = INPUTS[name](batch)
            torch.testing.assert_close(module(x), model(x), rtol=1e-4, atol=1e-5)
            assert served[-1] is x
    assert not [line for line in caplog.messages if "not replayed" in line]

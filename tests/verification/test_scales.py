"""Small parts of an output are judged on their own scale, unless they are small only by cancellation."""

import copy

import pytest
import torch
from torch import nn
from toys import BN, chain, conv, images, net

import normopt

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
LAYOUTS = {"channels": lambda y: y.flatten(2), "columns": lambda y: y.flatten(2).mT, "one row": lambda y: y[..., 5, 5]}


def detector(layout):
    def forward(self, x):
        y = self.body(x)
        return LAYOUTS[layout](torch.cat([y[:, :4].sigmoid() * 640, (y[:, 4:] * self.sign).sigmoid()], 1))

    return net(forward, body=chain(conv(), BN(8), nn.SiLU(), conv(8, 6, 1)), sign=1)


@DTYPES
@pytest.mark.parametrize("layout", LAYOUTS)
def test_scores_are_not_hidden_by_boxes(layout, dtype):
    model, x = detector(layout), images()
    candidate = normopt.convert(model, (x,), dtype=dtype, tune=False).model
    assert normopt.verify(model, candidate, (x,)).passed
    wrong = copy.deepcopy(model).to(dtype)
    wrong.sign = -1
    verdict = normopt.verify(model, wrong, (x,))
    assert not verdict.passed and "elsewhere" in verdict.reason


def test_an_explicit_tolerance_holds_for_each_part():
    model, x = detector("channels"), images()
    wrong = copy.deepcopy(model)
    wrong.sign = 1.2
    verdict = normopt.verify(model, wrong, (x,), rtol=1e-2)
    assert not verdict.passed and normopt.verify(model, wrong, (x,), rtol=verdict.passing_rtol).passed


MASKS = {
    "one element": lambda y: y.flatten().index_fill(0, torch.tensor(7), 1e9).view_as(y),
    "a triangle": lambda y: y.masked_fill(torch.ones(12, 12, dtype=torch.bool).triu(1), torch.finfo(torch.float32).min),
    "added": lambda y: y - 1e6 * torch.eye(12),
    "infinite": lambda y: y.masked_fill(torch.eye(12, dtype=torch.bool), -torch.inf),
    "among logits": lambda y: y[:, :, 0, 0].index_fill(1, torch.tensor([1, 5]), -1e9),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize("as_function", [False, True])
def test_a_sentinel_hides_nothing(mask, as_function):
    model, x = net(lambda s, x: mask(s.body(x) * s.gain), body=chain(conv(), BN(8)), gain=1.0), images()
    candidate = normopt.convert(model, (x,), tune=False).model
    reference = (lambda x: model(x)) if as_function else model
    assert normopt.verify(reference, candidate, (x,)).passed
    wrong = copy.deepcopy(model)
    wrong.gain = 1.01
    assert not normopt.verify(reference, wrong, (x,)).passed


@DTYPES
def test_channels_that_are_nearly_zero_raise_no_alarm(dtype):
    def forward(self, x):
        y = self.body(x)
        cancelled = y[:, :2] - self.twin(x)[:, :2] * (1 + 1e-6)
        return torch.cat([y, cancelled, y[:, :2] * 0, y[:, :2] * 1e-9, (y - 2).relu(), (y - 14).sigmoid()], 1)

    model = net(forward, body=chain(conv(), BN(8)))
    model.twin = copy.deepcopy(model.body)
    verdict = normopt.convert(model, (images(),), dtype=dtype, tune=False, exclude=["twin"]).report.verdict
    assert verdict.passed and not verdict.notices


def test_a_stored_bundle_knows_the_rounding_of_each_part(tmp_path):
    """ONNX Runtime's sigmoid is exact to about 1e-7, also for scores that are smaller than that."""
    model = detector("columns")
    model.body[3].bias.data[4:] = torch.tensor([-9.0, -17.0])
    normopt.convert(model, (images(),), "onnx").save(tmp_path / "out")
    assert normopt.verify_bundle(tmp_path / "out").passed
    probe = normopt.bundle.opening.Bundle(tmp_path / "out").probes["example"]
    assert probe.rounded["output"].shape == probe.outputs["output"].shape

from dataclasses import dataclass

import pytest
import torch
from timm.layers import DropPath
from torch import nn
from torchvision.ops import StochasticDepth
from toys import BN, chain, conv, images, sample
from training import loss_curve

import normopt
from normopt import ops
from normopt.conversion.recipe import Recipe
from normopt.ops.native import batch_norm
from normopt.passes.base import Pass


def noisy():
    noise = nn.Dropout(0.3, inplace=True), nn.Dropout2d(0.3), DropPath(0.2), StochasticDepth(0.2, "row")
    return chain(conv(), BN(8), *noise, conv(8))


def test_dropout_and_stochastic_depth_draw_alike_in_another_layout():
    verdict = normopt.convert(noisy(), (images(),), train=True).report.verdict
    assert {"gradient of 0.weight", "buffer 1.running_var"} <= {output.name for output in verdict.outputs}


@pytest.mark.parametrize(
    ("harm", "named"),
    [
        (lambda model: setattr(model[2], "p", 0.0), "training output|gradient"),
        (lambda model: setattr(model[1], "momentum", 0.11), "buffer 1.running"),
        (lambda model: model[0].bias.requires_grad_(False), "other parameters"),
    ],
)
def test_a_change_that_only_training_shows_is_caught(harm, named):
    @dataclass(frozen=True)
    class Harmful(Pass):
        name, trainable = "harmful", True

        def plan(self, recording, plan):
            plan.match(recording.model, "harmed")

        def apply(self, plan):
            harm(plan.recording.model)

    with pytest.raises(normopt.CheckFailed, match=f"({named}).*--skip harmful"):
        normopt.convert(noisy(), (images(),), recipe=Recipe("harmful", (Harmful(),)), train=True)


@pytest.mark.skipif(not ops.native_status().available, reason="the kernels are not built")
def test_a_wrong_backward_kernel_is_caught(monkeypatch):
    right = batch_norm._backward
    monkeypatch.setattr(batch_norm, "_backward", lambda *args: [g if g is None else g * 1.01 for g in right(*args)])
    with pytest.raises(normopt.CheckFailed, match="on the kernel of 1"):
        normopt.convert(chain(conv(), BN(8), nn.ReLU()), (images(),), train=True)


def test_a_running_mean_that_is_zero_but_for_rounding_is_no_fault():
    model = chain(conv(), nn.BatchNorm2d(8), nn.Conv2d(8, 16, 1, bias=False), nn.BatchNorm2d(16))
    assert normopt.convert(model, (images(),), train=True).report.passed


@pytest.mark.parametrize("recipe", ["train", "stdconv-layernorm", "stdconv-split"])
def test_an_nfnet_follows_the_originals_loss_curve(recipe):
    model, x, labels = sample("nfnet"), images(8, 32), torch.arange(8)
    expected = loss_curve(model, x, labels)
    assert expected[-1] < expected[0] / 2
    result = normopt.convert(model, (x,), recipe=recipe, train=True)
    assert loss_curve(result.model, x, labels) == pytest.approx(expected, abs=1e-4)

import math
import warnings

import pytest
import timm.layers as tl
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from toys import BN, assert_same, bn_left, called, chain, conv, converted, images, net, reasons

import normopt
from normopt.conversion.recipe import load_recipe
from normopt.conversion.rewrite import rewrite


class VarMeanConv(nn.Conv2d):
    def forward(self, x):
        var, mean = torch.var_mean(self.weight, dim=[1, 2, 3], keepdim=True)
        return self._conv_forward(x, (self.weight - mean) / torch.sqrt(var + 1e-2), self.bias)


class OwnSameConv(nn.Conv2d):
    def forward(self, x):
        pads = [max((math.ceil(n / 2) - 1) * 2 + 3 - n, 0) for n in reversed(x.shape[2:])]
        x = F.pad(x, [side for pad in pads for side in (pad // 2, pad - pad // 2)])
        return F.conv2d(x, self.weight / self.weight.std(), self.bias, 2)


class MaxNorm(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, torch.renorm(self.weight, 2, 0, 0.3), self.bias)


class MaxNormInPlace(nn.Conv2d):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.3)
        return super().forward(x)


class Cubed(nn.Module):
    def forward(self, weight):
        return (3 * weight) ** 3


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        layer = nn.utils.weight_norm(conv(padding_mode="reflect"))
    layer.weight_g.data *= 1.7
    return layer


LAYERS = {
    "StdConv2d": lambda: tl.StdConv2d(3, 8, 3),
    "StdConv2dSame": lambda: tl.StdConv2dSame(3, 8, 3, stride=2),
    "ScaledStdConv2d": lambda: tl.ScaledStdConv2d(3, 9, 3, groups=3, gamma=1.7),
    "ScaledStdConv2dSame": lambda: tl.ScaledStdConv2dSame(3, 8, 4, stride=3),
    "var_mean": lambda: VarMeanConv(3, 8, 3, padding=1, padding_mode="reflect"),
    "own same padding": lambda: OwnSameConv(3, 8, 3),
    "max-norm": lambda: MaxNorm(3, 8, 3),
    "max-norm in place": lambda: MaxNormInPlace(3, 8, 3),
    "weight_norm": lambda: parametrizations.weight_norm(conv()),
    "weight_norm hook": old_weight_norm,
    "spectral_norm": lambda: parametrizations.spectral_norm(conv()),
    "spectral_norm hook": lambda: nn.utils.spectral_norm(conv()),
    "parametrization": lambda: parametrize.register_parametrization(conv(), "weight", Cubed()),
    "pruned": lambda: prune.l1_unstructured(conv(), "weight", 0.5),
}


@pytest.mark.parametrize("name", LAYERS)
def test_bakes_and_then_folds(name):
    layer = LAYERS[name]()
    model = chain(layer, BN(layer.out_channels))
    result = converted(model)
    assert (result.report.calls_before["computed_weight"], result.report.calls_after["computed_weight"]) == (1, 0)
    assert bn_left(result) == 0
    assert set(called(result.model, images())) <= {"conv2d", "pad", "get"}
    for size in (13, 14, 17):
        assert_same(model, result.model, images(1, size))


def test_a_layer_on_its_own_is_baked():
    assert type(converted(tl.StdConv2d(3, 8, 3).eval(), recipe="stdconv-bake").model) is nn.Conv2d


def test_a_weight_computed_in_a_parent_is_baked():
    model = net(lambda s, x: F.linear(x, F.normalize(s.table)).tanh(), table=nn.Parameter(torch.randn(5, 12)))
    assert "normalize" not in called(converted(model).model, images())


@pytest.mark.parametrize("noise", [lambda x: torch.rand(1), lambda x: x.shape[0], lambda x: x.mean()])
def test_a_weight_that_depends_on_more_than_parameters_is_not_baked(noise):
    model = net(lambda s, x: F.conv2d(x, s.kernel * noise(x)), kernel=nn.Parameter(torch.randn(8, 3, 3, 3)))
    assert not rewrite(model, (images(),), load_recipe("stdconv-bake"), torch.float32).passes[0].matches


def test_a_weight_that_depends_on_the_resolution_is_refused():
    model = net(
        lambda s, x: F.conv2d(x, s.kernel * (x.shape[2] // 100 + 1)), kernel=nn.Parameter(torch.randn(2, 3, 1, 1))
    )
    result = normopt.convert(model, (images(),), "onnx")
    assert "computed from the input's size" in reasons(result, "bake-weights")
    assert_same(model, result.model, images(1, 101))

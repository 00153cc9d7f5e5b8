from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hard_models import CASES
from torch import nn
from torchvision.models.resnet import BasicBlock
from toys import BN, assert_same, called, chain, conv, images, net, reasons, sample

import normopt
from normopt.conversion.recipe import load_recipe
from normopt.conversion.rewrite import rewrite
from normopt.layers.epilogue_conv import EpilogueConv2d


def fused(model, x=None):
    """What each convolution took over. `rewrite` checks nothing itself, so a wrong edit is not hidden."""
    x = images() if x is None else x
    result = rewrite(model, (x,), load_recipe("cuda"), torch.float32)
    assert_same(model, result.model, torch.randn(3, *x.shape[1:]), rtol=1e-4)
    paths, found = {layer: path for path, layer in result.model.named_modules()}, {}
    forward = EpilogueConv2d.forward

    def spy(layer, x, residual=None, act=None):
        parts = layer.bias is not None and "bias", residual is not None and "residual", act or layer.act
        found[paths[layer]] = ", ".join(filter(None, parts))
        return forward(layer, x, residual, act)

    with mock.patch.object(EpilogueConv2d, "forward", spy):
        result.model(x)
    return found, result.model


def block(forward):
    """A model whose block has the convolutions `a` and `b`, and a ReLU."""
    return chain(conv(), net(forward, a=conv(8, 8), b=conv(8, 8), relu=nn.ReLU(inplace=True)))


def test_timm_blocks_whose_shortcut_comes_after_the_convolution():
    found, _ = fused(sample("resnet"), images(size=32))
    assert [found[f"layer{n}.0.conv2"] for n in (1, 2, 3, 4)] == ["bias, residual, relu"] * 4
    assert (found["layer2.0.conv1"], found["layer2.0.downsample.0"]) == ("bias, relu", "bias")


def test_torchvision_blocks_with_one_relu_for_two_places():
    found, model = fused(chain(conv(), BasicBlock(8, 8)))
    assert (found["1.conv1"], found["1.conv2"]) == ("bias, relu", "bias, residual, relu")
    assert called(model, images()).count("relu") == 2


def overwrites_the_input(self, x):
    y = self.a(x)
    return y + self.relu(x)


def adds_into_the_shortcut(self, x):
    alias = x[:, :]
    x += self.a(self.b(x))
    return alias


def reads_the_result_twice(self, x):
    y = self.a(x)
    return (y + x) * y


def reads_the_sum_twice(self, x):
    y = self.a(x) + x
    return F.relu(y) + y


@pytest.mark.parametrize(
    ("forward", "expected"),
    [
        (lambda self, x: F.silu(x + self.a(x)), "bias, residual, silu"),
        (lambda self, x: self.relu(self.a(x) + self.b(x)), "bias, residual, relu"),
        (lambda self, x: F.gelu(self.a(x), approximate="tanh"), "bias, gelu_tanh"),
        (lambda self, x: torch.add(self.a(x), x, alpha=2), "bias"),
        (lambda self, x: self.a(x) + x.mean((2, 3), keepdim=True), "bias"),
        (lambda self, x: self.a(x) + self.a(x.flip(2)), "bias, residual"),
        (overwrites_the_input, "bias"),
        (adds_into_the_shortcut, "bias"),
        (reads_the_result_twice, "bias"),
        (reads_the_sum_twice, "bias, residual"),
    ],
)
def test_what_a_convolution_may_take_over(forward, expected):
    assert fused(block(forward))[0]["1.a"] == expected


def test_a_hook_keeps_what_it_sees():
    model = block(lambda self, x: self.relu(self.a(x) + self.relu(self.b(x))))
    model[1].relu.register_forward_hook(lambda module, inputs, output: output + 1)
    assert "relu" not in "".join(fused(model)[0].values())


def test_other_convolutions_are_left_with_a_reason():
    result = normopt.convert(chain(conv(padding_mode="reflect"), BN(8), nn.ReLU()), (images(),), "cuda")
    assert "padding" in reasons(result, "conv-epilogue")


@pytest.mark.parametrize("name", CASES)
def test_hard_models(name):
    fused(CASES[name][0](), images(size=32))

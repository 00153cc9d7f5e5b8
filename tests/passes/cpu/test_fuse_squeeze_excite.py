import pytest
import torch
from timm.layers import EffectiveSEModule, SEModule
from timm.models._efficientnet_blocks import SqueezeExcite
from torch import nn
from torchvision.ops import SqueezeExcitation
from toys import assert_same, chain, conv, converted, images, matched, needs_kernels, net, operators

pytestmark = needs_kernels


def with_linear_layers(s, x):
    batch, channels, _, _ = x.size()
    gate = s.fc(s.pool(x).view(batch, channels)).view(batch, channels, 1, 1)
    return x * gate.expand_as(x)


def by_hand(forward, **members):
    return net(forward, **{"a": conv(8, 4, 1), "b": conv(4, 8, 1), **members})


def gate(s, pooled):
    return s.b(s.a(pooled).relu()).sigmoid()


@pytest.mark.parametrize(
    "make",
    [
        lambda: SEModule(8, norm_layer=nn.BatchNorm2d),
        lambda: SqueezeExcite(8, act_layer=nn.SiLU, gate_layer="hard_sigmoid"),
        lambda: SqueezeExcitation(8, 3, scale_activation=nn.Hardsigmoid),
        lambda: net(
            with_linear_layers,
            pool=nn.AdaptiveAvgPool2d(1),
            fc=nn.Sequential(nn.Linear(8, 2, bias=False), nn.ReLU(inplace=True), nn.Linear(2, 8), nn.Sigmoid()),
        ),
    ],
)
def test_the_block_runs_on_the_kernel(make, tmp_path):
    model = chain(conv(), make())
    result = converted(model, "cpu")
    assert matched(result, "fuse-squeeze-excite") == ["1"]
    assert "aten::mul" not in operators(result.model, images())
    assert_same(model, result.model, images(1, 21))
    result.save(tmp_path / "out", ["pt2", "torchscript"])


@pytest.mark.parametrize(
    "make",
    [
        lambda: SEModule(8, add_maxpool=True),
        lambda: SEModule(8, gate_layer="tanh"),
        lambda: SEModule(8, act_layer=nn.LeakyReLU),
        lambda: EffectiveSEModule(8),
        lambda: by_hand(lambda s, x: x * gate(s, x.amax((2, 3), keepdim=True))),
        lambda: by_hand(lambda s, x: x * gate(s, x.mean(3, keepdim=True))),
        lambda: by_hand(lambda s, x: x * gate(s, x.mean((2, 3), keepdim=True)), a=conv(8, 4, 1, groups=2)),
        lambda: by_hand(lambda s, x: x * gate(s, x.mean((2, 3), keepdim=True)), a=conv(8, 4, 3)),
        lambda: by_hand(lambda s, x: x * gate(s, x.mean((2, 3), keepdim=True)), b=conv(4, 1, 1)),
        lambda: by_hand(lambda s, x: x.mul_(gate(s, x.mean((2, 3), keepdim=True)))),
        lambda: by_hand(lambda s, x: x * gate(s, torch.mean(x, (0, 2, 3), keepdim=True))),
    ],
)
def test_a_block_that_only_looks_like_one_stays(make):
    assert not matched(converted(chain(conv(), make()), "cpu"), "fuse-squeeze-excite")

import copy

import pytest
import torch
from timm.layers import StdConv2d
from torch import nn
from toys import chain, conv, images, net

from normopt.verification.float64 import in_float64


def limits_its_weight(s, x):
    s.layer.weight.data.mul_(0.5)
    return s.layer(x)


@pytest.mark.parametrize(
    "make",
    [
        lambda: chain(conv(96, 96, 5, groups=96, stride=2), conv(96, 96, groups=96, dilation=2, bias=False)),
        lambda: chain(nn.Conv2d(96, 96, (2, 3), (1, 2), (0, 3), (2, 1), 96)),
        lambda: chain(conv(96, 96), StdConv2d(96, 96, 3), nn.Flatten(), nn.Linear(96 * 144, 5)),
        lambda: net(limits_its_weight, layer=conv(96, 96)),
    ],
)
def test_it_equals_torchs_float64_and_leaves_the_model_alone(make):
    model, x = make(), images(channels=96).double()
    before = copy.deepcopy(model)
    torch.testing.assert_close(in_float64(model)(x), copy.deepcopy(model).double()(x), rtol=0, atol=1e-12)
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)

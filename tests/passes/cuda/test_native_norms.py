import pytest
from torch import nn
from torchvision.ops import FrozenBatchNorm2d
from toys import BN, chain, conv, converted, images, matched, needs_kernels, net, operators, sample

from normopt import ops
from normopt.layers.norm_act import FusedBatchNormAct


@needs_kernels
@pytest.mark.parametrize("name", ["densenet", "bit"])
def test_the_norms_that_remain_run_on_the_bundled_kernels(name):
    x = images(size=32)
    result = converted(sample(name), "cuda", x)
    assert len(matched(result, "native-norms")) == sum(result.report.calls_after.values()) > 0
    with ops.use_backend("native"):
        result.model(x)
    assert not [name for name in operators(result.model, x) if "_norm" in name]


@pytest.mark.parametrize("norm", [BN, FrozenBatchNorm2d])
def test_a_separate_activation_joins_the_norm(norm):
    model = converted(chain(norm(3), nn.SiLU(), conv()), "cuda").model
    assert isinstance(model[0], FusedBatchNormAct) and model[0].act == "silu"


def test_an_activation_that_is_shared_or_unknown_stays():
    model = net(lambda s, x: s.act(s.b(s.act(s.a(x))) + 1), a=BN(3), b=conv(), act=nn.ReLU(inplace=True))
    assert isinstance(converted(model, "cuda").model.act, nn.ReLU)
    assert isinstance(converted(chain(BN(3), nn.Hardtanh(0, 5)), "cuda").model[1], nn.Hardtanh)

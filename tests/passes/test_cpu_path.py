"""prepack-convs and native-norms, and the layers that they put in."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from timm.layers import Conv2dSame
from torch import nn
from torchvision.ops import FrozenBatchNorm2d
from toys import BN, assert_same, chain, conv, converted, images, matched, net, reasons, sample

from normopt import ops
from normopt.layers.norm_act import FusedBatchNormAct
from normopt.layers.packed_conv import onednn_works

needs_onednn = pytest.mark.skipif(not onednn_works(), reason="this torch has no oneDNN")
needs_kernels = pytest.mark.skipif(not ops.native_status().available, reason="the C++ kernels are not built")


def operators(model, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    return {event.name for event in profile.events()}


@needs_onednn
@pytest.mark.parametrize("act", [nn.ReLU, nn.ReLU6, nn.SiLU, nn.GELU, nn.Hardswish])
def test_the_activation_runs_in_the_packed_conv(act):
    model = chain(Conv2dSame(3, 8, 3, stride=2), BN(8), act())
    model[1].weight.data *= 8
    result = converted(model, "cpu")
    assert isinstance(result.model[2], nn.Identity)
    assert "mkldnn::_convolution_pointwise" in operators(result.model, images())  # with no no_grad around it
    assert_same(model, result.model, images(1, 15))


@needs_onednn
def test_an_activation_that_is_shared_or_inexact_stays():
    model = net(lambda s, x: s.act(s.b(s.act(s.a(x))) + 1), a=conv(), b=conv(8, 8), act=nn.ReLU(inplace=True))
    assert isinstance(converted(model, "cpu").model.act, nn.ReLU)
    assert isinstance(converted(chain(conv(), nn.GELU("tanh")), "cpu").model[1], nn.GELU)


@needs_onednn
def test_a_packed_conv_follows_its_weight():
    first, second = (converted(chain(conv(), nn.ReLU()), "cpu").model for _ in range(2))
    x = images()
    first.load_state_dict(second.state_dict())
    torch.testing.assert_close(first(x), second(x))
    torch.testing.assert_close(copy.deepcopy(first).double()(x.double()).float(), second(x))
    first(x.requires_grad_()).sum().backward()
    assert x.grad.abs().sum() > 0


@needs_onednn
def test_a_weight_is_packed_once_for_each_shape():
    model = converted(chain(conv(), BN(8)), "cpu").model
    packs = ["mkldnn::_reorder_convolution_weight" in operators(model, images(n, 20)) for n in (1, 4, 1, 4, 2)]
    assert packs == [True, True, False, False, True]


def test_several_threads_share_one_module():
    model = sample("densenet")
    tuned, inputs = converted(model, "cpu", images(size=32)).model, [images(n % 3 + 1, 32 + n) for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(tuned, inputs), strict=True):
            assert_same(model, lambda _, y=y: y, x)


def test_without_onednn_the_convs_stay_plain(monkeypatch):
    monkeypatch.setattr("normopt.passes.prepack_convs.onednn_works", lambda: False)
    result = converted(chain(conv(), BN(8)), "cpu")
    assert type(result.model[0]) is nn.Conv2d and "no oneDNN" in reasons(result, "prepack-convs")


@needs_kernels
@pytest.mark.parametrize("name", ["densenet", "bit"])
def test_the_norms_that_remain_run_on_the_bundled_kernels(name):
    x = images(size=32)
    result = converted(sample(name), "cpu", x)
    assert len(matched(result, "native-norms")) == sum(result.report.calls_after.values()) > 0
    with ops.use_backend("native"):
        result.model(x)
    assert not [name for name in operators(result.model, x) if "_norm" in name or "relu" in name]


@pytest.mark.parametrize("norm", [BN, FrozenBatchNorm2d])
def test_a_separate_activation_joins_the_norm(norm):
    model = converted(chain(norm(3), nn.SiLU(), conv()), "cpu").model
    assert isinstance(model[0], FusedBatchNormAct) and model[0].act == "silu"


def test_a_dense_layer_does_not_concatenate_and_keeps_its_other_methods():
    model = sample("densenet")
    result = converted(model, "cpu", images(size=32))
    assert len(matched(result, "fuse-concat")) == 4
    layer, pieces = result.model.features.denseblock1.denselayer2, [images(channels=16), images(channels=8)]
    torch.testing.assert_close(layer.conv2(layer.norm2(layer.bottleneck_fn(pieces))), layer(pieces))
    assert not converted(result.model, "cpu", images(size=32)).report.changed

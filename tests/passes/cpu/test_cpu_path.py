"""The passes that pack weights and put in kernels, and the layers that they put in."""

import copy
import dataclasses
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from timm.layers import Conv2dSame
from torch import nn
from torch.nn.utils import prune
from torchvision.ops import FrozenBatchNorm2d, SqueezeExcitation
from toys import (
    BN,
    assert_same,
    chain,
    conv,
    converted,
    images,
    matched,
    needs_kernels,
    net,
    operators,
    reasons,
    sample,
)

import normopt
from normopt import ops
from normopt.conversion.recipe import Recipe, load_recipe
from normopt.layers.norm_act import FusedBatchNormAct
from normopt.ops.onednn import onednn_works
from normopt.passes import PASSES
from normopt.passes.cpu.prepack_convs import PrepackConvs

needs_onednn = pytest.mark.skipif(not onednn_works(), reason="this torch has no oneDNN")


engines = pytest.mark.parametrize(
    "engine", [pytest.param("bundled", marks=needs_kernels), pytest.param("onednn", marks=needs_onednn)]
)


def on(engine):
    recipe = load_recipe("cpu")
    passes = [PrepackConvs(engine=engine) if isinstance(step, PrepackConvs) else step for step in recipe.passes]
    return dataclasses.replace(recipe, passes=tuple(passes))


def tuned(model, engine, x=None):
    return normopt.convert(model, (images() if x is None else x,), recipe=on(engine)).model


@engines
@pytest.mark.parametrize("act", [nn.ReLU, nn.ReLU6, nn.SiLU, nn.GELU, nn.Hardswish, lambda: nn.GELU("tanh")])
def test_the_activation_runs_in_the_packed_conv(act, engine):
    model = chain(Conv2dSame(3, 8, 3, stride=2), BN(8), act())
    model[1].weight.data *= 8
    module = tuned(model, engine)
    assert isinstance(module[2], nn.Identity)
    used = operators(module, images())  # with no no_grad around it
    assert "aten::conv2d" not in used and ("mkldnn::_convolution_pointwise" in used) == (engine == "onednn")
    assert_same(model, module, images(1, 15))


def test_an_activation_that_is_shared_or_unknown_stays():
    model = net(lambda s, x: s.act(s.b(s.act(s.a(x))) + 1), a=conv(), b=conv(8, 8), act=nn.ReLU(inplace=True))
    assert isinstance(converted(model, "cpu").model.act, nn.ReLU)
    assert isinstance(converted(chain(conv(), nn.Hardtanh(0, 5)), "cpu").model[1], nn.Hardtanh)


@engines
@pytest.mark.parametrize("name", ["resnet", "nfnet"])
def test_the_module_survives_what_people_do_with_modules(engine, name):
    x, model = images(size=32), sample(name)
    module = tuned(model, engine, x)
    for twin in copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert_same(model, twin, images(3, 47))
    with torch.inference_mode():
        assert_same(model, module, x)
        assert_same(model, copy.deepcopy(module), x)
    assert_same(model, copy.deepcopy(module).train().eval(), x)
    with torch.autocast("cpu"):
        assert module(x).dtype == model(x).dtype == torch.bfloat16
    torch.testing.assert_close(copy.deepcopy(module).double()(x.double()).float(), model(x), rtol=0, atol=1e-4)
    gradients = [torch.autograd.grad(m(x.requires_grad_()).square().sum(), x)[0] for m in (model, module)]
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-3 * float(gradients[0].abs().max()))


@engines
def test_a_packed_conv_follows_its_weight(engine):
    first, second = (tuned(chain(conv(), nn.ReLU()), engine) for _ in range(2))
    first.load_state_dict(second.state_dict())
    x = images()
    torch.testing.assert_close(first(x), second(x))
    prune.ln_structured(first[0], "weight", 0.5, n=1, dim=0)
    torch.testing.assert_close(first(x), torch.conv2d(x, first[0].weight, first[0].bias, 1, first[0].padding).relu())


@engines
def test_an_edit_through_data_is_noticed(engine):
    module, x = tuned(chain(conv(bias=False)), engine), images()
    before = module(x)
    module[0].weight.data *= 2
    torch.testing.assert_close(module(x), 2 * before)
    module[0].weight.data[:, 1:] = 0
    torch.testing.assert_close(module(x), torch.conv2d(x, module[0].weight, padding=1))


@needs_onednn
def test_onednn_packs_a_weight_once_for_each_shape():
    model = tuned(chain(conv(), BN(8)), "onednn")
    packs = ["mkldnn::_reorder_convolution_weight" in operators(model, images(n, 20)) for n in (1, 4, 1, 4, 2)]
    assert packs == [True, True, False, False, True]


@needs_kernels
def test_linear_layers_and_max_pooling_run_on_the_kernels():
    model = chain(conv(), nn.MaxPool2d((3, 3), 2, 1), nn.Flatten(2), nn.Linear(64, 5), nn.GELU())
    x = images(size=16)
    result = converted(model, "cpu", x)
    assert not {"aten::linear", "aten::gelu", "aten::max_pool2d"} & operators(result.model, x)
    assert "not square" in reasons(converted(chain(conv(), nn.MaxPool2d((2, 3))), "cpu"), "native-layers")


@needs_kernels
@pytest.mark.parametrize("act", [nn.GELU, nn.SiLU])
def test_an_activation_on_its_own_runs_on_a_kernel(act):
    result = converted(chain(conv(), act(), nn.AvgPool2d(2), act(), nn.SiLU(inplace=True)), "cpu")
    assert matched(result, "native-layers") == ["3"]
    assert not {"aten::gelu", "aten::silu"} & operators(result.model, images(size=96))
    assert not converted(result.model, "cpu").report.changed


@engines
@pytest.mark.parametrize("act", [nn.ReLU, nn.ReLU6])
def test_nan_tangents_and_fx_get_through(engine, act):
    model, x = chain(conv(), act()), images()
    module = tuned(model, engine)
    torch.testing.assert_close(*(torch.func.jvp(m, (x,), (torch.ones_like(x),)) for m in (module, model)))
    assert_same(model, torch.fx.symbolic_trace(module), x)
    x[0, 0, 3, 3] = torch.nan
    assert torch.equal(module(x).isnan(), model(x).isnan())


def test_what_a_parent_reads_of_a_layer_is_still_there():
    def forward(s, x):
        y = s.pool(s.se(s.b(s.a(x).maximum(s.a.gain))))
        return y[:, s.pool.stride[0] : s.se.fc2.out_channels]

    first = conv()
    first.gain = nn.Buffer(torch.tensor(0.7))
    members = {"a": first, "b": conv(8, 8, stride=(1,)), "se": SqueezeExcitation(8, 2), "pool": nn.MaxPool2d((2, 2))}
    assert "`fc2`" in reasons(converted(net(forward, **members), "cpu"), "fuse-squeeze-excite")


def test_several_threads_share_one_module():
    model = sample("densenet")
    module, inputs = converted(model, "cpu", images(size=32)).model, [images(n % 3 + 1, 32 + n) for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(module, inputs), strict=True):
            assert_same(model, lambda _, y=y: y, x)


def test_without_onednn_or_the_kernels_the_convs_stay_plain(monkeypatch):
    monkeypatch.setattr("normopt.ops.onednn.onednn_works", lambda: False)
    for home in (ops, ops.backend):
        monkeypatch.setattr(home, "native_status", lambda: ops.NativeStatus(False, None, False, "not built"))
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


@needs_onednn
def test_the_reference_backend_switches_onednn_off_too():
    recipe = Recipe("onednn", (PASSES["channels-last"](), PrepackConvs(engine="onednn")))
    module, x = converted(chain(conv()), "cpu", recipe=recipe).model, images()
    assert "mkldnn::_convolution_pointwise" in operators(module, x)
    with ops.use_backend("reference"):
        assert "mkldnn::_convolution_pointwise" not in operators(module, x)

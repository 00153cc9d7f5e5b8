"""The module that the cpu target gives: plain layers, whose calls are compiled."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from timm.layers import Conv2dSame
from torch import nn
from torch.nn.utils import prune
from torchvision.ops import SqueezeExcitation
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
from normopt.conversion.recipe import Recipe
from normopt.guards.entries import guards_in
from normopt.ops import backend
from normopt.passes import Compile
from normopt.replay.replayer import PLANNED_CALL


def warmed(module, x):
    for _ in range(PLANNED_CALL):
        module(x)  # with no no_grad around it
    return module


def compiled(model, x=None, **options):
    x = images() if x is None else x
    return warmed(normopt.convert(model, (x,), **options).model, x)


def runs_on_torch(module, x):
    return bool({"aten::conv2d", "aten::linear"} & operators(warmed(module, x), x))


@needs_kernels
@pytest.mark.parametrize("act", [nn.ReLU, nn.ReLU6, nn.SiLU, nn.GELU, nn.Hardswish, lambda: nn.GELU("tanh")])
def test_a_convolution_and_its_activation_run_on_the_kernels(act):
    model = chain(Conv2dSame(3, 8, 3, stride=2), BN(8), act())
    model[1].weight.data *= 8
    module = compiled(model)
    assert type(module[2]) is type(model[2]) and not runs_on_torch(module, images())
    assert_same(model, module, images())
    assert_same(model, module, images(1, 15))


@needs_kernels
@pytest.mark.parametrize(
    "make",
    [
        lambda: chain(conv(), nn.GroupNorm(2, 8), SqueezeExcitation(8, 2), nn.MaxPool2d(2)),
        lambda: chain(nn.Linear(12, 5), nn.GELU()),
        lambda: conv().eval(),
        lambda: net(lambda s, x: F.conv2d(x, s.filters), filters=nn.Parameter(torch.randn(4, 3, 3, 3))),
    ],
)
def test_a_model_with_nothing_to_fold_is_compiled_and_frozen(make):
    result = converted(model := make(), "cpu")
    module = result.model
    assert [done.name for done in result.report.passes if done.matches] == ["compile"]
    assert list(map(type, module.modules())) == list(map(type, model.modules()))
    assert not any(x.requires_grad for x in module.parameters()) and all(x.requires_grad for x in model.parameters())
    for twin in module, copy.deepcopy(module):
        assert not runs_on_torch(twin, images())
        assert_same(model, twin, images())


def test_a_model_with_no_layer_to_compile_is_left_alone():
    assert not converted(chain(nn.MaxPool2d(2), nn.ReLU()), "cpu").report.changed
    assert not converted(chain(conv(), nn.ReLU()), "cpu", exclude=["*"]).report.changed


@needs_kernels
def test_another_dtype_is_told_why_it_is_not_compiled():
    result = normopt.convert(chain(conv(), BN(8)), images(), dtype="bfloat16")
    assert "float32" in reasons(result, "compile") and "compile left the model" in result.report.shortfall.headline


@needs_kernels
@pytest.mark.parametrize("winograd", [False, True])
def test_the_planner_gets_the_option_also_in_a_copy(winograd):
    module = compiled(chain(conv()), recipe=Recipe("mine", (Compile(winograd),)))
    for twin in module, copy.deepcopy(module), pickle.loads(pickle.dumps(module)):
        assert guards_in(twin)[0].replayer._planner.winograd is winograd


@needs_kernels
def test_a_converted_model_is_compiled_once():
    model = chain(conv(), BN(8), nn.ReLU())
    result = converted(converted(model, "onnx").model, "cpu")
    assert matched(result, "compile") and not runs_on_torch(result.model, images())
    assert not converted(result.model, "cpu").report.changed
    assert converted(result.model, "cpu", recipe=Recipe("direct", (Compile(winograd=False),))).report.changed


@pytest.mark.parametrize("name", ["resnet", "nfnet"])
def test_the_module_survives_what_people_do_with_modules(name):
    x, model = images(size=32), sample(name)
    module = compiled(model, x)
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


def test_a_compiled_conv_follows_its_weight():
    first, second = (compiled(chain(conv(), nn.ReLU())) for _ in range(2))
    first.load_state_dict(second.state_dict())
    x = images()
    torch.testing.assert_close(first(x), second(x))
    prune.ln_structured(first[0], "weight", 0.5, n=1, dim=0)
    torch.testing.assert_close(first(x), torch.conv2d(x, first[0].weight, first[0].bias, 1, first[0].padding).relu())


def test_an_edit_through_data_is_noticed():
    module, x = compiled(chain(conv(bias=False))), images()
    before = module(x)
    module[0].weight.data *= 2
    torch.testing.assert_close(module(x), 2 * before)
    module[0].weight.data[:, 1:] = 0
    torch.testing.assert_close(module(x), torch.conv2d(x, module[0].weight, padding=1))


def test_a_compiled_model_that_is_put_in_training_mode_drops_out():
    module, x = compiled(chain(conv(), nn.Dropout())).train(), images()
    assert not torch.equal(warmed(module, x)(x), module(x))


@pytest.mark.parametrize("act", [nn.ReLU, nn.ReLU6])
def test_nan_tangents_and_fx_get_through(act):
    model, x = chain(conv(), act()), images()
    module = compiled(model)
    torch.testing.assert_close(*(torch.func.jvp(m, (x,), (torch.ones_like(x),)) for m in (module, model)))
    assert_same(model, torch.fx.symbolic_trace(module), x)
    x[0, 0, 3, 3] = torch.nan
    assert torch.equal(module(x).isnan(), model(x).isnan())


def test_several_threads_share_one_module():
    model = sample("densenet")
    module, inputs = converted(model, "cpu", images(size=32)).model, [images(n % 3 + 1, 32 + n) for n in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(module, inputs), strict=True):
            assert_same(model, lambda _, y=y: y, x)


def test_without_the_kernels_the_model_is_folded_and_runs_on_torch(monkeypatch, tmp_path):
    monkeypatch.setattr(backend, "_default_kernels", None)
    monkeypatch.setattr(backend._choice, "kernels", None)
    result = converted(model := chain(conv(), BN(8)), "cpu")
    assert matched(result, "fold-bn") and "not built" in reasons(result, "compile")
    assert runs_on_torch(result.model, images())
    assert_same(model, normopt.load(result.save(tmp_path / "out", []), model), images())

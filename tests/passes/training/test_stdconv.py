import pytest
import timm.layers as tl
import torch
import torch.nn.functional as F
from torch import nn
from toys import assert_same, called, chain, converted, images, matched, reasons, sample
from training import assert_trains_alike

import normopt
from normopt.layers.split_moments import SPLIT_MOMENTS

CLASSES = [tl.StdConv2d, tl.StdConv2dSame, tl.ScaledStdConv2d, tl.ScaledStdConv2dSame]
RECIPES = {"stdconv-layernorm": "layer_norm", "stdconv-split": "rsqrt", "stdconv-kernel": "var_mean"}
AXES = [1, 2, 3]


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("cls", CLASSES)
def test_trains_as_the_original_under_the_same_keys(cls, recipe):
    model, x = chain(cls(3, 8, 3, stride=2, eps=1e-3)), images(size=13)
    result = converted(model, recipe=recipe)
    names = called(result.model, x)  # which puts the kernel on its reference
    assert RECIPES[recipe] in names and "batch_norm" not in names
    assert_trains_alike(model, result.model, x, torch.float32, 1e-4)
    assert_same(model, torch.jit.script(result.model), x)


class Own(nn.Conv2d):
    """A user's class, whose weight is `spell(self, w)`."""

    def __init__(self, spell, same=False, **options):
        super().__init__(3, 8, 3, stride=2, **options)
        self.gamma = nn.Parameter(torch.ones(8))
        self.spell, self.same = spell, same

    def forward(self, x):
        x = tl.pad_same(x, self.kernel_size, self.stride) if self.same else x
        return self._conv_forward(x, self.spell(self.weight) * self.gamma.view(-1, 1, 1, 1), self.bias)


def under_the_root(w):
    var, mean = torch.var_mean(w, axis=AXES, keepdims=True, unbiased=False)
    return (w - mean) / torch.sqrt(var + 1e-3)


def unbiased_with_fan_in(w):
    var, mean = torch.var_mean(w.flatten(1), dim=1)
    scale = torch.rsqrt(var * w[0].numel() + 1e-2).view(-1, 1, 1, 1)
    return w * scale - mean.view(-1, 1, 1, 1) * scale


def added_to_std(eps):
    def spell(w):
        std, mean = torch.std_mean(w, AXES, keepdim=True)
        return 0.3 * (w - mean) / (std + eps)

    return spell


def clamped(w):
    var, mean = torch.var_mean(w, AXES, keepdim=True)
    return (w - mean) * torch.rsqrt(var.clamp(min=0.012))  # which some rows of a fresh layer are below


@pytest.mark.parametrize("spell", [under_the_root, unbiased_with_fan_in, added_to_std(1e-2), clamped])
def test_split_is_exact_wherever_eps_is(spell):
    model, x = chain(Own(spell)), images()
    result = converted(model, recipe="stdconv-split", train=True)
    assert matched(result, "stdconv-split") == ["0"] and not {"std_mean", "var_mean"} & set(called(result.model, x))
    assert_trains_alike(model, result.model, x)


@pytest.mark.parametrize("name", SPLIT_MOMENTS)
@pytest.mark.parametrize(
    ("args", "options"), [((), {}), ((False,), {}), (((0, 2), False, True), {}), ((-1,), {"correction": 2})]
)
def test_split_moments_take_torchs_arguments(name, args, options):
    x = torch.randn(3, 4, 5, dtype=torch.float64)
    x[:, 0] = 1
    results = [f(x.requires_grad_(), *args, **options) for f in (SPLIT_MOMENTS[name], getattr(torch, name))]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad((a.sin() + b.cos()).sum(), x) for a, b in results))


@pytest.mark.parametrize("recipe", ["stdconv-layernorm", "stdconv-kernel"])
@pytest.mark.parametrize(
    ("spell", "options"),
    [
        (under_the_root, {"padding": 1}),
        (under_the_root, {"same": True}),
        (unbiased_with_fan_in, {"padding": 1, "padding_mode": "reflect", "bias": False}),
    ],
)
def test_an_eps_under_the_root_needs_no_calibration(recipe, spell, options):
    model = chain(Own(spell, **options))
    result = converted(model, recipe=recipe, train=True)
    assert [(site.module, site.error) for site in result.report.passes[0].matches] == [("0", None)]
    with torch.no_grad():  # as training may: eps now matters
        model[0].weight.mul_(0.05)
    result.model.load_state_dict(model.state_dict())
    assert_trains_alike(model, result.model, images(size=15))


def test_an_eps_added_to_the_std_is_calibrated_and_the_error_reported():
    model, x = sample("std_mean"), images(size=32)
    result = normopt.convert(model, (x,), recipe="stdconv-layernorm", train=True)
    assert len(sites := result.report.passes[0].matches) == 3 and "is not exact" in " ".join(result.report.notices)
    old, new = model[0].double(), result.model[0].double()
    assert new.root_eps == pytest.approx(2 * 1e-5 * old.weight.std().item(), rel=0.3)

    def error():
        with torch.no_grad():
            return float((new(x.double()) - (y := old(x.double()))).abs().max() / y.abs().max())

    calibrated, new.root_eps = error(), 1e-5
    assert sites[0].error / 4 < calibrated < sites[0].error * 4 and calibrated < error() / 4


def test_a_calibration_beyond_the_tolerance_is_refused():
    model = chain(Own(added_to_std(1e-2)))
    refused = converted(model, recipe="stdconv-layernorm")
    assert "leaves an error of" in reasons(refused, "stdconv-layernorm") and not refused.report.changed
    assert normopt.convert(model, (images(),), "onnx", "stdconv-layernorm", rtol=0.1).report.changed


@pytest.mark.parametrize("target", ["cpu", "cuda", "onnx"])
def test_no_default_recipe_calibrates(target):
    result = normopt.convert(sample("std_mean"), (images(size=32),), target, train=True)
    assert not result.report.passes[0].matches and "stdconv-split" in result.report.passes[0].refusals[0].detail


def detached(w):
    var, mean = torch.var_mean(w.detach(), AXES, keepdim=True)
    return (w - mean) / (var + 1e-5).sqrt()


@pytest.mark.parametrize(
    ("spell", "reason"),
    [
        (detached, "passes gradients in a way of its own"),
        (lambda w: w / torch.std_mean(w, AXES, keepdim=True)[0], "is not a gain times"),
        (lambda w: w - w.mean(AXES, keepdim=True), "is not a gain times"),
        (lambda w: F.layer_norm(w, [3, 3]), "is not a gain times"),
    ],
)
def test_what_only_resembles_standardisation_is_refused(spell, reason):
    assert reason in reasons(converted(chain(Own(spell)), recipe="stdconv-layernorm"), "stdconv-layernorm")

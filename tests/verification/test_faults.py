"""The proof of the verifier: every planted fault is caught, and every correct conversion passes."""

import copy

import pytest
import timm
import timm.layers as tl
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.optimization import fuse
from toys import BN, chain, conv, images, sample

import normopt
from normopt.guards.entries import bare


class Rewired(nn.Module):
    def __init__(self, inner, function):
        super().__init__()
        self.inner, self.function = inner, function

    def forward(self, x):
        return self.function(self.inner, x)


def build():
    model = chain(
        conv(), BN(8), nn.ReLU(), tl.ScaledStdConv2d(8, 8, 3, eps=1e-5), nn.GELU(), nn.AvgPool2d(3, 1, 1),
        conv(8, 8, padding_mode="reflect"), nn.GroupNorm(2, 8), nn.LeakyReLU(0.1), nn.AdaptiveAvgPool2d(5),
        nn.Flatten(), nn.Linear(200, 10),
    )  # fmt: skip
    return model


def set_to(index, name, value):
    return lambda m: setattr(m[index], name, value)


def replace(index, layer):
    return lambda m: m.__setitem__(index, layer)


def rewire(index, function):
    return lambda m: m.__setitem__(index, Rewired(m[index], function))


def unbiased(layer, x):
    var, mean = torch.var_mean(layer.weight, (1, 2, 3), keepdim=True, correction=1)
    return F.conv2d(
        x, (layer.weight - mean) * layer.gain * layer.scale / (var + layer.eps).sqrt(), layer.bias, padding=1
    )


def eps_on_std(layer, x):
    std, mean = torch.std_mean(layer.weight, (1, 2, 3), keepdim=True, correction=0)
    return F.conv2d(x, (layer.weight - mean) * layer.gain * layer.scale / (std + layer.eps), layer.bias, padding=1)


# Each fault, and the module that must be named for it.
FAULTS = {
    "BN eps": (set_to(1, "eps", 1e-3), "1"),
    "StdConv eps": (set_to(3, "eps", 1e-4), "3"),
    "GroupNorm eps": (set_to(7, "eps", 1e-3), "7"),
    "unbiased variance": (rewire(3, unbiased), "3"),
    "eps on the std": (rewire(3, eps_on_std), "3"),
    "lost conv bias": (set_to(0, "bias", None), "0"),
    "lost head bias": (set_to(11, "bias", None), "11"),
    "lost mean": (lambda m: m[1].running_mean.zero_(), "1"),
    "lost gain": (lambda m: m[3].gain.fill_(1), "3"),
    "lost sign": (lambda m: m[1].weight.abs_(), "1"),
    "lost activation": (replace(2, nn.Identity()), "2"),
    "lost norm": (replace(1, nn.Identity()), None),
    "norm applied twice": (rewire(1, lambda bn, x: bn(bn(x))), None),
    "std for variance": (lambda m: m[1].running_var.sqrt_(), "1"),
    "batch statistics": (lambda m: m[1].train(), "1"),
    "tanh GELU": (replace(4, nn.GELU("tanh")), "4"),
    "leaky slope": (set_to(8, "negative_slope", 0.11), "8"),
    "scale on the wrong axis": (lambda m: m[6].weight.mul_(torch.linspace(0.99, 1.01, 8).view(1, 8, 1, 1)), "6"),
    "transposed kernel": (lambda m: m[0].weight.copy_(m[0].weight.mT.clone()), "0"),
    "padding mode": (set_to(6, "padding_mode", "replicate"), "6"),
    "padding counted": (set_to(5, "count_include_pad", False), "5"),
    "padding on one side": (rewire(0, lambda c, x: F.conv2d(F.pad(x, (0, 2, 0, 2)), c.weight, c.bias)), "0"),
    "group count": (set_to(7, "num_groups", 4), "7"),
    "fixed pooling kernel": (replace(9, nn.AvgPool2d(4, 2)), "9"),
    "flattened in another layout": (rewire(10, lambda f, x: f(x.permute(0, 2, 3, 1))), "10"),
    "one channel off": (lambda m: m[1].bias[5].add_(0.01), "1"),
    "channels shifted by one": (lambda m: m[1].weight.copy_(m[1].weight.roll(1)), "1"),
    "one weight off": (lambda m: m[6].weight[1, 2, 0, 0].add_(0.01), "6"),
    "1% in one layer": (lambda m: m[0].weight.mul_(1.01), "0"),
    "1% that the next norm cancels": (lambda m: [p.mul_(1.01) for p in m[6].parameters()], "6"),
    "weights rounded to bfloat16": (lambda m: m[0].weight.copy_(m[0].weight.bfloat16()), "0"),
    "NaN": (lambda m: m[11].bias[3].fill_(torch.nan), "11"),
    "infinity": (lambda m: m[11].bias[3].fill_(torch.inf), "11"),
    "only the last item": (rewire(11, lambda fc, x: torch.cat([fc(x)[:-1], fc(x)[:1]])), None),
    "shape that broadcasts": (rewire(11, lambda fc, x: fc(x)[None]), "11"),
    "structure": (rewire(11, lambda fc, x: (fc(x),)), None),
    "dtype": (rewire(11, lambda fc, x: fc(x).double()), None),
    "crash": (replace(11, nn.Linear(3, 3)), None),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_caught(name):
    plant, culprit = FAULTS[name]
    model, x = build(), images(3)
    candidate = copy.deepcopy(model)
    assert normopt.verify(model, candidate, (x,)).passed
    with torch.no_grad():
        plant(candidate)
    verdict = normopt.verify(model, candidate.eval() if name != "batch statistics" else candidate, (x,))
    assert not verdict.passed and verdict.reason
    if culprit:
        assert verdict.culprit == culprit


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["resnet", "nfnet", "bit", "densenet"])
def test_a_correct_conversion_passes(name, dtype):
    model = sample(name).to(dtype)
    result = normopt.convert(model, (images(size=32).to(dtype),))
    verdict = normopt.verify(model, result.model, (images(3, 32).to(dtype),))
    assert verdict.passed and verdict.culprit is None and len(verdict.sites) > 20


@pytest.mark.parametrize("rewriter", [fuse, lambda m: torch.jit.freeze(torch.jit.trace(m, images(size=32)))])
def test_another_tools_correct_fold_passes(rewriter):
    model = sample("resnet")
    assert normopt.verify(model, rewriter(copy.deepcopy(model)), (images(size=32),)).passed


@pytest.mark.parametrize(
    ("architecture", "parameter"),
    [
        ("test_resnet", "layer1.0.conv1.weight"),
        ("test_resnet", "layer1.0.conv2.weight"),
        ("test_resnet", "layer1.0.bn2.running_var"),
        ("test_nfnet", "stages.0.0.conv2.gain"),
        ("test_nfnet", "stages.0.0.conv3.weight"),
    ],
)
def test_a_fault_behind_a_zero_gain_is_caught(architecture, parameter):
    model, x = timm.create_model(architecture).eval(), images(size=32)
    candidate = copy.deepcopy(model)
    tensor = candidate.state_dict()[parameter]
    tensor.mul_(1 + 0.02 * torch.rand_like(tensor))
    assert torch.equal(model(x), candidate(x))
    verdict = normopt.verify(model, candidate, (x,))
    assert not verdict.passed and verdict.culprit == parameter.rpartition(".")[0]


@pytest.mark.parametrize(("name", "path"), [("resnet", "layer2.0.conv1"), ("nfnet", "stages.1.0.conv2")])
@pytest.mark.parametrize("target", ["onnx", "cpu"])
def test_the_culprit_is_found_in_a_converted_model(name, path, target):
    model, x = sample(name), images(size=32)
    candidate = bare(normopt.convert(model, (x,), target).model)
    candidate.get_submodule(path).weight.mul_(1.01)
    assert normopt.verify(model, candidate, (x,)).culprit == path

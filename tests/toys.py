"""Building blocks for test models, and a check that does not rely on normopt's verifier."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import normopt
from normopt import ops
from normopt.graph.modules import duplicate
from normopt.models.loading import load_model

BN = nn.BatchNorm2d

needs_kernels = pytest.mark.skipif(not ops.native_status().available, reason="the C++ kernels are not built")


def conv(cin=3, cout=8, kernel=3, **options):
    return nn.Conv2d(cin, cout, kernel, **{"padding": kernel // 2, **options})


def images(batch=2, size=12, channels=3):
    return torch.randn(batch, channels, size, size)


def randomise(model):
    """Non-trivial statistics and gains, some of them negative."""
    with torch.no_grad():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if name.endswith("running_var"):
                tensor.uniform_(0.3, 2.0)
            elif name.endswith(("running_mean", "bias")):
                tensor.normal_(0, 0.5)
            elif name.endswith(("gain", "gamma")) or (name.endswith("weight") and tensor.dim() == 1):
                tensor.uniform_(0.5, 1.5)
                tensor.view(-1)[1::3] *= -1
    return model.eval()


def net(forward, **members):
    """A model with these members, whose forward is `forward(self, x)`."""
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        setattr(model, name, member)
    return randomise(model)


def chain(*layers):
    return randomise(nn.Sequential(*layers))


def sample(name):
    return load_model(f"sample:tiny_{name}").module


def assert_same(original, candidate, *inputs, rtol=2e-5):
    """Against the original in float64, relative to each output's scale."""
    with torch.no_grad():
        expected = tree_leaves(duplicate(original).double()(*(x.to(torch.float64, copy=True) for x in inputs)))
        actual = tree_leaves(candidate(*copy.deepcopy(inputs)))
    assert len(actual) == len(expected) > 0
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(a.double(), b, rtol=0, atol=rtol * float(b.abs().max()))


def converted(model, target="onnx", x=None, **options):
    """Convert, and compare on unseen inputs of both signs at another batch size."""
    x = images() if x is None else x
    result = normopt.convert(model, (x,), target, **options)
    for shift in (-0.5, 0.5):
        assert_same(model, result.model, torch.randn(3, *x.shape[1:]) + shift)
    return result


def bn_left(result):
    return result.report.calls_after["batch_norm"]


def reasons(result, name):
    return " | ".join(site.detail for step in result.report.passes if step.name == name for site in step.refusals)


def matched(result, name):
    return [site.module for step in result.report.passes if step.name == name for site in step.matches]


def operators(model, x):
    """The names of the operators that a forward pass runs. Unlike `called`, this leaves the kernels on."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        model(x)
    return {event.name for event in profile.events()}


def called(model, *inputs):
    """The names of the torch functions that a forward pass calls."""
    names = []

    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            names.append(getattr(func, "__name__", "").strip("_"))
            return func(*args, **(kwargs or {}))

    with torch.no_grad(), Spy():
        model(*inputs)
    return names

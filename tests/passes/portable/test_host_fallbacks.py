import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import assert_same, called, chain, conv, converted, images, matched, net, reasons, sample
from training import assert_trains_alike

import normopt
from normopt.graph.rerouting import Survey
from normopt.passes.portable.host_fallbacks import HostFallbacks

CALLS = {
    **{
        f"renorm p={p} dim={dim}": lambda x, p=p, dim=dim: torch.renorm(x, p, dim, float(x[1].norm(p).detach()) / 2)
        for p in (0.5, 1, 2, 3, torch.inf)
        for dim in (0, 1, -1)
    },
    "renorm that changes nothing": lambda x: x.renorm(2, 0, maxnorm=1e3),
    "renorm in place": lambda x: (x * 1).renorm_(2, 1, 3.0),
    "weight_norm": lambda x: torch._weight_norm(x + 1, x[:, 1:2, :1, :1] + 2, 0),
    "weight_norm of the last axis": lambda x: torch._weight_norm(x.contiguous(), x[1:, 1:2, :1].contiguous(), 3),
    **{
        f"bicubic {size} {options}": lambda x, a=size, b=options: F.interpolate(x, mode="bicubic", **a, **b)
        for size in ({"size": (13, 4)}, {"size": 1}, {"size": (7, 20)}, {"scale_factor": 1.7}, {"scale_factor": 0.6})
        for options in ({}, {"align_corners": True}, {"antialias": True})
    },
    "bicubic recomputed": lambda x: F.interpolate(x, None, (1.7, 0.7), "bicubic", recompute_scale_factor=True),
    "unfold": lambda x: F.unfold(x, (3, 2), dilation=(1, 2), padding=(1, 2), stride=(2, 3)),
    "unfold one image": lambda x: F.unfold(x[1], 3),
    "sliding windows": lambda x: x.unfold(2, 3, 2).unfold(-2, size=4, step=3),
    "fold": lambda x: F.fold(x.reshape(2, 18, 12), (5, 8), (3, 2), (1, 2), (1, 2), (2, 3)),
    "fold one image": lambda x: F.fold(x.reshape(27, 16), 6, 3),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_substitute_has_torchs_values_and_gradients(name):
    x = torch.randn(2, 3, 8, 9, dtype=torch.float64)
    x[0], x[:, 0] = 0, 0  # slices without a norm
    expected = CALLS[name](x.requires_grad_())
    with Survey(HostFallbacks.substitutes, nn.Identity()) as survey:
        actual = CALLS[name](x)
    assert survey.found
    torch.testing.assert_close(actual, expected, rtol=1e-10, atol=1e-12)
    direction = torch.randn_like(expected)
    gradients = [torch.autograd.grad(y, x, direction) for y in (actual, expected)]
    torch.testing.assert_close(*gradients, rtol=1e-9, atol=1e-9)


class Constrained(nn.Conv2d):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, p=2, dim=0, maxnorm=0.4)
        return super().forward(x)


MODELS = {
    "sample": lambda: sample("fallbacks"),
    "weight_norm hook": lambda: chain(torch.nn.utils.weight_norm(conv())),
    "weights overwritten": lambda: chain(Constrained(3, 8, 3)),
    "embedding": lambda: net(
        lambda s, x: x + s.table(torch.tensor([0, 2, 2])).sum(), table=nn.Embedding(4, 5, max_norm=0.5)
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_trains_as_the_original_without_the_call(name):
    model, x = MODELS[name](), images(size=32)
    result = normopt.convert(model, (x,), "tpu", train=True, audit=False)
    assert matched(result, "host-fallbacks") and not {"renorm", "weight_norm"} & set(called(result.model, x))
    assert_trains_alike(model, result.model, x)


def test_the_result_copies_pickles_and_converts_again():
    model, x = chain(conv(), nn.Upsample(17, mode="bicubic")), images()
    result = converted(model, recipe="train-tpu")
    assert isinstance(result.model[1], nn.Upsample)
    for twin in (copy.deepcopy(result.model), pickle.loads(pickle.dumps(result.model))):
        assert "interpolate" not in called(twin, x)
        assert_same(model, twin, x)
    assert_same(model, torch.jit.script(result.model), x)
    assert not converted(result.model, recipe="train-tpu").report.changed


def test_other_methods_are_covered():
    model = net(lambda s, x: s.forward_features(x) * 2, conv=conv())
    type(model).forward_features = lambda self, x: self.conv(x).renorm(2, 0, 1.0)
    assert "renorm" not in called(converted(model, recipe="train-tpu").model.forward_features, images())


def test_a_call_that_only_another_resolution_makes():
    def forward(self, x):
        table = self.table.weight[None, None]
        return x + (table if x.shape[2:] == table.shape[2:] else F.interpolate(table, x.shape[2:], mode="bicubic"))

    model = net(forward, table=nn.Embedding(12, 12))
    result = converted(model, recipe="train-tpu")
    assert "interpolate" not in called(result.model, images(size=17))
    assert_same(model, result.model, images(size=17))


def test_an_excluded_module_keeps_its_call():
    model = net(lambda s, x: s.conv(x).renorm(2, 0, 1.0), conv=Constrained(3, 8, 3))
    result = converted(model, recipe="train-tpu", exclude=["conv"])
    assert "--exclude" in reasons(result, "host-fallbacks") and not result.report.changed


def test_every_format_holds_the_substitutes(tmp_path):
    result = normopt.convert(sample("fallbacks"), (images(size=32),), "onnx", "train-tpu", train=True)
    result.save(tmp_path, ["onnx", "pt2", "torchscript"])
    assert [file.dynamic_batch and file.verdict.passed for file in result.report.files] == [True] * 3


def test_windows_that_are_written_to_stay_a_view():
    def forward(self, x):
        y = self.conv(x)
        y.unfold(2, 3, 3)[..., 0].clamp_(-50, 50)
        return y

    model = net(forward, conv=conv())
    result = converted(model, "tpu", audit=False)
    assert "has a view of" in reasons(result, "host-fallbacks")
    assert_same(model, result.model, images() * 300)

"""The module with its guards, under torch-xla. The audit sees it without them."""

import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import BN, chain, conv, images, matched, net, sample

import normopt
from normopt.formats import stablehlo
from normopt.formats.jax.format import WITHOUT_TPU
from normopt.targets.tpu import audit
from normopt.targets.tpu.parcel import pack

pytestmark = pytest.mark.skipif(bool(audit.missing()), reason=str(audit.missing()))


def on_xla(function):
    return stablehlo.worker.call("builtins:eval", "__import__('pickle').loads(parcel)()", {"parcel": pack(function)})


def watched_call(model, x):
    """The output, the operators that XLA was given, what left the device, and the state of the generators."""
    import torch_xla
    from torch_xla.core import xla_model
    from torch_xla.debug import metrics

    x = x.to("xla")
    torch_xla.sync(wait=True)
    torch_xla.manual_seed(1)
    torch.manual_seed(1)
    metrics.clear_all()
    y = model(x)
    left = metrics.executed_fallback_ops()
    left += [name for name in ("TransferFromDeviceTime", "CompileTime", "ExecuteTime") if metrics.metric_data(name)]
    seeds = xla_model.get_rng_state(), torch.rand(()).item()
    operators = torch_xla._XLAC._get_xla_tensors_text([y])
    return y.detach().cpu(), operators, left, seeds


def calls(model, plan):
    model = model.to("xla")
    return [watched_call(model.train(train), x) for train, x in plan]


@pytest.mark.parametrize(("name", "train"), [("nfnet", False), ("fallbacks", False), ("fallbacks", True)])
def test_the_rewritten_layers_run_and_nothing_goes_to_the_host(name, train):
    model, plan = sample(name), [(train, images(size=32)), (False, images(1, 37))]
    converted = normopt.convert(model, (plan[0][1],), "tpu", train=train, audit=False).model
    for (y, operators, left, _), (_, x) in zip(on_xla(lambda: calls(converted, plan)), plan, strict=True):
        assert not left and "convolution" in operators and "batch_norm" not in operators
        torch.testing.assert_close(y, model(x), rtol=1e-4, atol=1e-4)


def noisy(self, x):
    y = self.drop(self.body(x))
    mask = torch.zeros(y.shape, device=x.device)
    mask[:, :2] = y[:, :2]
    if self.training:
        mask += torch.rand(y.shape, device=x.device) + torch.rand(1).to(x.device)
    return F.adaptive_avg_pool2d(y + mask, 4)


@pytest.mark.parametrize("train", [False, True])
def test_no_call_of_a_loaded_model_falls_back_or_takes_other_random_numbers(train, tmp_path):
    """Without `train`, the original's layers serve the calls in training mode."""
    model = net(noisy, body=chain(conv(), BN(8)), drop=nn.Dropout())
    normopt.convert(model, (images(),), "tpu", train=train, audit=False).save(tmp_path, [])
    loaded = normopt.load(tmp_path, model)
    plan = [(False, images(size=13)), (False, images(size=15)), (True, images(size=13))]
    found, expected = on_xla(lambda: [calls(module, plan) for module in (loaded, model)])
    for (y, _, left, seeds), (wanted, _, originals, wanted_seeds) in zip(found, expected, strict=True):
        assert not left and "aten::_adaptive_avg_pool2d" in originals and seeds == wanted_seeds
        torch.testing.assert_close(y, wanted, rtol=1e-4, atol=1e-4)


def by_device(self, x):
    y = self.conv(x)
    return F.adaptive_avg_pool2d(y if x.device.type == "xla" else self.norm(y), 5)


def by_data(self, x):
    return by_device(self, self.scale(x))


@pytest.mark.parametrize("forward", [by_device, by_data])
def test_the_check_takes_the_path_that_the_code_takes_on_xla(forward):
    scale = net(lambda self, x: x / x.max().item())
    model, plan = net(forward, conv=conv(), norm=BN(8), scale=scale), [(False, images())]
    result = normopt.convert(model, (images(),), "tpu", audit=False)
    assert matched(result, "fold-bn")
    models = result.model, model
    [(y, _, left, _)], [(wanted, *_)] = on_xla(lambda: [calls(module, plan) for module in models])
    assert "aten::_adaptive_avg_pool2d" not in left
    torch.testing.assert_close(y, wanted, rtol=1e-4, atol=1e-4)


def test_a_new_process_trains_on_xla_after_converting(tmp_path):
    """Nothing may start autograd's engine, or XLA, whether torch-xla has been imported yet or not."""
    script = """
import sys, torch, torch.nn.functional as F, normopt
from normopt.sample_models.custom import StdMeanConv2d
model = torch.nn.Sequential(StdMeanConv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Flatten())
x, before = torch.randn(2, 3, 6, 6), model[0].weight.clone()
normopt.convert(model, (x,), train=True, recipe="stdconv-layernorm")
normopt.convert(model, (x,), "tpu", train=True, audit=False).save("out", [])
assert "torch_xla" not in sys.modules
import torch_xla
model = normopt.load("out", model)
assert not torch_xla._XLAC._xla_runtime_is_initialized()
optimizer = torch.optim.SGD(model.to("xla").train().parameters(), lr=0.1)
F.cross_entropy(model(x.to("xla")), torch.arange(2).to("xla")).backward()
optimizer.step()
assert not torch.equal(model[0].weight.cpu(), before)
"""
    subprocess.run([sys.executable, "-P", "-c", script], cwd=tmp_path, env=os.environ | WITHOUT_TPU, check=True)


def test_the_check_of_a_new_call_leaves_the_running_statistics_alone():
    model, x = chain(conv(), BN(8), nn.AdaptiveAvgPool2d(5)), images()
    converted = normopt.convert(model, (x,), "tpu", train=True, audit=False).model

    def buffers_after_a_call(module):
        module.to("xla").train()(x.to("xla"))
        return [buffer.cpu() for buffer in module.buffers()]

    torch.testing.assert_close(*on_xla(lambda: [buffers_after_a_call(module) for module in (converted, model)]))


@pytest.mark.parametrize(
    "triple", [lambda x: x.mul_(3), lambda x: x.data.mul_(3), lambda x: setattr(x, "data", x.data * 3)]
)
def test_a_folded_gain_that_is_changed_shows_at_the_next_call(triple):
    model, x = sample("nfnet"), images(size=32)
    converted = normopt.convert(model, (x,), "tpu", audit=False).model

    @torch.no_grad()
    def before_and_after(module, x):
        before = module(x).cpu()
        triple(module.stages[0][0].skipinit_gain)
        return before, module(x).cpu()

    found = on_xla(lambda: before_and_after(converted.to("xla"), x.to("xla")))
    torch.testing.assert_close(found, before_and_after(model, x), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(*found, atol=1e-2)

import copy
import functools
import pickle
import random

import pytest
import torch
import torch.nn.functional as F
from timm.layers import GroupNormAct, StdConv2d
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import BN, assert_same, chain, conv, converted, images, net
from training import assert_trains_alike, sgd_step

import normopt
from normopt import ops
from normopt.graph.rerouting import Rerouting
from normopt.layers.training_calls import KERNELS
from normopt.ops.native import conv2d

pytestmark = pytest.mark.skipif(not ops.native_status().available, reason="the kernels are not built")
SHAPE = 2, 16, 48, 48  # large enough for the pool


def nodes(y):
    found, pending = set(), [y.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in found:
            found.add(node)
            pending += [source for source, _ in node.next_functions]
    return {type(node).__name__ for node in found}


CALLS = {
    "relu": (lambda x, gate: F.relu(x), "_Activation"),
    "relu in place": (lambda x, gate: (F.relu(x, True), x)[1], "_Activation"),
    "relu6": (lambda x, gate: nn.ReLU6()(x * 4), "_Activation"),
    "gelu": (lambda x, gate: F.gelu(x), "_Activation"),
    "tanh gelu": (lambda x, gate: F.gelu(x, approximate="tanh"), "_Activation"),
    "silu in place": (lambda x, gate: (F.silu(x, inplace=True), x)[1], "Silu"),
    "another clamp": (lambda x, gate: F.hardtanh(x, 0, 1), "Hardtanh"),
    "in a view": (lambda x, gate: (F.relu(x[:, :, 1:], True), x)[1], "CopySlices"),
    "a gate": (lambda x, gate: x * gate, "_Multiply"),
    "a gate first": (lambda x, gate: gate * x, "_Multiply"),
    "a square": (lambda x, gate: x * x, "_Multiply"),
    "a number": (lambda x, gate: x * 0.3, "_Multiply"),
    "a number in place": (lambda x, gate: (x.mul_(1.7), x)[1], "_Multiply"),
    "a mask": (lambda x, gate: x * (gate > 0), "Mul"),
    "a sum": (lambda x, gate: x + x.flip(0).contiguous(), "_Add"),
    "a shift": (lambda x, gate: x + gate[0], "_Add"),
    "a weighted sum": (lambda x, gate: torch.add(x, gate, alpha=2), "Add"),
    "a wider result": (lambda x, gate: x + gate.expand(3, -1, -1, -1, -1), "Add"),
    "linear": (lambda x, gate: F.linear(x, gate.flatten().repeat(9).view(6, 48), gate[0, :6, 0, 0] * 1), "_Conv2d"),
    "linear on channels": (lambda x, gate: F.linear(x.permute(0, 2, 3, 1), gate.flatten(1)).relu_(), "_Conv2d"),
    "a mean": (lambda x, gate: x.mean((2, 3)), "_ImageMean"),
    "a mean that gates": (lambda x, gate: x * x.mean([-2, -1], keepdim=True), "_ImageMean"),
}


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(("function", "node"), CALLS.values(), ids=CALLS)
def test_a_call_gives_torchs_values_layout_and_two_derivatives(function, node, layout):
    leaves = torch.randn(SHAPE).to(memory_format=layout).requires_grad_(), torch.randn(2, 16, 1, 1, requires_grad=True)

    def results(substitutes):
        with Rerouting(substitutes):
            y = function(leaves[0].clone(), leaves[1])
        differentiate = functools.partial(torch.autograd.grad, inputs=leaves, materialize_grads=True)
        first = differentiate(y.sin().sum(), retain_graph=True)
        again = differentiate(y.sin().sum(), create_graph=True)[0]
        return y, *first, *differentiate(again.square().sum())

    actual, expected = results(KERNELS), results({})
    assert any(name.startswith(node) for name in nodes(actual[0]))
    assert actual[0].stride() == expected[0].stride()
    for a, b in zip(actual, expected, strict=True):
        torch.testing.assert_close(a, b, rtol=0, atol=1e-5 * float(b.detach().abs().max()))


def block(self, x):
    x = self.stem(x)
    y = self.norm(self.conv(self.act(x) * 0.8))
    return F.conv2d(y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid() + x, self.last.weight)


def residual_net(forward=block):
    layers = {
        "stem": conv(3, 16),
        "act": nn.GELU(),
        "conv": conv(16, 16),
        "norm": GroupNormAct(16, 4, act_layer="silu"),
    }
    return net(forward, **layers, gate=nn.Conv2d(16, 16, 1), last=nn.Conv2d(16, 4, 1, bias=False))


@pytest.fixture(scope="module")
def pair():
    model = residual_net()
    return model, normopt.convert(model, (images(2, 8),), train=True, tune=False).model


def test_every_layer_of_a_step_is_on_a_kernel(pair):
    model, result = pair
    used = nodes(result(images(2, 48)))
    assert {"_Conv2dBackward", "_GroupNormActBackward", "_ActivationBackward", "_AddBackward"} <= used
    assert not used & {"ConvolutionBackward0", "NativeGroupNormBackward0", "MulBackward0", "MeanBackward1"}
    assert_trains_alike(model, result, images(2, 48), torch.float32, 1e-4)
    assert not any(done.refusals for done in converted(model, "cpu", train=True).report.passes)


def test_the_result_is_an_ordinary_module(pair):
    model, result = pair
    assert isinstance(result.conv, nn.Conv2d)
    compiled = torch.compile(copy.deepcopy(result), backend="eager", fullgraph=True)
    for module in (compiled, converted(result, "cpu").model):
        assert_same(model, module, images(2, 48))
    assert_same(model.conv, pickle.loads(pickle.dumps(result.conv)), torch.randn(SHAPE))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_may_run_a_modules_code_again(reentrant):
    def checkpointed(self, x):
        return checkpoint(block, self, x, use_reentrant=reentrant) if x.requires_grad else block(self, x)

    model = residual_net(checkpointed)
    assert_trains_alike(model, converted(model, "cpu", train=True).model, images(2, 48), torch.float32, 1e-4)


def test_a_checkpoint_may_call_a_fused_norm_from_inside_the_model_or_from_outside():
    def forward(self, x):
        return checkpoint(lambda y: self.last(self.act(self.bn(y))), self.conv(x), use_reentrant=False)

    model = net(forward, conv=conv(), bn=BN(8), act=nn.SiLU(), last=conv(8))
    result = converted(model, "cpu", train=True).model
    assert result.bn.fused == "silu"
    assert_trains_alike(model, result, images(), torch.float32, 1e-4)
    x = torch.randn(2, 8, 5, 5, requires_grad=True)
    result(images()).sum().backward()
    found = [torch.autograd.grad(checkpoint(m.bn, x, use_reentrant=False).sin().sum(), x) for m in (model, result)]
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("position", range(3))
def test_a_wrong_gradient_of_a_convolution_is_caught(monkeypatch, position):
    def wrong(*args):
        return [g * 1.01 if i == position else g for i, g in enumerate(right(*args))]

    right = conv2d.__globals__["_backward"]
    monkeypatch.setitem(conv2d.__globals__, "_backward", wrong)
    with pytest.raises(normopt.CheckFailed, match=f"conv2d's gradient {position} on the kernel of 0"):
        normopt.convert(chain(conv(), BN(8)), (images(),), train=True)


@pytest.fixture(scope="module")
def fused_pair():
    model = chain(conv(3, 16, bias=False), BN(16), nn.SiLU(), StdConv2d(16, 16, 3), nn.GroupNorm(2, 16), nn.GELU())
    model.extend([conv(16, 16), nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 4, 1)])
    return model.eval(), converted(model, "cpu", train=True, tune=False).model


def copies(pair):
    return [copy.deepcopy(module).train() for module in pair]


def test_the_first_step_under_autocast_reaches_every_weight(fused_pair):
    x, modules = images(2, 24), copies(fused_pair)
    for module in modules:
        with torch.autocast("cpu", torch.bfloat16):
            y = module(x)
        y.float().square().sum().backward()
    for theirs, ours in zip(*(module.parameters() for module in modules), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, rtol=0, atol=0.1 * float(theirs.grad.abs().max()))


@pytest.mark.parametrize("order", [1, -1])
def test_a_fused_optimizer_resumes_from_the_other_models_state(fused_pair, order):
    def step(module, optimizer):
        optimizer.zero_grad()
        module(x).square().sum().backward()
        optimizer.step()

    x, (first, second) = images(), copies(fused_pair)[::order]
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9, fused=True) for m in (first, second)]
    step(first, optimizers[0])
    second.load_state_dict(first.state_dict())
    optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    step(first, optimizers[0])
    step(second, optimizers[1])
    torch.testing.assert_close(dict(second.state_dict()), dict(first.state_dict()))


def test_a_fused_optimizer_refuses_a_gradient_that_it_would_mix_up(fused_pair):
    weight = copies(fused_pair)[1][0].weight
    weight.grad = torch.randn(weight.shape)
    with pytest.raises(normopt.CheckFailed, match="another memory layout"):
        torch.optim.Adam([weight], fused=True).step()


@pytest.mark.parametrize("options", [{"target": "onnx"}, {"target": "cpu", "train": True}])
def test_a_trained_result_is_converted_again_as_the_original_would_be(fused_pair, options):
    model, result = copies(fused_pair)
    sgd_step(result, images(), torch.ones(2, 1, 1, dtype=torch.long))()
    model.load_state_dict(result.state_dict())
    theirs, ours = (converted(module.eval(), **options) for module in (model, result))
    assert ours.report.calls_after == theirs.report.calls_after
    assert_same(model, ours.model, images())
    assert result[1].fused == "silu"  # the caller's module is left as it was


def test_a_result_with_a_new_head_keeps_its_tied_and_frozen_weights_when_converted_again():
    model = chain(conv(), BN(8), nn.SiLU(), conv(8, 8), conv(8, 8), conv(8, 4))
    model[4].weight = model[3].weight
    result = converted(model, "cpu", train=True).model
    result[0].requires_grad_(False)
    result[5] = conv(8, 2)
    again = converted(result, "cpu", train=True).model
    assert again[4].weight is again[3].weight
    assert [again[i].weight.requires_grad for i in (0, 3, 5)] == [False, True, True]


def test_a_result_can_be_scripted(fused_pair):
    assert_same(fused_pair[0], torch.jit.script(fused_pair[1]), images())


def test_a_trace_and_an_export_keep_group_norms_digits():
    model, x = chain(conv(), nn.GroupNorm(2, 8), conv(8, 8)), images(size=40)
    nn.init.constant_(model[0].bias, 20)
    result = normopt.convert(model, (x,), train=True, tune=False).model
    for program in (torch.jit.trace(result, x), torch.export.export(result, (x,)).module()):
        assert_same(model, program, x)


def test_a_librarys_operator_of_the_same_name_is_left_alone():
    torch.library.define("toy_training::relu", "(Tensor x) -> Tensor")
    torch.library.impl("toy_training::relu", "CompositeImplicitAutograd", lambda x: F.leaky_relu(x, 0.1))
    x = torch.randn(SHAPE, requires_grad=True).clone()
    with Rerouting(KERNELS):
        y = torch.ops.toy_training.relu(x)
    assert torch.equal(y, F.leaky_relu(x, 0.1))


def test_a_model_may_draw_from_pythons_generator_in_training():
    def forward(self, x):
        return self.conv(x) * (random.uniform(0.5, 1.5) if self.training else 1)

    assert converted(net(forward, conv=conv()), "cpu", train=True).report.changed

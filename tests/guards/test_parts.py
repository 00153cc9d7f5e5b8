"""A part of a converted module that is used on its own does what that part of the original does."""

import copy
import functools
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor
from torchvision.ops import Conv2dNormActivation
from toys import BN, assert_same, chain, conv, converted, images, net, sample

import normopt


@pytest.mark.parametrize("target", ["cpu", "cuda", "onnx"])
@pytest.mark.parametrize("name", ["resnet", "nfnet", "densenet"])
@torch.no_grad()
def test_each_layer_and_block(name, target):
    model, given = sample(name), {}
    module = converted(model, target, images(size=32)).model
    for path, layer in model.named_modules():
        layer.register_forward_pre_hook(lambda _, inputs, path=path: given.update({path: copy.deepcopy(inputs)}))
    model(images(size=32))
    for path, inputs in dict(given).items():
        if not isinstance(functools.reduce(getattr, filter(None, path.split(".")), module), nn.Module):
            continue  # a fused norm has the name of its activation there
        ours, theirs = (each.get_submodule(path)(*copy.deepcopy(inputs)) for each in (module, model))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * float(theirs.abs().max()), msg=path)


PARTS = {
    "slice": lambda m: m[:2],
    "first": lambda m: m[0],
    "children": lambda m: nn.Sequential(*list(m.children())[:1]),
    "of a subclass": lambda m: m[3][:2],
    "compiled": lambda m: torch.compile(m[:2], backend="eager"),
    "traced": lambda m: torch.jit.trace(m[:2], images()),
    "scripted": lambda m: torch.jit.script(m[:2]),
    "features": lambda m: create_feature_extractor(m, ["0", "1", "3.0"]),
    "copied": lambda m: copy.deepcopy(m[:1]),
    "shallow copy": copy.copy,
    "pickled": lambda m: pickle.loads(pickle.dumps(m[:2])),
}


class Block(nn.Sequential):
    pass


@pytest.mark.parametrize("name", PARTS)
def test_a_part_that_is_taken_out(name):
    model = chain(conv(3, 3), BN(3), nn.ReLU(), Block(*Conv2dNormActivation(3, 8)))
    module, x = converted(model, "cpu").model, images()
    with torch.no_grad():
        torch.testing.assert_close(PARTS[name](module)(x), PARTS[name](model)(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("target", ["cpu", "cuda", "onnx"])
def test_torch_fx_traces_a_forward_that_was_rewritten(target):
    model = net(lambda s, x: s.b((s.bn(s.a(x)) * 0.5).relu()) + x, a=conv(), bn=BN(8), b=conv(8, 3))
    assert_same(model, torch.fx.symbolic_trace(converted(model, target).model), images())


def test_a_shallow_copy_has_attributes_of_its_own():
    model = net(lambda s, x: s.conv(x) * s.gain, conv=conv(), gain=2.0)
    module = converted(model).model
    twin, other = copy.copy(module), copy.copy(model)
    twin.gain = other.gain = 3.0
    assert_same(other, twin, images())
    assert_same(model, module, images())


def test_a_hook_for_all_modules():
    model, seen, x = chain(conv(), BN(8), nn.ReLU()), [], images()
    module = converted(model, "cpu").model
    with nn.modules.module.register_module_forward_hook(lambda m, x, y: seen.append(y.clone())), torch.no_grad():
        module(x), model(x)
    torch.testing.assert_close(seen[:4], seen[4:])


@pytest.mark.parametrize("breaks", [False, True])
def test_a_compiled_module_sees_a_later_change(breaks, went_back):
    def forward(self, x):
        y = self.conv(x) * self.gain
        torch._dynamo.graph_break() if breaks and torch.compiler.is_compiling() else None
        return self.body(y)

    torch.compiler.reset()
    model = net(forward, conv=conv(), gain=2.0, body=chain(conv(8, 8), BN(8)))
    module = converted(model).model
    compiled = torch.compile(module, backend="eager")
    assert_same(model, compiled, images())
    assert not went_back()
    model.gain = module.gain = 3.0
    assert_same(model, compiled, images())


def test_a_graph_module():
    model = torch.fx.symbolic_trace(net(lambda s, x: s.bn(s.conv(x)).relu() * 2, conv=conv(), bn=BN(8)))
    module, x = converted(model, "cpu").model, images()
    for twin in (module, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_same(model, twin, x)
        assert_same(model.conv, twin.conv, x)
    model.bn.eps = module.bn.eps = 0.5
    assert_same(model, module, x)


def test_replicas_are_refused_where_a_call_could_need_a_guard():
    model = net(lambda s, x, raw=0: s.conv(x) if raw else s.bn(s.conv(x)), conv=conv(), bn=BN(8))
    with pytest.raises(normopt.CheckFailed, match="DataParallel's replicas have no guards"):
        converted(model).model._replicate_for_data_parallel()


def test_a_compiled_module_is_freed():
    module = copy.deepcopy(converted(chain(conv(), BN(8))).model)
    torch.compile(module, backend="eager")(images())
    weight = weakref.ref(module[0].weight)
    del module
    gc.collect()
    assert weight() is None

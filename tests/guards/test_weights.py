"""An edit of a weight has the effect that it has on the original, however it is made; or it is refused."""

import copy
import gc
import io
import types

import numpy as np
import pytest
import torch
from replay.planning import plans_of
from torch import nn
from torch.nn.utils import parameters_to_vector, parametrizations, prune, vector_to_parameters
from toys import BN, assert_same, chain, conv, images, needs_kernels, net

import normopt
from normopt.graph import watch
from normopt.guards.entries import guards_in
from normopt.ops import seals

pytestmark = needs_kernels


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def warmed(model, **options):
    module = normopt.convert(model, (images(),), tune=False, **options).model
    for _ in range(3):
        module(images())
    assert plans_of(guards_in(module)[0].replayer)
    return module


def classifier(classes=4000):
    return chain(conv(), BN(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, classes))


def _swap(x):
    torch.utils.swap_tensors(x, nn.Parameter(x * 2, requires_grad=False))


EDITS = {
    "data": lambda x: x.data[5].fill_(9),
    "numpy": lambda x: x.detach().numpy().__setitem__((5, 1), 90),
    "dlpack": lambda x: np.copyto(torch.from_dlpack(x.detach()).numpy()[5], 9),
    "storage": lambda x: x.untyped_storage().__setitem__(163, 66),
    "shared memory": lambda x: x.share_memory_().data[5].fill_(9),
    "a view of itself": lambda x: setattr(x, "data", x.data[:1].expand_as(x)),
    "swapped": _swap,
}


@pytest.mark.parametrize("classes", [10, 4000], ids=["compared", "sealed"])
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_that_torch_does_not_count(name, classes):
    model = classifier(classes)
    module = warmed(model)
    for _ in range(2):  # of the plan's weight, and then of the layer's
        EDITS[name](model[5].weight), EDITS[name](module[5].weight)
        assert_same(model, module, images())
        model[5].weight.data, module[5].weight.data = (model[5].weight.data * 0.5 for _ in range(2))
        assert_same(model, module, images())


@pytest.mark.parametrize("hold", [lambda x: x.numpy(), lambda x: torch.from_dlpack(x)], ids=["numpy", "dlpack"])
def test_a_view_that_is_held_across_calls(hold):
    model = classifier()
    module = warmed(model)
    views = [hold(each[5].weight.detach()) for each in (model, module)]
    for row in range(3):
        for _ in range(30):
            module(images())
        for view in views:
            view[row] = 9
        assert_same(model, module, images())


def test_a_read_that_breaks_the_seals_costs_no_memory():
    model = chain(conv(3, 64), BN(64), nn.ReLU(), conv(64, 64), BN(64))
    module = warmed(model)
    torch.save(module.state_dict(), io.BytesIO())
    assert_same(model, module, images())
    snapshot = guards_in(module)[0].original.snapshots[module[3]]["weight"]
    assert seals.address(snapshot) == seals.address(module[3].weight)


def test_this_torch_lets_its_tensors_be_watched_at_a_glance():
    assert watch._layout() is not None


def test_without_seals_or_a_glance(monkeypatch):
    monkeypatch.setattr(seals, "seal", lambda *_, **__: False)
    monkeypatch.setattr(watch, "_layout", lambda: None)
    model = classifier()
    module = warmed(model)
    model[5].weight.data[5] = module[5].weight.data[5] = 9
    assert_same(model, module, images())


FOLLOWED = {
    "scaled": lambda m: m[0].weight.mul_(3),
    "a filter zeroed": lambda m: m[0].weight.data[2].zero_(),
    "masked": lambda m: m[0].weight.mul_(torch.arange(216).view(8, 3, 3, 3) % 2),
    "a statistic": lambda m: m[1].running_mean.data[3].add_(1),
    "a new statistic": lambda m: setattr(m[1], "running_var", torch.ones(8)),
    "a new gain": lambda m: setattr(m[1], "weight", nn.Parameter(torch.ones(8))),
    "a patch": lambda m: setattr(m[2], "forward", torch.tanh),
    "weight norm": lambda m: parametrizations.weight_norm(m[5]).parametrizations.weight.original0.mul_(2),
    "pruned": lambda m: prune.l1_unstructured(m[5], "weight", 0.5),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_change_to_a_rewritten_layer(name):
    model = classifier(10)
    module = warmed(model)
    FOLLOWED[name](model), FOLLOWED[name](module)
    for _ in range(4):
        assert_same(model, module, images())


REFUSED = {
    "added to": lambda m, _: m[0].weight.add_(0.1),
    "assigned": lambda m, _: m[0].weight.data[1].fill_(1),
    "the original's": lambda m, original: m[0].weight.copy_(original[0].weight),
    "one value": lambda m, _: m[0].bias.data[1:2].add_(1),
    "pruned with a hook": lambda m, _: prune.l1_unstructured(m[0], "weight", 0.5),
}


@pytest.mark.parametrize("name", REFUSED)
def test_an_edit_that_means_something_else_for_a_folded_weight(name):
    model = classifier(10)
    module = warmed(model)
    REFUSED[name](module, model)
    with pytest.raises(normopt.CheckFailed, match=r"fold-bn has rewritten 0.*Edit or train the original"):
        module(images())


TOOLS = {
    "prune": lambda m: prune.l1_unstructured(m[0], "weight", 0.5),
    "prune for good": lambda m: prune.remove(prune.ln_structured(m[0], "weight", 0.5, 1, 0), "weight"),
    "spectral norm": lambda m: torch.manual_seed(0) and parametrizations.spectral_norm(m[0]).eval(),
    "vector": lambda m: vector_to_parameters(parameters_to_vector(m.parameters()) + 1, m.parameters()),
}


@pytest.mark.parametrize("name", TOOLS)
def test_torchs_own_tools_on_a_packed_convolution(name):
    model = chain(conv(), nn.ReLU(), conv(8, 8))
    module = warmed(model)
    TOOLS[name](model), TOOLS[name](module)
    for _ in range(4):
        assert_same(model, module, images())


def test_an_edit_that_is_undone_is_fast_again(went_back):
    model = classifier(10)
    module = warmed(model)
    state = copy.deepcopy(module.state_dict())
    module[0].weight.add_(1)
    module.load_state_dict(state)
    assert_same(model, module, images())
    assert not went_back()


def test_a_weight_that_is_tied_to_a_folded_one():
    model = net(lambda s, x: s.bn(s.a(x)) + s.b(x).tanh(), a=conv(), b=conv(), bn=BN(8))
    model.b.weight = model.a.weight
    module = warmed(model)
    for each in (model, module):
        each.b.weight.mul_(2)
    assert_same(model, module, images())


@pytest.mark.parametrize("precision", ["int8", "bf16"])
def test_a_weight_of_a_rounded_layer(precision):
    model = chain(conv(), BN(8), nn.ReLU(), conv(8, 8))
    module = warmed(model, precision=precision, calibration=[images(48)] if precision == "int8" else None)
    for each in (model, module):
        each[0].weight.add_(0.1)
    assert_same(model, module, images())


def test_verify_names_the_layer_that_was_edited():
    model = classifier(10)
    module = warmed(model)
    module[0].weight.mul_(1.01)
    assert normopt.verify(model, module, (images(),)).culprit == "0"


def test_scaling_all_parameters_is_refused_as_it_misses_the_norms():
    module = warmed(classifier(10))
    for x in module.parameters():
        x.mul_(0.5)
    with pytest.raises(normopt.CheckFailed, match="Edit or train the original"):
        module(images())


def test_weights_in_memory_that_torch_has_not_allocated():
    """A write to one that had a lazy copy would crash the process."""
    model = chain(conv(3, 64), BN(64), nn.ReLU(), conv(64, 64))
    module = warmed(model)
    torch.save(module.state_dict(), file := io.BytesIO())
    module.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=True)
    for _ in range(30):
        module(images())
    for each in (model, module):
        each[0].weight.mul_(2), each[3].weight.add_(1)
    assert_same(model, module, images())


def test_a_state_dict_that_is_kept_after_it_was_saved_prevents_no_seal():
    model = classifier()
    module = warmed(model)
    gc.collect()  # of the conversion's own views
    torch.save(state := module.state_dict(), io.BytesIO())
    for _ in range(30):  # until it has a plan again, which is what reads that weight
        module(images())
    assert seals.is_sealed(module[5].weight)
    state["5.weight"].data[5] = model[5].weight.data[5] = 9
    assert_same(model, module, images())


def test_a_new_weight_for_a_rounded_layer():
    model = chain(conv(), nn.ReLU(), conv(8, 8))
    module = warmed(model, precision="bf16")
    model[2].weight = module[2].weight = nn.Parameter(torch.randn(8, 8, 3, 3))
    assert_same(model, module, images())


@pytest.mark.parametrize("target", ["cpu", "onnx"])
@pytest.mark.parametrize("bias", [False, True])
def test_a_library_that_folds_again(bias, target):
    model = chain(net(lambda s, x: s.act(s.bn(s.conv(x))), conv=conv(bias=bias), bn=BN(8), act=nn.SiLU()), conv(8, 8))
    module = normopt.convert(model, (images(),), target, tune=False).model
    for block in (model[0], module[0]):
        layer, bn = block.conv, block.bn
        statistics = bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
        layer.weight, layer.bias = nn.utils.fuse_conv_bn_weights(layer.weight, layer.bias, *statistics)
        del block.bn
        block.forward = types.MethodType(lambda s, x: s.act(s.conv(x)), block)
    assert_same(model, module, images())


def test_a_bias_for_a_folded_layer_that_had_none():
    model = net(lambda s, x: s.conv(x) * 3, conv=conv(bias=False))
    module = warmed(model)
    model.conv.bias = module.conv.bias = nn.Parameter(torch.ones(8))
    assert_same(model, module, images())

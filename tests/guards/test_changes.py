"""What is done to a converted module must have the effect that it has on the original, or be refused aloud."""

import copy
import dataclasses
import functools
import types
import warnings

import pytest
import safetensors.torch
import torch
from torch import nn
from toys import BN, assert_same, chain, conv, converted, images, net, randomise, sample

import normopt


@pytest.mark.parametrize("name", ["resnet", "nfnet", "densenet"])
@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_hook_on_any_layer_sees_what_it_sees_in_the_original(name, target, went_back):
    model, x = sample(name), images(size=32)
    module = converted(model, target, x).model

    def seen_by_a_hook(model, path):
        seen, layer = [], model.get_submodule(path)
        with layer.register_forward_hook(lambda m, _, y: seen.append(y.clone()) if m is layer else None):
            model(x)
        return seen

    with torch.no_grad():
        for path in dict(model.named_modules()).keys() & dict(module.named_modules()).keys():
            torch.testing.assert_close(seen_by_a_hook(module, path), seen_by_a_hook(model, path), rtol=1e-3, atol=1e-3)
    assert went_back()
    assert_same(model, module, x)
    assert not went_back()


def test_a_hook_on_a_block_costs_no_speed(went_back):
    module, seen = converted(sample("resnet"), "cpu", images(size=32)).model, []
    module.layer1[0].register_forward_hook(lambda *_: seen.append(1))
    module(images(size=32))
    assert seen == [1] and not went_back()


class Block(nn.Module):
    raw = False

    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.act, self.side = conv(3, 3), BN(3), nn.ReLU(), conv(3, 3)
        self.scale, self.temperature, self.taps = 0.5, nn.Buffer(torch.tensor(2.0)), []

    def forward(self, x):
        y = self.conv(x)
        return (
            y
            if self.raw or "conv" in self.taps
            else self.act(self.bn(y)) + self.scale * self.side(x) / self.temperature
        )


CHANGES = {
    "a number": lambda block: setattr(block, "scale", 1.0),
    "a flag of the class": lambda block: setattr(block, "raw", True),
    "a list": lambda block: block.taps.append("conv"),
    "a buffer, in place": lambda block: block.temperature.data.fill_(5),
    "a buffer, replaced": lambda block: setattr(block, "temperature", torch.tensor(5.0)),
    "an emptied layer's option": lambda block: setattr(block.bn, "eps", 0.5),
    "a packed layer's option": lambda block: setattr(block.side, "padding_mode", "circular"),
    "an activation": lambda block: setattr(block, "act", nn.Tanh()),
    "a norm": lambda block: setattr(block, "bn", nn.GroupNorm(1, 3)),
    "a hook that changes a result": lambda block: block.conv.register_forward_hook(lambda m, x, y: y.tanh()),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_has_its_effect(name):
    model = chain(Block())
    module = converted(model, "cpu").model
    for each in (model, module):
        CHANGES[name](each[0])
    assert_same(model, module, images())
    assert_same(model, copy.deepcopy(module), images())


def test_a_flag_that_is_set_back_is_fast_again(went_back):
    model = net(lambda s, x: s.conv(x) if getattr(s, "raw", False) else s.bn(s.conv(x)), conv=conv(), bn=BN(8))
    module = converted(model).model
    for raw in (True, False):
        model.raw = module.raw = raw
        assert_same(model, module, images())
        assert went_back() == raw


def _cut_down(layer):
    new = nn.Linear(layer.in_features, 2)
    new.load_state_dict({name: x[:2] for name, x in layer.state_dict().items()})
    return new


def _doubled(layer):
    new = nn.Linear(layer.in_features, layer.out_features)
    new.load_state_dict({name: x * 2 for name, x in layer.state_dict().items()})
    return new


@pytest.mark.parametrize(
    "make",
    [
        lambda _: nn.Linear(1152, 7),
        lambda _: nn.Linear(1152, 4),
        copy.deepcopy,
        lambda old: nn.Sequential(old, nn.Tanh()),
    ],
    ids=["new", "new and alike", "copy", "wrapper"],
)
def test_a_layer_that_took_a_fold_is_replaced(make):
    model = chain(conv(), nn.ReLU(), BN(8), nn.Flatten(), nn.Linear(1152, 4))
    module = converted(model).model
    for each in (model, module):
        torch.manual_seed(1)
        each[4] = make(each[4])
    assert_same(model, module, images())


@pytest.mark.parametrize("make", [_cut_down, _doubled])
def test_a_layer_that_is_made_from_folded_weights_is_refused(make):
    model = chain(conv(), nn.ReLU(), BN(8), nn.Flatten(), nn.Linear(1152, 4))
    module = converted(model).model
    old, module[4] = module[4], make(module[4])
    with pytest.raises(
        normopt.CheckFailed, match=r"fold-bn has rewritten 4 to do a neighbour's work.*before converting"
    ):
        module(images())
    module[4] = old
    assert_same(model, module, images())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layers", [lambda: (conv(), BN(8)), lambda: (conv(), nn.ReLU(), BN(8), nn.ReLU())])
def test_training_mode_runs_the_original_and_keeps_its_new_statistics(layers, dtype):
    model, x = chain(*layers()), images().to(dtype)
    module = converted(model, "cpu").model
    with warnings.catch_warnings(action="error"):
        for mode in (True, True, False):
            torch.testing.assert_close(module.to(dtype).train(mode)(x), model.to(dtype).train(mode)(x))


def test_a_conversion_for_training_trains_the_same_weights_on_the_way_back(went_back):
    model = chain(conv(), BN(8), nn.ReLU(), conv(8, 8)).train()
    module, x = normopt.convert(model, (images(),), train=True).model, images()
    module(x), model(x)
    assert not went_back()
    for each in (model, module):
        each[1].register_forward_hook(lambda m, x, y: y - 1)
        each(x).square().sum().backward()
    assert went_back()
    torch.testing.assert_close(module.state_dict(), model.state_dict())
    torch.testing.assert_close(module[0].weight.grad, model[0].weight.grad, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize("name", ["bit", "resnet"])
def test_a_checkpoint_of_the_original_is_loaded_rightly_or_not_at_all(name, strict):
    model, x = sample(name), images(size=32)
    module = converted(model, "cpu", x).model
    module.load_state_dict(model.state_dict(), strict=strict)
    assert_same(model, module, x)
    other = {key: value + 1 for key, value in model.state_dict().items()}
    with pytest.raises(normopt.InputError, match="seems to be the original model's"):
        module.load_state_dict(other, strict=strict)
    with pytest.raises(RuntimeError, match="Nothing was loaded"):
        nn.Sequential(module).load_state_dict({f"0.{key}": value for key, value in other.items()}, strict=strict)
    assert_same(model, module, x)


@pytest.mark.parametrize("name", ["bit", "resnet", "densenet"])
def test_the_state_dict_of_another_conversion_loads(name):
    model, x = sample(name), images(size=32)
    module = converted(model, "cpu", x).model
    state = converted(randomise(model), "cpu", x).model.state_dict()
    plain = safetensors.torch.load(safetensors.torch.save({key: value.contiguous() for key, value in state.items()}))
    module.load_state_dict(state if name == "bit" else plain)  # a BiT's keys do not tell
    module.load_state_dict(plain)
    assert_same(model, module, images(3, 40))


def test_a_new_head_loads_alone():
    model = chain(conv(), BN(8), nn.ReLU(), conv(8, 8))
    module = converted(model, "cpu").model
    for each in (model, module):
        each.load_state_dict({"3.bias": torch.ones(8)}, strict=False)
    assert_same(model, module, images())


def test_save_pretrained_writes_the_originals_layout():
    class Published(nn.Sequential):
        def save_pretrained(self):
            return self.state_dict()

    model = randomise(Published(conv(), BN(8)))
    torch.testing.assert_close(converted(model, "cpu").model.save_pretrained(), model.state_dict(), rtol=0, atol=0)


def test_a_layer_that_is_swapped_in_the_table_of_a_fused_block():
    model, x = sample("resnet"), images(size=32)
    module = converted(model, "cpu", x).model
    assert_same(model, torch.compile(module, backend="eager", fullgraph=True), x)
    for each in (model, module):
        each.layer1[0]._modules["act2"] = nn.Tanh()
    assert_same(model, module, x)


def just_converted(model):
    return normopt.convert(model, (images(),)).model


def test_layers_that_are_cut_off_before_the_first_call():
    model = net(lambda s, x: s.features(x), features=chain(conv(), BN(8), nn.ReLU()))
    module = just_converted(model)
    for each in (model, module):
        each.features = each.features[:1]
    assert_same(model, module, images())


@dataclasses.dataclass(slots=True)
class Setting:
    raw: bool = False


FLAGS = {
    "of a child": (lambda s: s.head.raw, lambda m: setattr(m.head, "raw", True)),
    "deep in a config": (lambda s: s.config.model["raw"], lambda m: m.config.model.update(raw=True)),
    "of the class": (lambda s: s.raw, lambda m: setattr(type(m), "raw", True)),
    "in slots": (lambda s: s.setting.raw, lambda m: setattr(m, "setting", Setting(True))),
}


@pytest.mark.parametrize("name", FLAGS)
def test_a_flag_wherever_it_is_kept(name):
    read, change = FLAGS[name]
    members = {"config": types.SimpleNamespace(model={"raw": False}), "setting": Setting(), "head": nn.Tanh()}
    model = net(lambda s, x: s.conv(x) if read(s) else s.bn(s.conv(x)), conv=conv(), bn=BN(8), **members)
    model.head.raw = type(model).raw = False
    module = converted(model).model
    change(model), change(module)
    assert_same(model, module, images())


def test_a_wrapper_around_forward():
    model = net(lambda s, x, raw=0: s.conv(x) if raw else s.bn(s.conv(x)), conv=conv(), bn=BN(8))
    module, x = just_converted(model), images()
    module.forward = functools.partial(module.forward, raw=1)
    torch.testing.assert_close(module(x), model(x, raw=1))


def test_a_block_that_is_used_on_its_own_or_copied():
    model = nn.Sequential(chain(Block())).eval()
    module = just_converted(model)
    for each in (model, module):
        each.append(copy.deepcopy(each[0]))
        each[0][0].scale = 2.0
    assert_same(model, module, images())
    assert_same(model, nn.Sequential(*module.children()), images())


def test_gradients_reach_a_hook_on_a_folded_layer():
    model, x = chain(conv(), BN(8), nn.ReLU(), conv(8, 8)), images()
    module, found = just_converted(model).requires_grad_(), []
    for each in (model, module):
        each[0].register_forward_hook(lambda m, x, y: found.append(y))
    torch.testing.assert_close(*(torch.autograd.grad(each(x).sum(), found[-1]) for each in (model, module)))
    with pytest.raises(normopt.CheckFailed, match=r"gradients do not reach the rewritten weights.*train=True"):
        module(x).sum().backward()


def test_the_originals_weights_that_are_put_into_a_state_dict():
    model = chain(conv(), BN(8))
    module = just_converted(model)
    state = module.state_dict()
    state.update({key: x for key, x in model.state_dict().items() if key in state})
    module.load_state_dict(state)
    assert_same(model, module, images())
    state["0.weight"] = state["0.weight"] + 1
    module.load_state_dict(state)
    with pytest.raises(normopt.CheckFailed, match=r"its `(bias|weight)` is not the original's"):
        module(images())


class Skipping(Block):
    def forward(self, x):
        y = self.conv(x)
        return self.bn(y) + y


LATER = {
    "a hook that calls a layer": lambda b: b.register_forward_hook(lambda block, given, y: y + block.conv(given[0])),
    "a hook that reads a weight": lambda b: b.conv.register_forward_hook(lambda layer, _, y: y * layer.weight.sum()),
    "a hook that sets an option": lambda b: b.register_forward_pre_hook(lambda block, _: setattr(block.bn, "eps", 0.5)),
    "another class": lambda b: setattr(b, "__class__", Skipping),
}


@pytest.mark.parametrize("name", LATER)
@torch.no_grad()
def test_code_that_is_added_to_a_block(name):
    model, x = chain(Block()), images()
    module = converted(model, "cpu").model
    LATER[name](model[0]), LATER[name](module[0])
    torch.testing.assert_close(module(x), model(x))


def test_a_forward_that_is_reloaded(monkeypatch):
    model = chain(Block())
    module = converted(model, "cpu").model
    monkeypatch.setattr(Block.forward, "__code__", Skipping.forward.__code__)
    assert_same(model, module, images())


def test_new_statistics_are_in_the_state_dict_and_an_earlier_one_takes_them_back(went_back):
    model, x = chain(conv(), BN(8), nn.ReLU()), images() * 3 + 1
    module, untrained = converted(model, "cpu").model, copy.deepcopy(model)
    before = copy.deepcopy(module.state_dict())
    module.train()(x), model.train()(x)
    torch.testing.assert_close(module.eval().state_dict(), model.state_dict())
    module.load_state_dict(before)
    went_back()
    assert_same(untrained, module, x)
    assert not went_back()


def test_casts_of_a_part_and_one_after_another():
    model, x = chain(Block(), Block()), images()
    module = converted(model, "cpu").model
    torch.testing.assert_close(module[1].double().bn(x.double()), model[1].double().bn(x.double()))
    torch.testing.assert_close(module.half().bfloat16().float()(x), model.float()(x), rtol=0, atol=0.1)

"""A recording shows one path. Every other call must be right too, and fast unless it really breaks a rewrite."""

import copy
import pickle
import random
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import BN, assert_same, bn_left, chain, conv, converted, images, net, randomise

import normopt
from normopt.guards.guard import Guard


def assert_agrees(model, module, call):
    with torch.no_grad():
        torch.testing.assert_close(call(module), call(model), rtol=1e-4, atol=1e-4)


SIZE_TESTS = {
    "len": lambda x: len(x) > 4,
    "numel": lambda x: x.numel() > 9000,
    "size equals": lambda x: x.size(-1) == 32,
    "whole shape": lambda x: x.shape[2:] == (32, 32),
    "tiles": lambda x: x.shape[-1] // 16 > 1,
    "through a float": lambda x: float(x.shape[-1]) ** 0.5 > 5.5,
    "a loop": lambda x: [1 for _ in range(x.shape[-1] // 32)],
}


@pytest.mark.parametrize("name", SIZE_TESTS)
def test_a_size_that_breaks_a_fold_takes_the_way_back(name, went_back, caplog):
    def forward(self, x):
        y = self.conv(x)
        return self.bn(y) + y if SIZE_TESTS[name](x) else self.bn(y)

    model = net(forward, conv=conv(), bn=BN(8))
    result = converted(model, "cpu")
    assert bn_left(result) == 0 and not went_back()
    assert_same(model, result.model, images(5, 32))
    assert went_back() and "fold-bn has rewritten conv" in caplog.text and "exclude=['conv']" in caplog.text
    assert_same(model, converted(model, "cpu", exclude=["conv"]).model, images(5, 32))
    assert not went_back()


def test_a_new_path_that_breaks_nothing_stays_fast_and_is_checked_once(went_back, monkeypatch):
    def forward(self, x, residual=None):
        x = F.avg_pool2d(x, 2) if x.shape[-1] > 20 else x
        y = self.bn(self.conv(x))
        return y if residual is None else y * residual

    model = net(forward, conv=conv(), bn=BN(8))
    module, checks, check = converted(model, "cpu").model, [], Guard._check
    monkeypatch.setattr(Guard, "_check", lambda *arguments: checks.append(1) or check(*arguments))
    for _ in range(2):
        assert_same(model, module, images(1, 24))
        assert_same(model, module, images(), images(channels=8))
    assert len(checks) == 2 and not went_back()


def test_a_model_that_reads_no_size_needs_no_check_at_another(monkeypatch):
    model = chain(conv(), BN(8), nn.ReLU())
    module = converted(model, "cpu").model
    monkeypatch.setattr(Guard, "_check", None)
    assert_same(model, module, images(7, 33))


OPTIONS = {
    "kwargs": (lambda s, x, **k: s.conv(x) if k.get("raw") else s.bn(s.conv(x)), {"raw": True}),
    "a number": (lambda s, x, offset=0.0: s.bn(s.conv(x) + offset), {"offset": 0.5}),
    "a number beside a size": (lambda s, x, n=0: s.bn(s.conv(x) + n).view(x.shape[0], -1), {"n": 2}),
    "a name": (lambda s, x, at="bn": {"conv": (y := s.conv(x)), "bn": s.bn(y)}[at], {"at": "conv"}),
    "another input for the norm": (
        lambda s, x, y=None: s.bn(s.conv(x) if y is None else y),
        {"y": torch.ones(2, 8, 3, 3)},
    ),
    "a weight": (lambda s, x, decay=0: s.bn(s.conv(x)) + (s.conv.weight.norm() if decay else 0), {"decay": 1}),
    "a layer's other use": (lambda s, x, twice=0: s.bn(s.bn(s.conv(x)) if twice else s.conv(x)), {"twice": 1}),
}


@pytest.mark.parametrize("target", ["cpu", "cuda", "onnx"])
@pytest.mark.parametrize("name", OPTIONS)
def test_an_option_that_breaks_a_fold(name, target, went_back):
    forward, options = OPTIONS[name]
    model, x = net(forward, conv=conv(), bn=BN(8)), images()
    result = converted(model, target)
    assert bn_left(result) == 0
    assert_agrees(model, result.model, lambda m: m(x, **options))
    assert went_back()
    assert_agrees(model, result.model, lambda m: m.forward(x))
    assert not went_back()


def test_an_option_that_a_parent_derives_or_that_goes_to_a_block_directly():
    block = net(lambda s, x, raw=0: s.conv(x) if raw else s.bn(s.conv(x)), conv=conv(), bn=BN(8))
    model, x = net(lambda s, x: s.block(x, x.shape[-1] // 30), block=block), images(size=32)
    module = converted(model).model
    assert_agrees(model, module, lambda m: (m(x), m.block(x, 1), m.block(x)))


class Tapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.Sequential(conv(), BN(8)), nn.Sequential(conv(8, 8), BN(8))

    def up_to(self, x, depth):
        return self.layers[:depth](x)

    def forward(self, x):
        return self.head(self.layers(x))


def test_a_method_that_could_not_be_recorded_keeps_its_results_and_their_layout(went_back):
    model, x = randomise(Tapped()), images()
    result = converted(model, "cpu")
    assert bn_left(result) == 0
    assert_agrees(model, result.model, lambda m: m.up_to(x, 2).view(2, -1))
    assert not went_back()
    for twin in (result.model, copy.deepcopy(result.model), pickle.loads(pickle.dumps(result.model))):
        assert_agrees(model, twin, lambda m: m.up_to(x, 1).view(2, -1))
    assert_agrees(model.double(), result.model.double(), lambda m: m.up_to(x.double(), 1))


def test_a_view_on_a_path_that_the_data_chooses():
    def forward(self, x):
        y = self.body(x)
        return y.view(2, -1) if x.mean() > 3 else y.flatten(1)

    model = net(forward, body=chain(conv(), BN(8)))
    result = normopt.convert(model, (images(),), "cuda")
    assert any(step.matches for step in result.report.passes if step.name == "channels-last")
    assert_same(model, result.model, images() + 5)


def test_the_check_leaves_no_trace(went_back):
    def forward(self, x, raw=0):
        self.calls += 1
        self.total += x.mean()
        y = self.conv(x.mul_(2))
        return (y if raw else self.bn(y)) + torch.randn(()) + self.total

    model, seen = net(forward, conv=conv(), bn=BN(8), act=nn.ReLU(), calls=0, total=nn.Buffer(torch.zeros(()))), []
    model.register_forward_hook(lambda *_: seen.append(1))
    module = normopt.convert(model, (images(),)).model
    seen.clear()
    for raw in (0, 1, 0):
        assert_agrees(model, module, lambda m, raw=raw: torch.manual_seed(1) and m(images(3), raw))
    assert module.calls == model.calls == 3 and len(seen) == 6


def test_a_number_that_is_new_on_every_call_is_not_checked_for_ever(monkeypatch):
    model, x = net(lambda s, x, t=0.0: s.bn(s.conv(x)) + t, conv=conv(), bn=BN(8)), images()
    module, checks, check = converted(model).model, [], Guard._check
    monkeypatch.setattr(Guard, "_check", lambda *arguments: checks.append(1) or check(*arguments))
    for t in range(1, 20):
        assert_agrees(model, module, lambda m, t=t: m(x, t))
    assert len(checks) == 8


def test_once_the_weights_are_others_a_call_that_breaks_a_fold_is_refused():
    module, other = (converted(net(OPTIONS["kwargs"][0], conv=conv(), bn=BN(8))).model for _ in range(2))
    module.load_state_dict(other.state_dict())
    assert_same(other, module, images())
    with pytest.raises(normopt.CheckFailed, match=r"exclude=\['conv'\].*another conversion's weights"):
        module(images(), raw=True)


class Sized(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = conv(), BN(8)

    def forward(self, x):
        y = self.conv(x)
        return y if x.shape[-1] > 30 else self.bn(y)


class Clipped(nn.Module):
    def forward(self, x):
        return x.clamp(max=2) if x.max() > 2 else x


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "capture",
    [
        lambda module, x: torch.jit.trace(module, x),
        lambda module, x: torch.jit.script(module),
        lambda module, x: torch.export.export(module, (x,)).module(),
        lambda module, x: torch.compile(module, backend="eager", fullgraph=x.shape[-1] < 30),
        lambda module, x: torch.vmap(lambda item: module(item[None])[0]),
    ],
    ids=["trace", "script", "export", "compile", "vmap"],
)
def test_torchs_own_tracers_get_a_right_program(capture):
    model = randomise(Sized())
    module = converted(model).model
    for size in (12, 20, 32):
        torch.compiler.reset()
        assert_same(model, capture(module, images(size=size)), images(size=size))


def test_a_further_conversion_keeps_the_way_back():
    model = randomise(Sized())
    folded = converted(model, recipe="fold-bn").model
    for module in (
        converted(folded, "cpu").model,
        converted(folded).model,
        converted(nn.Sequential(folded).eval(), "cpu").model,
    ):
        assert_same(model, module, images(size=32))


def test_hooks_that_a_call_installs_for_itself():
    def forward(self, x, taps=None):
        if taps and not self.hooked:
            self.hooked = bool(self.body[0].register_forward_hook(lambda m, x, y: found.append(y)))
        found.clear()
        return self.body(x), [found.pop()] if taps else []

    found, x = [], images()
    model = net(forward, body=chain(conv(), BN(8)), hooked=False)
    module = normopt.convert(model, (x,)).model
    for _ in range(2):
        assert_agrees(model, module, lambda m: m(x, taps=True))


def test_a_scripted_file_holds_no_path_that_a_fold_breaks(tmp_path):
    model = randomise(nn.Sequential(Sized(), Clipped()))
    normopt.convert(model, (images(),), "onnx").save(tmp_path, ["torchscript"])
    assert_same(model, torch.jit.load(tmp_path / "model.torchscript.pt"), images(size=32))


def test_the_check_uses_up_no_argument():
    def forward(self, x, generator=None, memory=None):
        if memory is not None:
            memory.seen.append(len(x))
        return self.bn(self.conv(x)) + (0 if generator is None else torch.rand((), generator=generator))

    model, x, memory = net(forward, conv=conv(), bn=BN(8)), images(), types.SimpleNamespace(seen=[])
    assert_agrees(model, converted(model).model, lambda m: m(x, torch.Generator().manual_seed(1), memory))
    assert memory.seen == [2, 2]


def test_a_branch_on_the_data_that_only_a_new_option_leads_to():
    model = net(lambda s, x, top=0: s.conv(x) if top and x.max() > top else s.bn(s.conv(x)), conv=conv(), bn=BN(8))
    module = converted(model).model
    for x in (images(), images() * 20):
        assert_agrees(model, module, lambda m, x=x: m(x, top=9))


def test_an_option_that_is_handed_down_in_an_attribute():
    def forward(self, x, raw=0):
        self.block.raw = raw
        return self.block(x)

    block = net(lambda s, x: s.conv(x) if s.raw else s.bn(s.conv(x)), conv=conv(), bn=BN(8), raw=0)
    model, x = net(forward, block=block), images()
    module = converted(model).model
    for raw in (0, 1, 0):
        assert_agrees(model, module, lambda m, raw=raw: m(x, raw))


def test_a_method_that_reaches_into_a_child():
    model, x = net(lambda s, x: s.body(x), body=net(lambda s, x: s.bn(s.conv(x)), conv=conv(), bn=BN(8))), images()
    type(model).stem = lambda s, x: s.body.conv(x)
    assert_agrees(model, converted(model).model, lambda m: m.stem(x))


def test_a_callback_is_called_once():
    model, seen = net(lambda s, x, tell=id: s.bn(s.conv(x)) + 0 * bool(tell(1)), conv=conv(), bn=BN(8)), []
    converted(model).model(images(), seen.append)
    assert seen == [1]


def test_a_view_that_only_an_option_leads_to():
    model = net(lambda s, x, flat=False: s.conv(x).view(2, -1) if flat else s.conv(x), conv=conv())
    x = images()
    assert_agrees(model, normopt.convert(model, (x,)).model, lambda m: m(x, flat=True))


def test_a_write_through_a_view_that_only_a_size_leads_to():
    def forward(self, x):
        y = self.a(x)
        if x.shape[2] > 40:
            y.flatten(1).clamp_(-1, 1)
        return self.b(y)

    model = net(forward, a=conv(), b=conv(8, 8))
    assert_same(model, normopt.convert(model, (images(),), tune=False).model, images(size=50))


def test_a_result_that_is_a_view_of_another_stays_one():
    model = net(lambda s, x: ((y := s.body(x)), y[:, 1]), body=chain(conv(), conv(8, 8)))
    whole, part = normopt.convert(model, (images(),), tune=False).model(images())
    assert not whole.zero_().any() and not part.any()


def test_the_check_draws_none_of_pythons_random_numbers():
    model = net(lambda s, x, noisy=0: s.bn(s.conv(x)) + (random.random() if noisy else 0), conv=conv(), bn=BN(8))
    x = images()
    assert_agrees(model, converted(model).model, lambda m: random.seed(0) or m(x, 1))


def test_a_layer_that_a_call_makes_is_kept():
    def forward(self, x, raw=0):
        if raw and not hasattr(self, "extra"):
            self.extra = conv(8, 8)
        return self.extra(self.conv(x)) if raw else self.bn(self.conv(x))

    module, x = converted(net(forward, conv=conv(), bn=BN(8))).model, images()
    assert torch.equal(module(x, 1), module(x, 1))


def test_a_module_that_is_converted_again_stays_fast(went_back):
    model = chain(conv(), BN(8), nn.ReLU(), conv(8, 8))
    module = converted(converted(model, "cpu").model, "cpu").model
    went_back()
    assert_same(model, module, images())
    assert not went_back()


OPTION = types.SimpleNamespace(raw=0)


def test_an_option_that_is_handed_down_in_a_global():
    def forward(self, x, raw=0):
        OPTION.raw = raw
        y = self.block(x)
        OPTION.raw = 0
        return y

    block = net(lambda s, x: s.conv(x) if OPTION.raw else s.bn(s.conv(x)), conv=conv(), bn=BN(8))
    model, x = net(forward, block=block), images()
    module = converted(model).model
    for raw in (0, 1, 0):
        assert_agrees(model, module, lambda m, raw=raw: m(x, raw))

"""A module that has a plan stays an ordinary module."""

import copy
import functools
import itertools
import numbers
import pickle
import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import tv_tensors
from toys import BN, assert_same, chain, conv, images, needs_kernels, net, operators

import normopt
from normopt import ops
from normopt.graph.state import unchanged
from normopt.guards.entries import guards_in
from normopt.replay.replayer import PLANNED_CALL

pytestmark = needs_kernels
SETTINGS = types.SimpleNamespace(gain=1.0)


def plans(module, part=None):
    """The programs that stand for the whole of the module's calls, or of this part's."""
    kept = guards_in(module)[0].replayer._plans.get(module if part is None else part, ())
    return [planned.plan for planned, _ in kept if planned.watch.holds()]


def runs_torch(module, *inputs):
    """Whether torch convolves in this call."""
    return "aten::convolution" in operators(lambda _: module(*inputs), None)


def warmed(module, x):
    for _ in range(PLANNED_CALL):
        module(x.clone())
    return module


def with_head(head, /, **members):
    """A model whose forward ends in `head(self, features)`, and its conversion."""
    model = net(lambda self, x: head(self, self.body(x)), body=chain(conv(), BN(8), nn.ReLU()), **members)
    return model, normopt.convert(model, images(), tune=False).model


@pytest.fixture(autouse=True)
def _no_grad():
    """The gradient mode is part of a signature, and `assert_same` must meet the plan."""
    with torch.no_grad():
        yield


@pytest.fixture
def pair():
    model = chain(conv(), BN(8), nn.ReLU(), conv(8, 8), nn.GroupNorm(2, 8), nn.GELU(), nn.Linear(12, 5))
    module = warmed(normopt.convert(model, images(), tune=False).model, images())
    assert len(plans(module)) == 1
    return model, module


def test_the_report_says_whether_calls_are_replayed():
    model, _ = with_head(lambda self, y: y[y.sum((1, 2, 3)) > -1e9])
    refused = normopt.convert(model, images(), tune=False).report.passes[-1]
    assert refused.name == "compile" and "decides the shape" in refused.refusals[0].detail
    assert [site.detail for site in refused.matches] == ["in parts, with Python between them"]
    assert normopt.convert(model.body, images(), tune=False).report.passes[-1].matches
    assert not guards_in(normopt.convert(model.body, images(), tune=False, skip=["replay"]).model)[0].replayer


def test_a_cache_that_only_the_original_has_filled_does_not_count_against_the_plan():
    class Biased(nn.Module):
        def __init__(self):
            super().__init__()
            self.biases, self.cache = nn.Parameter(torch.randn(4)), {}
            self.register_buffer("places", torch.randint(4, (8, 1, 1)))

        def forward(self, x):
            if str(x.device) not in self.cache:
                self.cache[str(x.device)] = self.biases[self.places]
            return x + self.cache[str(x.device)]

    model, x = chain(conv(), BN(8), nn.ReLU(), Biased(), conv(8, 4)), images()
    model(x)
    assert model[3].cache
    result = normopt.convert(model, x, tune=False)
    assert result.report.passes[-1].matches and plans(warmed(result.model, x))


def test_a_recurrent_model_keeps_its_program_when_a_check_runs_torchs_lstm():
    def forward(self, x):
        return self.lstm(self.body(x).flatten(2).mT)[0]

    model, x = net(forward, body=chain(conv(), BN(8)), lstm=nn.LSTM(8, 32, batch_first=True)), images()
    module = normopt.convert(model, x, tune=False).model
    with torch.no_grad(), unchanged(module):
        nn.LSTM.forward(module.lstm, torch.randn(2, 5, 8))
    assert plans(module)
    assert_same(model, module, x)


def test_one_program_serves_each_size_from_the_first_call():
    model = chain(conv(stride=2), BN(8), nn.ReLU(), nn.MaxPool2d(2), conv(8, 4), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    module = normopt.convert(model, images(1), tune=False).model
    assert not runs_torch(module, images(1))
    assert_same(model, module, torch.randn(2, 3, 9, 20))  # which is compared with the code, as its axes are new
    for shape in (1, 3, 4, 3), (7, 3, 31, 5), (3, 3, 12, 12):
        x = torch.randn(shape)
        assert not runs_torch(module, x)
        assert_same(model, module, x)
    assert len(plans(module)) == 1
    with pytest.raises(RuntimeError, match="too small"):
        module(torch.randn(1, 3, 2, 2))


def test_another_path_gets_another_program():
    model, module = with_head(lambda self, y: y * 2 if y.shape[-1] % 2 else -y)
    for size in 12, 13, 14, 15, 16, 17:
        assert_same(model, module, images(size=size))
    assert len(plans(module)) == 2 and not runs_torch(module, images(size=21))


def _wide_by_table(y):
    try:
        return {n: n > 60 for n in range(99)}[y.shape[-1]]
    except Exception:
        return False


WIDE = {
    "isinstance": lambda y: isinstance(y.shape[-1], int) and y.shape[-1] > 60,
    "abstract class": lambda y: isinstance(y.shape[-1] / 2, numbers.Real) and y.shape[-1] > 60,
    "type of a size": lambda y: type(y.shape[-1]) is int and y.shape[-1] > 60,
    "type of a tensor": lambda y: type(y) is torch.Tensor and y.shape[-1] > 60,
    "table": _wide_by_table,
}


@pytest.mark.parametrize("name", WIDE)
def test_a_path_that_starts_beyond_the_sizes_that_were_compared(name):
    is_wide = WIDE[name]
    model, module = with_head(lambda self, y: -y if is_wide(y) else y)
    for size in 13, 14, 15, 61, 62:
        assert_same(model, module, images(size=size))
    assert not isinstance(torch.SymInt(None), int) and "__getattribute__" not in vars(torch.SymInt)


def test_a_fold_through_an_average_whose_padding_comes_from_a_size():
    def forward(self, x):
        return self.bn(F.avg_pool2d(self.conv(x), 3, 1, int(x.shape[-1] // 100)))

    model = net(forward, conv=conv(), bn=BN(8))
    module = normopt.convert(model, images(), tune=False).model
    for size in 13, 14, 101:
        assert_same(model, module, images(size=size))


def test_a_program_that_is_wrong_at_a_new_size_is_not_used():
    """To the tracer, a size's type is not int."""
    model, module = with_head(lambda self, y: y + (y.shape[-1] - 12) * (type(y.shape[-1]) is int))
    for size in 13, 14, 13, 15:
        assert_same(model, module, images(size=size))


@pytest.mark.parametrize("other", [lambda y: {"b": y}, lambda y: {"a": y, "b": y}, lambda y: {"a": y.double()}])
def test_a_program_that_returns_other_things_at_a_new_size_is_not_used(other):
    def head(self, y):
        return other(y) if (type(y.shape[-1]) is int) and y.shape[-1] > 60 else {"a": y}

    model, module = with_head(head)
    for size in 61, 13, 62, 62, 14:
        torch.testing.assert_close(module(x := images(size=size)), model(x), rtol=0, atol=1e-4)


def test_the_code_runs_once_where_a_program_is_found_wrong(capsys):
    def head(self, y):
        return y + len([print("wide")]) if (type(y.shape[-1]) is int) and y.shape[-1] > 60 else y

    module = normopt.convert(net(lambda s, x: head(s, s.conv(x)), conv=conv()), images(), tune=False).model
    module(images(size=61))
    assert capsys.readouterr().out == "wide\n"


def _tagged(y):
    y.gain = 2.0
    return y


def _written(first, second):
    return first.add_(1) + second + (first is second)


PARTS = {
    "one tensor twice": (lambda s, y: [s.conv(y)] * 2, lambda part, y: _written(*part(y))),
    "one constant twice": (lambda s, y: [s.conv.bias * 2] * 2, lambda part, y: _written(*part(y))),
    "a view of a constant": (lambda s, y: (k := s.conv.bias * 2, k[:]), lambda part, y: _written(*part(y))),
    "an attribute of its result": (lambda s, y: _tagged(s.conv(y)), lambda part, y: y * getattr(part(y), "gain", 1)),
    "an attribute of its input": (lambda s, y: s.conv(y) * getattr(y, "gain", 1), lambda part, y: part(_tagged(y))),
}


@pytest.mark.parametrize("name", PARTS)
def test_the_code_around_a_part_sees_no_difference(name):
    forward, use = PARTS[name]
    model, module = with_head(
        lambda self, y: use(self.part, y if y.sum() > -1 else -y) + y.mean(), part=net(forward, conv=conv(8, 8))
    )
    for size in 12, 12, 12, 9, 9:
        assert_same(model, module, images(size=size))


def test_programs_for_one_shape_are_bounded_and_their_parts_are_open():
    model, module = with_head(lambda self, y: y * {n: n / 7 for n in range(40)}[int(y.shape[0])])
    for batch in range(1, 21):
        assert_same(model, warmed(module, images(batch)), images(batch))
    assert len(plans(module)) == 16 and len(plans(module, module.body)) == 1
    assert not runs_torch(module, images(33))
    assert_same(model, warmed(module, x := images().contiguous(memory_format=torch.channels_last)), x)


def test_a_model_that_branches_on_its_data_runs_in_parts():
    model, module = with_head(lambda self, y: self.head(y[y.sum((1, 2, 3)) > -1e9]), head=conv(8, 2))
    assert not plans(module) and plans(module, module.body) and plans(module, module.head)
    assert not runs_torch(module, images())
    assert_same(model, module, images(5, 7))
    assert not runs_torch(module, images(3, 9))


def test_a_size_that_is_kept_in_an_attribute_stays_a_number():
    def keep(self, y):
        self.size = y.shape
        return y

    model, module = with_head(keep)
    for size in 12, 12, 9, 9, 9, 9, 12:
        assert_same(model, module, images(size=size))
        assert module.size == (2, 8, size, size) and all(type(n) is int for n in module.size)


def test_anchors_that_are_made_again_on_each_call_do_not_prevent_a_plan():
    def decode(self, y):
        self.anchors = torch.arange(y.shape[-1]) + 0.5
        return y + self.anchors

    model, module = with_head(decode)
    assert plans(warmed(module, images()))
    for size in 12, 7, 12:
        assert_same(model, module, images(size=size))
        assert type(module.anchors) is torch.Tensor and len(module.anchors) == size


def test_a_hook_without_an_effect_is_compiled_too():
    settings = {"gain": 2.0}
    model = chain(conv(), nn.ReLU(), conv(8, 4))
    module = normopt.convert(model, images(), tune=False).model
    for layer in model[0], module[0]:
        layer.register_forward_hook(lambda _, __, y: y * settings["gain"])
    assert plans(warmed(module, images()))
    settings["gain"] = 3.0
    assert_same(model, module, images())


class Hooking(nn.Module):
    """As transformers' models are."""

    def __init__(self):
        super().__init__()
        self.body = chain(conv(), BN(8))

    def forward(self, x):
        if not hasattr(self, "is_hooked"):
            self.is_hooked = bool(self.body[0].register_forward_hook(lambda *_: None))
        return self.body(x)


def test_a_model_that_hooks_itself_at_its_first_call_is_compiled_and_can_be_pickled():
    module = normopt.convert(model := Hooking().eval(), images(), tune=False).model
    for copied in lambda x: x, lambda x: pickle.loads(pickle.dumps(x)):
        twin = copied(module)
        assert not runs_torch(twin, images()) and plans(twin) and len(twin.body[0]._forward_hooks) == 1
        assert_same(model, twin, images())


class Tapping(nn.Module):
    def __init__(self, hook, flag):
        super().__init__()
        self.body, self.seen, self.hook = chain(conv(), BN(8), nn.ReLU(), conv(8, 8), nn.Tanh()), {}, hook
        vars(self).update({"is_hooked": False} if flag else {})

    def forward(self, x):
        if not getattr(self, "is_hooked", False):
            self.is_hooked = bool(self.body[4].register_forward_hook(lambda *args: self.hook(self, args[2])))
        return self.body(x)


class Extracting(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.seen = chain(conv(), BN(8), nn.ReLU(), conv(8, 8)), {}
        self.body[2].register_forward_hook(self.keep)

    def keep(self, layer, inputs, y):
        self.seen["y"] = y

    def forward(self, x):
        return self.body(x) + self.seen.pop("y")


def test_a_model_whose_own_method_is_a_hook_can_be_unpickled():
    module = normopt.convert(model := Extracting().eval(), images(), tune=False).model
    twin = pickle.loads(pickle.dumps(module))
    assert guards_in(twin)
    assert_same(model, twin, images())


def _doubled(_, y):
    return y * 2


def _tapped(self, y):
    self.seen["y"] = y


@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("hook", [_doubled, _tapped])
def test_a_model_that_hooks_itself_keeps_its_hook_and_not_the_example(hook, flag):
    module = normopt.convert(model := Tapping(hook, flag).eval(), images(), tune=False).model
    for twin in module, pickle.loads(pickle.dumps(module)):
        assert not twin.seen
        assert_same(model, twin, images())
        assert len(twin.body[4]._forward_hooks) == 1


@pytest.mark.parametrize("take", [lambda y: y.mean((0, 2, 3), True), lambda y: y.shape[-1], lambda y: float(y.mean())])
def test_the_example_is_not_the_first_call(take):
    def subtract_first(self, y):
        self.first = take(y) if self.first is None else self.first
        return y - self.first

    model, module = with_head(subtract_first, first=None)
    assert module.first is None
    for size in 9, 12, 9, 9:
        torch.testing.assert_close(module(x := images(size=size) + 1), model(x), rtol=0, atol=1e-4)


def test_the_conversion_uses_up_no_calls_of_a_warm_up():
    def warm_up(self, y):
        if self.calls >= 2:
            return y
        self.calls += 1
        return y * 2

    model, module = with_head(warm_up, calls=0)
    for _ in range(4):
        torch.testing.assert_close(module(x := images()), model(x), rtol=0, atol=1e-4)


def test_a_cache_that_is_the_same_for_any_input_is_filled():
    def shift(self, y):
        self.shift = torch.arange(8.0)[:, None, None] if self.shift is None else self.shift
        return y + self.shift

    assert plans(with_head(shift, shift=None)[1])


class Scaling(nn.Module):
    def forward(self, y, factor):
        return y * factor


@pytest.mark.parametrize("scale", [lambda _, y, n: y * n, lambda self, y, n: self.scaling(y, n)])
def test_a_fold_of_a_number_that_comes_from_a_size(scale):
    def forward(self, x):
        return self.bn(scale(self, self.conv(x), 1 + x.shape[-1] // 64))

    model = net(forward, conv=conv(), bn=BN(8), scaling=Scaling())
    module = normopt.convert(model, images(), tune=False).model
    for size in 13, 14, 70:
        assert_same(model, module, images(size=size))


class Tagged(torch.Tensor):
    scale = 2.0


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result * 2 if func is torch.conv2d else result


def test_an_input_that_carries_metadata_runs_the_program(pair):
    model, module = pair
    y = module((x := images()).as_subclass(Tagged))
    assert type(y) is Tagged and torch.equal(y.as_subclass(torch.Tensor), module(x))
    assert not runs_torch(module, x.as_subclass(Tagged))
    image = tv_tensors.Image(x)
    assert type(module(image)) is type(model(image)) and not runs_torch(module, image)


def test_a_subclass_that_could_matter_runs_the_code():
    model = net(lambda self, x: self.conv(x) * getattr(x, "scale", 1.0), conv=conv())
    module, x = normopt.convert(model, images(), tune=False).model, images()
    for kind in Tagged, Doubling:
        torch.testing.assert_close(module(x.as_subclass(kind)), model(x.as_subclass(kind)))


def test_results_are_the_callers_own(pair):
    model, module = pair
    x = images()
    first, given = module(x), x.clone()
    kept = first.clone()
    module(images()).zero_()
    assert torch.equal(first, kept) and torch.equal(x, given) and first.stride() == model(x).stride()


def test_threads_share_the_module(pair):
    model, module = pair
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda x: assert_same(model, module, x), [images(1 + n % 2) for n in range(60)]))


@torch.enable_grad()
def test_gradients_and_other_modes(pair):
    model, module = pair
    assert not runs_torch(module, images()) and len(plans(module)) == 1
    x = images().requires_grad_()
    ours, theirs = (torch.autograd.grad(m(x).square().sum(), x)[0] for m in (module, model))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * theirs.abs().max())
    with torch.inference_mode():
        assert warmed(module, images())(images()).is_inference()
    assert not module(images()).is_inference()
    with torch.autocast("cpu"):
        assert warmed(module, images())(images()).dtype is torch.bfloat16
    module.requires_grad_()
    assert module(images()).requires_grad


def test_a_tensor_that_a_hook_holds_gets_its_gradient_at_a_new_size():
    module = normopt.convert(chain(conv(), nn.ReLU(), conv(8, 8)), images(), tune=False).model
    gain = torch.ones(1, requires_grad=True)
    module[2].register_forward_hook(lambda _, __, y: y * gain)
    assert plans(warmed(module, images()))
    with torch.enable_grad():
        assert all(module(images(size=size)).requires_grad for size in (13, 13, 12, 14))


def test_copies_have_plans_of_their_own(pair):
    model, module = pair
    program = plans(module)[0].program
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert plans(warmed(twin, images())) and plans(twin)[0].program is not program
        twin[6].bias += 1
        torch.testing.assert_close(twin(x := images()), module(x) + 1)
        assert_same(model, module, images())


CHANGES = {
    "in place": lambda m: m[3].weight.mul_(2),
    "through data": lambda m: m[3].weight.data.mul_(2),
    "one bias through data": lambda m: m[6].bias.data[2:3].add_(1),
    "through NumPy": lambda m: m[4].weight.detach().numpy().__imul__(2),
    "new data": lambda m: setattr(m[6].weight, "data", m[6].weight.data * 3),
    "new parameter": lambda m: setattr(m[6], "bias", nn.Parameter(torch.ones(5), requires_grad=False)),
    "attribute": lambda m: setattr(m[4], "eps", 0.5),
    "new layer": lambda m: m.__setitem__(6, nn.Tanh()),
    "another layer": lambda m: m.append(nn.Tanh()),
    "hook": lambda m: m[6].register_forward_hook(lambda _, __, y: y * 2),
    "patch": lambda m: setattr(m[6], "forward", torch.sin),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_shows_at_the_next_call(pair, name):
    model, module = pair
    CHANGES[name](model), CHANGES[name](module)
    for _ in range(PLANNED_CALL + 1):
        assert_same(model, module, images())


def test_hooks_are_called_every_time_and_the_plan_comes_back(pair):
    _, module = pair
    seen = []
    handle = module[6].register_forward_hook(lambda *_: seen.append(1))
    for _ in range(30):
        module(images())
    assert len(seen) == 30
    handle.remove()
    for _ in range(200):
        module(images())
    assert plans(module)


def test_what_the_code_reads_is_watched(monkeypatch):
    table, array = {"shift": [0.0]}, np.ones(1, np.float32)
    model, module = with_head(lambda self, y: y * SETTINGS.gain * float(array[0]) + self.table["shift"][0], table=table)
    edits = [
        lambda: monkeypatch.setattr(SETTINGS, "gain", 2.0),
        lambda: [m.table["shift"].insert(0, 3.0) for m in (model, module)],
        lambda: array.fill(5),
    ]
    for edit in edits:
        while not plans(module):
            module(images())
        edit()
        assert_same(model, module, images())


def _counting(self, y):
    self.calls += 1
    return y


def _keeping(self, y):
    self.last = y * 2
    return y


def _logging(self, y):
    self.log.append(1)
    return y


def _printing(self, y):
    print(end="")
    return y


def _summing(self, y):
    self.total += y.mean()
    return y


_ticks = itertools.count()
_draw = functools.partial(random.random)
UNPLANNABLE = {
    "an attribute": _counting,
    "stores a tensor": _keeping,
    "a container": _logging,
    "print": _printing,
    "writes to": _summing,
    "reads computed values": lambda self, y: y if y.sum() > -1 else -y,
    "with tolist": lambda self, y: y + 0 * y.sum().tolist(),
    "random numbers": lambda self, y: y + 0 * torch.rand(1),
    "random()": lambda self, y: y + 0 * random.random(),
    "`random`": lambda self, y: y + 0 * functools.partial(random.random)(),
    "`getrandbits`": lambda self, y: y + 0 * sum(map(random.getrandbits, [8])),
    "`_draw`": lambda self, y: y + 0 * _draw(),
    "_ticks": lambda self, y: y + 0 * next(_ticks),
}


@pytest.mark.parametrize("reason", UNPLANNABLE)
def test_a_call_that_does_more_than_compute_keeps_its_code(reason):
    _, module = with_head(
        lambda self, y: self.head(self, y), calls=0, log=[], total=torch.zeros(()), head=lambda _, y: y
    )
    module.head = UNPLANNABLE[reason]
    warmed(warmed(module, images()), images())
    assert not plans(module) and reason in guards_in(module)[0].replayer.refusal(module)


def test_options_and_structured_results():
    def forward(self, x, scale=1.0, extra=None):
        y = self.body(x) * scale
        return {"y": y if extra is None else y + extra["shift"], "parts": (y[0], F.relu(-y)), "size": y.shape[1]}

    model = net(forward, body=chain(conv(), BN(8)))
    module = normopt.convert(model, images(), tune=False).model
    for _ in range(PLANNED_CALL + 1):
        for options in ({}, {"scale": 2.0}, {"scale": 3.0, "extra": {"shift": images(channels=8)}}):
            ours = module(x := images(), **options)
            torch.testing.assert_close(ours, model(x, **options), rtol=0, atol=1e-4)
    assert len(plans(module)) == 3 and ours["parts"][0].shape == (8, 12, 12)


def test_release_memory_frees_the_arena_and_keeps_the_plan():
    model = chain(conv(3, 64), nn.ReLU(), conv(64, 1))
    module, resident = normopt.convert(model, images(), tune=False).model, psutil.Process().memory_info
    module(images(1, 600))
    before = resident().rss
    ops.release_memory()
    assert before - resident().rss > 64 * 600 * 600 * 4 * 0.9 and plans(module)
    assert_same(model, module, images())


@pytest.mark.parametrize(
    "pick",
    [lambda w, n: w[[n], :], lambda w, n: w[torch.tensor([n])], lambda w, n: w[[[n, n]], [0]], lambda w, n: w[n][None]],
)
def test_an_index_that_is_computed_is_no_constant(pick):
    model, module = with_head(lambda s, y: y * pick(s.table, y.mean((0, 2, 3)).argmax()).sum(), table=torch.randn(8, 3))
    warmed(module, images() + 5)
    assert_same(model, module, images() - 5)


def test_torchs_fast_path_for_a_padded_batch():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1, mask_check=False)
    model = net(
        lambda s, x, pad: s.encoder(s.conv(x).flatten(2).mT, src_key_padding_mask=pad), conv=conv(), encoder=encoder
    )
    x, pad = images(size=4), torch.zeros(2, 16, dtype=torch.bool)
    module = normopt.convert(model, (x, pad), tune=False).model
    for length in (16, *[9] * 30):  # some are recorded
        pad[1, length:] = True
        torch.testing.assert_close(module(x, pad), model(x, pad), rtol=1e-4, atol=1e-4)

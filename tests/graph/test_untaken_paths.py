"""A recording shows one path. The converted model must be right on the others too."""

import copy
import pickle
import sys

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor
from toys import BN, assert_same, bn_left, chain, conv, converted, images, net, randomise

import normopt


def test_a_branch_on_one_batch_is_refused_by_every_export(tmp_path):
    model = net(lambda s, x: s.conv(x).tanh() if x.shape[0] == 5 else s.conv(x), conv=conv())
    converted(model).save(tmp_path, ["pt2", "torchscript", "onnx"])
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    files = (
        torch.export.load(tmp_path / "model.pt2").module(),
        torch.jit.load(tmp_path / "model.torchscript.pt"),
        lambda x: torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0]),
    )
    for file in files:
        assert_same(model, file, images(6))
        with pytest.raises(Exception, match=r"\b5\b"):
            file(images(5))


def test_a_check_that_only_raises_is_no_branch():
    def forward(self, x):
        _, channels, height, _ = x.shape
        if channels != 3 or height < 4:
            raise ValueError("not an image")
        return self.bn(self.conv(x))

    assert bn_left(converted(net(forward, conv=conv(), bn=BN(8)))) == 0


BRANCHES = {
    "before the layers": (lambda s, x: s.bn(s.conv(x / 9 if x.max() > 9 else x)), 0),
    "after the layers": (lambda s, x: y if (y := s.bn(s.conv(x))).max() < 9 else y / 9, 0),
    "one that skips the norm": (lambda s, x: s.conv(x) if x.max() > 9 else s.bn(s.conv(x)), 1),
    "one that is acted on later": (lambda s, x: _later(s, x), 1),
    "one that a helper acts on": (lambda s, x: _helper(s, x, True if x.max() > 9 else False), 1),  # noqa: SIM210
    "one that picks a layer": (lambda s, x: s.bn((s.conv, s.other)[1 if x.max() > 9 else 0](x)), 1),
    "in any()": (lambda s, x: _helper(s, x, any(t.max() > 9 for t in x)), 1),
    "in a comprehension": (lambda s, x: _given(s.conv, s.bn, x, [t for t in x if t.max() > 9]), 1),
    "after a comprehension": (lambda s, x: _given(*[f for f in (s.conv, s.bn) if f], x, bool(x.max() > 9)), 1),
    "with a :=": (lambda s, x: _given(s.conv, s.bn, x, bool((_ := x.max()) > 9)), 1),
    "one that a comprehension acts on": (lambda s, x: _in_comprehension(s, x), 1),
    "one that a nested function acts on": (lambda s, x: _in_nested(s, x), 1),
    "one that another file acts on": (lambda s, x: utils._helper(s, x, bool(x.max() > 9)), 1),
    "one that picks an item": (lambda s, x: _picking(s, x), 1),
}
utils = sys.modules[__name__]


def _in_comprehension(s, x):
    raw = True if x.max() > 9 else False  # noqa: SIM210
    return [s.conv(t) if raw else s.bn(s.conv(t)) for t in [x]]


def _in_nested(s, x):
    def run(raw):
        return s.conv(x) if raw else s.bn(s.conv(x))

    raw = True if x.max() > 9 else False  # noqa: SIM210
    return run(raw)


def _picking(s, x):
    k = 0 if x.max() > 9 else 1
    y = s.conv(x)
    return [y, s.bn(y)][k]


def _helper(s, x, raw):
    return _given(s.conv, s.bn, x, raw)


def _given(conv, bn, x, raw):
    y = conv(x)
    return y if raw else bn(y)


def _later(s, x):
    raw = False
    if x.max() > 9:
        raw = True
    y = s.conv(x)
    return y if raw else s.bn(y)


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_the_data_costs_only_the_folds_that_it_could_break(name):
    forward, left = BRANCHES[name]
    model = net(forward, conv=conv(), bn=BN(8), other=conv())
    result = converted(model, "cpu")
    assert bn_left(result) == left
    assert_same(model, result.model, images() * 20)


def _by_index(s, x):
    k = -1 if x.max() > 9 else 0
    y = s.conv(x)
    return [y, s.bn(y)][k + 1]


def _by_method(s, x):
    k = 0
    if x.max() > 9:
        x, n = x / 2, 1
        k = n
    y = s.conv(x)
    return [s.bn(y), y].pop(k)


def _by_key(s, x):
    key = "raw" if x.max() > 9 else "normed"
    y = s.conv(x)
    return {"raw": y, "normed": s.bn(y)}.get(key)


def _by_slice(s, x):
    first = 0
    if x.max() > 9:
        first += 1
    y = s.conv(x)
    return [s.bn(y), y][first:][0]


def _passing_a_tensor_on(s, x):
    if x.max() > 9:
        mean = x.mean()
        scaled = x - mean
    else:
        scaled = x * 2
    return torch.cat([s.bn(s.conv(scaled)), x], 1)


@pytest.mark.parametrize("forward", [_by_index, _by_method, _by_key, _by_slice, _passing_a_tensor_on])
def test_a_branch_may_pick_among_results_with_no_further_test(forward):
    model = net(forward, conv=conv(), bn=BN(8))
    result = converted(model, "cpu")
    assert bn_left(result) == (forward is not _passing_a_tensor_on)
    assert_same(model, result.model, images() * 20)


def test_a_branch_that_a_child_acts_on():
    def forward(s, x):
        x = s.stem(x)
        raw = False
        if x.max() > 20:
            raw = True
        return s.outer(x, raw=raw)

    outer = net(lambda s, x, raw: s.inner(x, raw), inner=net(_helper, conv=conv(8), bn=BN(8)))
    model = net(forward, stem=chain(conv(), BN(8)), outer=outer)
    result = converted(model, "cpu")
    assert bn_left(result) == 1
    assert_same(model, result.model, images() * 50)


def test_a_branch_after_a_loop_over_the_layers_costs_nothing():
    def forward(s, x):
        for layer in s.layers:
            x = layer(x)
        if x.max() > 9:
            x = x / 9
        return x

    assert bn_left(converted(net(forward, layers=chain(conv(), BN(8))))) == 0


def test_an_assertion_on_the_data_costs_nothing():
    def forward(self, x):
        if not x.isfinite().all():
            raise ValueError("no data")
        for layer in self.layers:
            x = layer(x)
        return x

    assert bn_left(converted(net(forward, layers=chain(conv(), BN(8))))) == 0


def test_a_factor_that_each_call_changes_is_no_constant():
    def forward(self, x):
        y = self.conv(x) * self.fade
        self.fade *= 0.5
        return y

    model = net(forward, conv=conv(), fade=nn.Buffer(torch.ones(())))
    module = normopt.convert(model, (images(),)).model
    for x in (images(), images()):
        torch.testing.assert_close(module(x), model(x))


def test_a_test_of_a_layers_type():
    def forward(self, x):
        found = []
        for layer in self.layers:
            x = layer(x)
            if isinstance(layer, nn.ReLU):
                found.append(x)
        return found

    assert bn_left(converted(net(forward, layers=chain(conv(), BN(8), nn.ReLU(), conv(8, 8), nn.ReLU())), "cpu")) == 0


def test_features_stays_callable_on_its_own():
    model = net(
        lambda s, x: s.fc(s.features(x).mean((2, 3))), features=chain(conv(), nn.ReLU(), BN(8)), fc=nn.Linear(8, 2)
    )
    x = images()
    torch.testing.assert_close(converted(model, "cpu").model.features(x).view(2, -1), model.features(x).view(2, -1))


def test_a_view_that_works_only_at_one_pixel():
    model = net(lambda s, x: (y := s.conv(x)).view(y.size(0), -1), conv=conv(stride=32))
    assert_same(model, converted(model, "cpu").model, images(2, 70))


class Extractor(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.found = nn.Sequential(conv(), BN(8), nn.ReLU(), conv(8, 8), BN(8)), {}
        self.body[1].register_forward_hook(lambda module, inputs, output: self.found.update(early=output))

    def forward(self, x):
        return self.body(x), self.found["early"]


def test_a_hook_that_closes_over_the_model_follows_the_copy():
    model, x = randomise(Extractor()), images()
    result = normopt.convert(model, (images(),))
    assert not model.found and bn_left(result) == 1
    with torch.no_grad():
        torch.testing.assert_close(result.model(x), model(x), rtol=1e-4, atol=1e-5)


def test_a_head_shared_by_the_levels_of_a_pyramid():
    head = net(
        lambda s, levels: [norm(s.conv(level)) for level, norm in zip(levels, s.norms, strict=True)],
        conv=conv(),
        norms=nn.ModuleList([BN(8), BN(8)]),
    )
    assert bn_left(converted(net(lambda s, x: s.head([x, F.avg_pool2d(x, 2)]), head=head))) == 0


def test_fx_graph_modules():
    assert bn_left(converted(create_feature_extractor(chain(conv(), BN(8), conv(8, 8), BN(8)), ["1", "3"]).eval())) == 0
    model = torch.fx.symbolic_trace(net(lambda s, x: (s.conv(x) * 2).relu(), conv=conv()))
    result = converted(model)
    assert result.report.changed
    for twin in (copy.deepcopy(result.model), pickle.loads(pickle.dumps(result.model))):
        assert_same(model, twin, images())
    result.model.__class__ = type("Mine", (type(result.model),), {})
    with pytest.raises(normopt.CheckFailed, match="another class"):
        result.model(images())

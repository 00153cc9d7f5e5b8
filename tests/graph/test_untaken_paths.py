"""A recording shows one path. The converted model must be right on the others too."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.models.feature_extraction import create_feature_extractor
from toys import BN, assert_same, bn_left, chain, conv, converted, images, net, randomise, reasons

import normopt

CONDITIONS = {
    "len": lambda x: 1 if len(x) > 4 else 0,
    "numel": lambda x: x.numel() > 9000,
    "batch equals": lambda x: x.shape[0] == 5,
    "size equals": lambda x: x.size(-1) == 32,
    "remainder": lambda x: x.shape[-1] % 16 == 0,
    "remainder as a truth value": lambda x: not x.shape[-1] % 16,
    "whole shape": lambda x: x.shape[2:] == (32, 32),
}


@pytest.mark.parametrize("name", CONDITIONS)
def test_a_branch_on_size(name):
    def forward(self, x):
        y = self.conv(x)
        return self.bn(y) + y if CONDITIONS[name](x) else self.bn(y)

    model = net(forward, conv=conv(), bn=BN(8))
    result = converted(model, "cpu")
    assert "branches on the input size" in reasons(result, "fold-bn")
    assert_same(model, result.model, images(5, 32))


def test_a_branch_on_the_batch_fixes_the_batch_of_every_export(tmp_path):
    result = converted(net(lambda s, x: s.conv(x).tanh() if x.shape[0] == 5 else s.conv(x), conv=conv()))
    result.save(tmp_path, ["pt2", "torchscript", "onnx"])
    assert [file.dynamic_batch for file in result.report.files] == [False] * 3


def test_a_check_that_only_raises_is_no_branch():
    def forward(self, x):
        _, channels, height, _ = x.shape
        if channels != 3 or height < 4:
            raise ValueError("not an image")
        return self.bn(self.conv(x))

    assert bn_left(converted(net(forward, conv=conv(), bn=BN(8)))) == 0


def test_an_optional_argument():
    def forward(self, x, residual=None):
        y = self.bn(self.conv(self.stem(x)))
        return self.act(y if residual is None else y + residual)

    model = net(forward, stem=chain(conv(), BN(8)), conv=conv(8, 8), bn=BN(8), act=nn.ReLU())
    result = converted(model, "cpu")
    assert bn_left(result) == 1 and "another `residual`" in reasons(result, "fold-bn")
    assert_same(model, result.model, images(), images(channels=8))


class Tapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head = nn.Sequential(conv(), BN(8)), nn.Sequential(conv(8, 8), BN(8))

    def up_to(self, x, depth):
        return self.layers[:depth](x)

    def forward(self, x):
        return self.head(self.layers(x))


def test_a_method_that_cannot_be_recorded():
    model, x = randomise(Tapped()), images()
    result = converted(model)
    assert bn_left(result) == 1
    torch.testing.assert_close(result.model.up_to(x, 1), model.up_to(x, 1))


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

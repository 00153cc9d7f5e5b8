import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import assert_same, called, chain, conv, converted, images, matched, net
from training import assert_trains_alike

import normopt
from normopt.graph.rerouting import Rerouting
from normopt.layers.adaptive_pool import POOLS

CASES = [
    *((2, shape, size) for shape in ((2, 3, 12, 12), (3, 13, 4)) for size in (5, (7, None), (3, 20))),
    (2, (1, 1, 1, 9), 5),
    (1, (2, 3, 11), 4),
    (3, (2, 2, 5, 6, 7), (2, None, 4)),
]


@pytest.mark.parametrize("kind", ["avg", "max"])
@pytest.mark.parametrize(("rank", "shape", "size"), CASES)
def test_the_substitute_has_torchs_windows_and_gradients_among_ties(kind, rank, shape, size):
    name = f"adaptive_{kind}_pool{rank}d"
    x = torch.randint(3, shape).double()
    x.view(-1)[0] = torch.inf
    expected, actual = getattr(F, name)(x.requires_grad_(), size), POOLS[name](x, size)
    torch.testing.assert_close(actual, expected)
    direction = torch.randn_like(expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, direction) for y in (actual, expected)))


@pytest.mark.parametrize(("rank", "shape", "size"), CASES)
def test_the_indices_of_maxima_are_torchs(rank, shape, size):
    pool, x = getattr(nn, f"AdaptiveMaxPool{rank}d")(size, return_indices=True), torch.randint(3, shape).float()

    def rerouted(x):
        with Rerouting(POOLS):
            return pool(x)

    assert "index_select" in called(rerouted, x)
    torch.testing.assert_close(rerouted(x), pool(x))


def test_modules_and_calls_are_rewritten_and_stay_right_at_other_resolutions():
    model = net(lambda s, x: s.pool(x) + F.adaptive_avg_pool2d(x, 5), pool=nn.AdaptiveMaxPool2d(5))
    result = converted(model)
    assert not [name for name in called(result.model, images()) if "adaptive" in name]
    assert_same(model, result.model, images(1, 23))


def test_a_size_that_is_computed_and_a_call_that_only_training_makes():
    def forward(self, x):
        y = self.conv(x)
        return F.adaptive_max_pool2d(y, [n - 5 for n in x.shape[2:]]) if self.training else y

    model = net(forward, conv=conv())
    result = converted(model, train=True)
    assert matched(result, "adaptive-pool") == ["(model)"]
    assert_trains_alike(model, result.model, images(2, 17))


def test_for_a_tpu_even_windows_get_the_substitute_at_the_sizes_that_need_it():
    model = chain(conv(), nn.AdaptiveAvgPool2d(4), nn.AdaptiveMaxPool2d((None, 1)))
    result = normopt.convert(model, (images(),), "tpu", audit=False)
    assert matched(result, "adaptive-pool") == ["1"]
    for size, expected in ((12, True), (13, False)):
        assert ("adaptive_avg_pool2d" in called(result.model, images(1, size))) == expected
    assert_same(model, result.model, images(1, 13))


def test_even_windows_are_left_alone():
    assert not matched(converted(chain(conv(), nn.AdaptiveAvgPool2d(4))), "adaptive-pool")

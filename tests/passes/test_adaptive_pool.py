import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import assert_same, called, chain, conv, converted, images, matched, net

from normopt.layers.adaptive_pool import GatherPool2d


@pytest.mark.parametrize("maximum", [False, True])
@pytest.mark.parametrize("output", [(5, 5), (7, None), (3, 20), (1, 1)])
def test_the_layer_has_torchs_windows(output, maximum):
    for shape in ((2, 3, 12, 12), (3, 13, 4), (1, 1, 1, 9)):
        x = torch.randn(shape)
        x.view(-1)[0] = torch.inf
        expected = (F.adaptive_max_pool2d if maximum else F.adaptive_avg_pool2d)(x, output)
        torch.testing.assert_close(GatherPool2d(output, maximum)(x), expected)


def test_modules_and_calls_are_rewritten_and_stay_right_at_other_resolutions():
    model = net(lambda s, x: s.pool(x) + F.adaptive_avg_pool2d(x, 5), pool=nn.AdaptiveMaxPool2d(5))
    result = converted(model)
    assert not [name for name in called(result.model, images()) if "adaptive" in name]
    assert_same(model, result.model, images(1, 23))


def test_even_windows_are_left_alone():
    assert not matched(converted(chain(conv(), nn.AdaptiveAvgPool2d(4))), "adaptive-pool")

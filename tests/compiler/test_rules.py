"""The rule of each view and operator: a program takes just the sizes at which torch gives something, and is right."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from compiler.random_models import Opened, assert_close
from toys import needs_kernels

pytestmark = needs_kernels
NAMES = [{0: "n", 2: "h", 3: "w"}]
POINTS = [dict(zip("nhw", sizes, strict=True)) for sizes in itertools.product((1, 3), range(1, 10), (1, 2, 3, 6, 8))]
WEIGHT, TABLE = torch.randn(4, 4, 3, 2), torch.randn(7, 6)

EVERY_SIZE = {
    "open slice": lambda x: x[:, 1:, 2:, ::3],
    "slice to an end": lambda x: x[..., 1:-2:2, :-1],
    "half": lambda x: x[..., x.shape[2] // 2 :, : x.shape[3] // 2],
    "select": lambda x: x[:, :, 3] + x[:, :, -5],
    "narrow": lambda x: x.narrow(2, -4, 3),
    "split": lambda x: x.split([3, x.shape[2] - 3], 2)[1],
    "chunk": lambda x: x.chunk(2, 2)[1],
    "unfold": lambda x: x.unfold(2, 3, 2),
    "expand": lambda x: x[:, :1, None].expand(-1, 3, x.shape[3] // 2, -1, -1),
    "view": lambda x: x.view(x.shape[0], 4, x.shape[2] // 3, 3, x.shape[3] // 2, 2),
    "view with -1": lambda x: x.view(-1, 3, 8),
    "unflatten": lambda x: x.unflatten(2, (-1, 2)),
    "flatten": lambda x: x.transpose(1, 2).flatten(2),
    "reshape": lambda x: x.permute(3, 0, 2, 1).reshape(2, -1, x.shape[2]),
    "convolution": lambda x: F.conv2d(x, WEIGHT, None, (2, 3), (0, 1), (2, 3)),
    "same": lambda x: F.conv2d(x, WEIGHT[..., :1], padding="same"),
    "transposed": lambda x: F.conv_transpose2d(x, WEIGHT, None, 2, 2, 1),
    "max pool": lambda x: F.max_pool2d(x, 3, 2),
    "max pool, rounded up": lambda x: F.max_pool2d(x, 3, 2, ceil_mode=True),
    "last window in the padding": lambda x: F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
    "average, rounded up": lambda x: F.avg_pool2d(x, (2, 3), 3, 1, ceil_mode=True),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, (x.shape[3], 3)),
    "halved": lambda x: F.interpolate(x, scale_factor=0.5),
    "resized": lambda x: F.interpolate(x, (math.ceil(x.shape[2] / 2), int(x.shape[3] * 1.5)), mode="bilinear"),
    "padded to a multiple": lambda x: F.pad(x, (0, x.shape[3] % 2, 0, -x.shape[2] % 4)),
    "cropped": lambda x: F.pad(x, (-1, -1, 0, -3)),
    "reflected": lambda x: F.pad(x, (1, 2, 3, 0), "reflect"),
    "replicated": lambda x: F.pad(x, (1, 2, 3, 0), "replicate"),
    "roll": lambda x: x.roll((3, -2), (2, 3)),
    "cat": lambda x: torch.cat([x, x[:, :, ::2]], 2),
    "stack": lambda x: torch.stack([x, x.mT]),
    "product": lambda x: x @ x,
    "linear": lambda x: F.linear(x, TABLE),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.flatten(2).mT] * 3),
    "norms": lambda x: F.group_norm(x, 2, eps=1.0) + F.layer_norm(x.movedim(1, -1), [4], eps=1.0).movedim(-1, 1),
    "reductions": lambda x: x.softmax(2).sum(3) + x.amax(3) + x.mean((0, 3)),
    "sliced constant": lambda x: x * 2 + TABLE[: x.shape[2], :1].view(x.shape[2], 1),
    "constant of a size": lambda x: x + torch.ones(x.shape[2] // 2, 1, 1, 1, 1),
    "distance": lambda x: x.new_ones(abs(x.shape[2] - x.shape[3]) + 1, x.shape[2] >> 1),
}


def image(point):
    return torch.randn(point["n"], 4, point["h"], point["w"])


@pytest.mark.parametrize("name", EVERY_SIZE)
def test_refused_only_where_torch_raises_or_gives_nothing(name):
    def function(inputs):
        return [EVERY_SIZE[name](inputs[0])]

    opened = Opened.of(function, [image({"n": 1, "h": 6, "w": 6})], NAMES)
    for point in POINTS:
        try:
            expected = function(inputs := [image(point)])
        except (RuntimeError, IndexError, ValueError):
            assert not opened.admits(point), point
            continue
        assert opened.admits(point) or not expected[0].numel(), (point, [x.text() for x in opened.axes.conditions()])
        if opened.admits(point):
            assert_close(opened(inputs, separate=True), expected)

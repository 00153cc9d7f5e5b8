"""Compiling takes work in step with the model, and memory in step with the input."""

import cProfile
import pstats

import pytest
import torch
import torch.nn.functional as F
from compiler.random_models import Opened, assert_close
from toys import needs_kernels

from normopt.compiler.opening import compiled
from normopt.compiler.tracing.tracer import trace

pytestmark = needs_kernels
NAMES = [{0: "n", 2: "h", 3: "w"}]
WEIGHT = torch.randn(4, 4, 3, 3) / 6
LONG = 300_000  # a matrix with this many rows and columns would take 360 GB

ALONG_AN_AXIS = {
    "pool of a sequence": lambda x: F.avg_pool1d(x.flatten(2), 2),
    "average": lambda x: F.avg_pool2d(x, 3, 1, 1),
    "maximum": lambda x: F.max_pool2d(x, 3, 2, 1),
    "adaptive": lambda x: F.adaptive_avg_pool2d(x, ((x.shape[2] + 1) // 2, (x.shape[3] + 1) // 2)),
    **{
        mode: lambda x, mode=mode: F.interpolate(x, scale_factor=2, mode=mode)
        for mode in ("nearest", "nearest-exact", "bilinear", "bicubic")
    },
    **{mode: lambda x, mode=mode: F.pad(x, [1] * 4, mode) for mode in ("reflect", "replicate", "circular")},
    "roll and flip": lambda x: x.roll((1, 1), (2, 3)).flip(2, 3),
}


@pytest.mark.parametrize("sides", [(2, LONG), (LONG, 2)], ids=["wide", "tall"])
@pytest.mark.parametrize("name", ALONG_AN_AXIS)
def test_a_long_axis(name, sides):
    def model(inputs):
        return [ALONG_AN_AXIS[name](F.conv2d(inputs[0], WEIGHT[:1, :1], padding=1))]

    inputs = [torch.randn(1, 1, *sides)]
    found = compiled(trace(model, inputs, [{}]))
    assert not found.callbacks() and sum(x.nbytes for x in found.program().constants.values()) < 3 * inputs[0].nbytes
    assert_close(Opened.of(model, inputs, NAMES)(inputs), model(inputs))


def _windows(x):
    batch, channels, height, width = x.shape
    x = F.pad(x, (0, -width % 2, 0, -height % 2)).roll(1, 2)
    y = x.unflatten(3, (-1, 2)).unflatten(2, (-1, 2)).permute(0, 2, 4, 3, 5, 1)
    rows = y.reshape(-1, 4, channels)
    y = ((rows @ rows.mT).softmax(-1) @ rows).view(y.shape).permute(0, 5, 1, 3, 2, 4)
    return y.reshape(batch, channels, *x.shape[2:])[..., :height, :width]


BLOCKS = {
    "residual": lambda x, first: x + F.conv2d(x, WEIGHT, padding=1).relu_(),
    "one long formula": lambda x, first: (x * 0.5 + first).tanh(),
    "down and up": lambda x, first: F.interpolate(F.conv2d(x, WEIGHT, None, 2, 1), x.shape[2:], mode="bilinear"),
    "growing": lambda x, first: F.conv2d(F.pad(x, (1, 2, 2, 1)), WEIGHT),
    "windows": lambda x, first: _windows(x),
    "copies": lambda x, first: x.mT.contiguous(),
    "copies that are written": lambda x, first: x.mT.contiguous().relu_(),
    "shuffles": lambda x, first: (
        torch.cat([x[:, 2:], x[:, :2] * 2], 1).unflatten(1, (2, 2)).transpose(1, 2).flatten(1, 2)
    ),
}


@pytest.mark.parametrize("name", BLOCKS)
def test_calls_grow_with_the_depth(name):
    def calls(depth):
        def model(inputs):
            x = first = inputs[0] * 2
            for _ in range(depth):
                x = BLOCKS[name](x, first)
            return x

        with cProfile.Profile() as profile:
            compiled(trace(model, [torch.randn(1, 4, 5, 6)], NAMES)).program()
        return pstats.Stats(profile).total_calls

    few, more, most = map(calls, (24, 48, 96))
    assert most - more < 2.1 * (more - few)

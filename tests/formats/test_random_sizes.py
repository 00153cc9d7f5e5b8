"""Random models that resize, pad, crop and branch on sizes: at every size in a range, each file is right or raises.

NORMOPT_THOROUGH=1 draws more models, and tries a wider range.
"""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from normopt.errors import ExportError
from normopt.formats import FORMATS
from normopt.formats.subject import Request, Subject

THOROUGH = bool(os.environ.get("NORMOPT_THOROUGH"))
LARGEST = 260 if THOROUGH else 130


def resize(draw):
    mode = draw.choice(["nearest", "nearest", "nearest-exact", "bilinear", "bicubic"])
    factor, stride = draw.choice([0.3, 0.55, 0.7, 1.1, 1.5, 2, 3]), draw.randint(2, 7)
    return draw.choice([
        lambda x, first: F.interpolate(x, scale_factor=factor, mode=mode),
        lambda x, first: F.interpolate(x, first.shape[2:], mode=mode),
        lambda x, first: F.interpolate(x, (int(x.shape[2] * factor), -(-x.shape[3] // stride)), mode=mode),
    ])  # fmt: skip


def pad(draw):
    step, canvas = draw.choice([3, 4, 8]), draw.randint(40, 90)

    def if_needed(x, first):
        return F.pad(x, (0, step - x.shape[3] % step)) if x.shape[3] % step else x

    return draw.choice([
        lambda x, first: F.pad(x, (0, -x.shape[3] % step, (1 - x.shape[2]) % step, 0)),
        lambda x, first: F.pad(x, ((canvas - x.shape[3]) // 2, 1)),
        if_needed,
    ])  # fmt: skip


def crop(draw):
    size, step = draw.randint(20, 80), draw.randint(2, 5)
    return draw.choice([
        lambda x, first: x[:, :, :size],
        lambda x, first: x[..., -size:] / x[..., -size:].shape[3],
        lambda x, first: x[:, :, 1:-1, ::step],
        lambda x, first: x[..., : x.shape[3] // step * step],
        lambda x, first: F.avg_pool2d(x, 3, 2, ceil_mode=step > 3),
    ])  # fmt: skip


def branch(draw):
    a, b = draw.randint(34, 120), draw.randint(34, 120)

    def refuse(x, first):
        if x.shape[3] > 64 + a or len(x) == 4:
            raise ValueError("not this size")
        return x

    return draw.choice([
        lambda x, first: -x if first.shape[2] == a else x,
        lambda x, first: x.flip(3) if first.shape[2] > a and first.shape[3] == b else x,
        lambda x, first: x.contiguous() if x.shape[3] > a else x,
        lambda x, first: x * 2 if first.shape[2] < 9 else x,
        lambda x, first: x + 1 if x.shape[2] > x.shape[3] + a else x,
        refuse,
    ])  # fmt: skip


class Drawn(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.conv = nn.Conv2d(1, 2, 3, padding=1)
        self.steps = [kind(draw) for kind in draw.sample([resize, resize, pad, crop, branch], 4)]

    def forward(self, first):
        x = self.conv(first)
        for step in self.steps:
            x = step(x, first)
        return x


def shapes(seed):
    draw = random.Random(seed)
    for size in range(1, LARGEST):
        yield 1, 1, size, 48
        yield 1, 1, 40, size
        yield draw.randint(1, 5), 1, draw.randint(1, LARGEST), size


def outcome(function, x):
    try:
        with torch.no_grad(), torch.jit.optimized_execution(False):
            y = function(x)
    except Exception:
        return None
    return y[0] if isinstance(y, list) else y


@pytest.mark.parametrize("seed", range(60 if THOROUGH else 6))
def test_each_file_is_right_or_raises(seed, tmp_path):
    torch.manual_seed(seed)
    model, x = Drawn(seed).eval(), torch.randn(2, 1, 40, 48)
    if outcome(model, x) is None:
        x = torch.randn(2, 1, 32, 32)
    request = Request(dynamic=("batch", "height", "width"))
    subject, files = Subject(model, (x,), (x[:1],), None, None, request), {}
    for name in ("onnx", "pt2", "torchscript"):
        try:
            FORMATS[name].export(subject, tmp_path / FORMATS[name].path)
        except ExportError as error:
            assert "takes another path" in str(error)
        else:
            files[name] = FORMATS[name].load(tmp_path / FORMATS[name].path)
    taken, answered = 0, dict.fromkeys(files, 0)
    for shape in shapes(seed) if files else ():
        x = torch.randn(shape)
        expected = outcome(model, x)
        ordinary = expected is not None and min(shape[2:]) >= 32
        taken += ordinary
        for name, file in files.items():
            if (found := outcome(file, x)) is not None:
                assert expected is not None, f"{name} answers at {shape}, where the model raises"
                where = f"{name} at {shape}: {{}}".format
                torch.testing.assert_close(found, expected, rtol=1e-4, atol=3e-4, msg=where)
                answered[name] += ordinary
    assert all(count >= 0.9 * taken for count in answered.values()), (answered, taken)

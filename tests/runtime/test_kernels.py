"""Each kernel, through a program, against torch."""

import os
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from runtime.cases import CASES, last, make
from runtime.tables import Table, expanded, permuted, run
from toys import needs_kernels

pytestmark = needs_kernels
BARRED = "", "amx_int8,amx_bf16", "amx_int8,amx_bf16,vnni,bf16,usdot", "amx_int8,vnni,byte_pairs,usdot,sdot"


@pytest.mark.parametrize("name", CASES)
def test_against_torch(name):
    table, expected = make(name)
    narrow = any(step["kernel"] == "narrow_conv" for step in table.table["steps"])
    for barred in BARRED[: 1 + 3 * narrow]:
        with mock.patch.dict(os.environ, NORMOPT_WITHOUT=barred):
            for actual in table.results():
                tolerance = 0 if narrow else 2e-5
                torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def resampled(x, shape, down, across):
    t = Table()
    t.step("resample", x=t.input(last(x)), y=t.output([len(x), *shape[2:], x.shape[1]]), down=down, across=across)
    return run(t.program().bind(()), t.examples)[0].movedim(-1, 1)


def images(count=400):
    """Each is long along one axis, where a float32 index rounds."""
    random.seed(0), torch.manual_seed(0)
    for _ in range(count):
        sizes = random.randint(1, random.choice([9, 60, 700])), random.randint(1, 9)
        yield torch.randn(1, 2, *random.sample(sizes, 2))


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_resizing_on_random_sizes(mode):
    for x in images():
        corners = None if "nearest" in mode else random.random() < 0.3
        scales = [random.choice([1.0, 2.0, 1.02, 2.04, 1.1, random.uniform(1 / n + 0.01, 3)]) for n in x.shape[2:]]
        if random.random() < 0.5:
            expected = F.interpolate(x, None, scales, mode, corners)
        else:
            scales, size = [None, None], [random.choice([n, 2 * n, random.randint(1, 3 * n)]) for n in x.shape[2:]]
            expected = F.interpolate(x, size, None, mode, corners)
        ours = {"mode": mode.removeprefix("bi").replace("-", "_"), "align_corners": bool(corners)}
        actual = resampled(x, expected.shape, *(ours | {"scale": scale} for scale in scales))
        # torch's own kernels differ in the last bit of a position, and the image's slope multiplies that.
        slope = 2 * x.abs().max().item()
        tolerance = 0 if "nearest" in mode else slope * (1e-6 + sum(x.shape[2:]) * 2**-23)
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def test_averages_on_random_sizes():
    for x in images():
        windows = [random.randint(1, min(n, 6)) for n in x.shape[2:]]
        geometry = [(n, random.randint(1, 4), random.randint(0, n // 2)) for n in windows]
        ceil_mode, counts = random.choices([False, True], k=2)
        expected = F.avg_pool2d(x, *zip(*geometry, strict=True), ceil_mode, counts)
        axes = [
            {"mode": "average", "window": n, "stride": s, "padding": p, "counts_padding": counts}
            for n, s, p in geometry
        ]
        torch.testing.assert_close(resampled(x, expected.shape, *axes), expected, atol=1e-6, rtol=0)
        expected = F.adaptive_avg_pool2d(x, [random.randint(1, 2 * n) for n in x.shape[2:]])
        adaptive = {"mode": "adaptive_average"}
        torch.testing.assert_close(resampled(x, expected.shape, adaptive, adaptive), expected, atol=1e-6, rtol=0)


def test_an_average_of_ones_is_one():
    axis = {"mode": "average", "window": 7, "stride": 1, "padding": 3, "counts_padding": False}
    assert (resampled(torch.ones(1, 2, 9, 11), (1, 2, 9, 11), axis, axis) == 1).all()


@pytest.mark.parametrize("mode", ["reflect", "replicate"])
def test_padding_on_random_sizes(mode):
    for x in images():
        top, bottom, left, right = (random.randint(-(n // 3), n - 1) for n in x.shape[2:] for _ in range(2))
        expected = F.pad(x, (left, right, top, bottom), mode)
        assert torch.equal(resampled(x, expected.shape, *({"mode": mode, "before": n} for n in (top, left))), expected)


def test_pointwise_on_random_layouts():
    """Large enough for the paths that transpose squares, and that gather short rows."""
    random.seed(0), torch.manual_seed(0)
    for _ in range(60):
        shape = [*random.choices([1, 2, 3, 4, 7, 17], k=random.randint(1, 3)), random.choice([37, 300, 1100])]
        random.shuffle(shape)
        t, axes = Table(), range(len(shape))
        orders = [random.sample(axes, len(shape)) if random.random() < 0.6 else list(axes) for _ in range(3)]
        x, factors = torch.randn(shape), torch.randn([random.choice([1, size]) for size in shape])
        factors = (factors * 9).abs().to(random.choice([torch.float32, torch.uint8, torch.int64]))
        stored = t.input(x.permute(orders[0])), t.input(factors.permute(orders[1]))
        results = [t.output([shape[n] for n in orders[2]]) for _ in range(2)]
        a, b, copy, product = (
            permuted(view, *map(order.index, axes))
            for view, order in zip((*stored, *results), (*orders, orders[2]), strict=True)
        )
        t.map("copy", copy, a), t.map("mul", product, a, expanded(b, shape))
        for actual in t.results():
            assert all(map(torch.equal, actual, (x.permute(orders[2]), (x * factors).permute(orders[2]))))

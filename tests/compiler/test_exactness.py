"""Where torch's float32 result has no rounding error, a plan's has none: code counts pixels, and compares with 1."""

import pytest
import torch
import torch.nn.functional as F
from ops.oracle import each_build
from replay.planning import plan_of
from torch import nn
from toys import needs_kernels, net

import normopt

pytestmark = needs_kernels
SPECIAL = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, 1, -1, 0.5, 3, -3, 6, 49, 2.0**-140, 2.0**100])

EXACT = {
    "sums": lambda x: (x.sum(), x.sum(1), x.sum((2, 3)), x.sum((0, 2), keepdim=True), x.sum(-1)),
    "means": lambda x: (x.mean(), x.mean(1), x.mean((2, 3)), x.mean(2), x[:, :, :3, :3].mean((2, 3))),
    "pooling": lambda x: (
        *(F.avg_pool2d(x, size, 1, size // 2, count_include_pad=size > 3) for size in (3, 5, 7)),
        F.avg_pool2d(x, (3, 2), 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, divisor_override=1),
        *(F.adaptive_avg_pool2d(x, size) for size in (1, 2, (3, 5))),
        F.max_pool2d(x, 3, 2, 1),
    ),
    "division": lambda x: (x / 49, x / 3, 49 / x, x / x, x / x.flip(3), x.div(3, rounding_mode="floor"), x**-1),
    "arithmetic": lambda x: (
        x * 0.0, x * -0.0, x + 0.0, -x, 1 - x, x - x, x.add(x.flip(2), alpha=3), x.sub(x.flip(2), alpha=0.5), x.abs(),
        torch.addcmul(x, x, x, value=2), x**2, x**3, x.sqrt(), x**0.5, x.rsqrt(),
    ),
    "bounds": lambda x: (
        x.relu(), F.relu6(x), x.clamp(-1, 1), x.clamp(2, 1), x.clamp(max=0), F.hardsigmoid(x), F.hardswish(x),
        F.leaky_relu(x, 0.25), F.hardtanh(x),
    ),
    "curves": lambda x: ((x * 1024).exp(), (x * 1024).sigmoid(), (x * 1024).tanh(), F.silu(x * 1024)),
    "rows": lambda x: ((x * 1024).softmax(1), (x * 1024).softmax(3), x @ x.mT),
    "moves": lambda x: (
        F.pad(x, (1, 2, 2, 1), "reflect"), F.pad(x, (1, 2, 0, 1), "replicate"), F.pad(x, (1, 1), value=-0.0),
        F.interpolate(x, scale_factor=1.5), F.interpolate(x, (9, 20), mode="nearest-exact"), x.roll(2, 3),
    ),
    "resizing": lambda x: tuple(
        F.interpolate(x, size, mode=mode, align_corners=corners)
        for size in ((28, 42), (31, 10)) for mode in ("bilinear", "bicubic") for corners in (False, True)
    ),
}  # fmt: skip


def whole_numbers(shape=(2, 21, 14, 21)):
    """Masks, labels in large patches, small integers, constants, and those with infinities, NaN and signed zeros."""
    labels = F.interpolate(torch.randint(0, 50, (*shape[:2], 2, 2)).float(), shape[2:])
    special = SPECIAL[torch.randint(len(SPECIAL), shape)]
    yield from ((torch.rand(shape) < share).float() for share in (0.1, 0.5, 0.97))
    yield from (labels, torch.randint(-9, 9, shape).float(), torch.full(shape, 7.0), torch.full(shape, -0.0))
    yield torch.where(
        torch.rand(shape) < 0.01, special.where(special.abs().log2().abs().nan_to_num(0, 0) < 9, 0), labels
    )


def assert_exact(ours, theirs, wide, label):
    exact = (theirs.double() == wide) | (theirs.isnan() & wide.isnan())
    torch.testing.assert_close(ours[exact], theirs[exact], rtol=0, atol=0, equal_nan=True, msg=lambda m: f"{label} {m}")


@pytest.mark.parametrize("name", EXACT)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["planes", "pixels"])
def test_whole_numbers(name, layout):
    function, inputs = EXACT[name], [x.contiguous(memory_format=layout) for x in whole_numbers()]
    for _ in each_build():
        plan = plan_of(function, inputs[3])
        for x in inputs:
            for n, results in enumerate(zip(plan([x]), function(x), function(x.double()), strict=True)):
                assert_exact(*results, f"result {n}:")


@pytest.mark.parametrize("name", ["division", "arithmetic", "moves"])
def test_special_values_keep_their_signs(name):
    x = SPECIAL[torch.randint(len(SPECIAL), (1, 4, 16, 16))]
    for _ in each_build():
        for n, (ours, theirs) in enumerate(
            zip(plan_of(EXACT[name], x.isnan() + 1.0)([x]), EXACT[name](x), strict=True)
        ):
            torch.testing.assert_close(ours, theirs, equal_nan=True)
            assert torch.equal(ours.signbit() | ours.isnan(), theirs.signbit() | theirs.isnan()), n


def test_exponentials_reach_the_ends_of_float32():
    def logarithms(x):
        return x.exp().log(), torch.stack([x, x * 0], 1).softmax(1).log()

    x = torch.linspace(-97, 88.6, 999)
    for _ in each_build():
        torch.testing.assert_close(plan_of(logarithms, x / 99)([x]), logarithms(x), rtol=1e-4, atol=1e-5)


@torch.no_grad()
def test_a_box_filter_counts_exactly():
    box = nn.Conv2d(64, 64, 3, padding=1, bias=False)
    model = net(lambda s, x: (s.box(x) / 576, s.box(x)), box=box)
    box.weight.fill_(1)
    module = normopt.convert(model, (torch.rand(1, 64, 24, 24),), tune=False).model
    for mask in ((torch.rand(1, 64, 24, 24) < 0.999).float() for _ in range(4)):
        assert all(map(torch.equal, module(mask), model(mask)))


@torch.no_grad()
def test_a_divisor_is_not_folded_into_a_box_filter():
    model = net(lambda s, x: s.box(x) / 49, box=nn.Conv2d(1, 2, 7, bias=False))
    model.box.weight.fill_(1)
    module = normopt.convert(model, (torch.rand(1, 1, 9, 9),), "onnx").model
    assert module(torch.ones(1, 1, 9, 9)).eq(1).all()

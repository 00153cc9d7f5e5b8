"""Operators that read between pixels, or say where a maximum was: against float64, on random shapes."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from compiler.test_operators import INF, NAN, after_layer, check, program_of, run, w
from normopt.kernels import Unsupported
from ops.oracle import each_build
from torchvision.ops import deform_conv2d

pytestmark = pytest.mark.usefixtures("seeded")


@pytest.fixture
def seeded():
    random.seed(0), torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_compiled(function, x, atol):
    found = program_of(function, x, {})
    assert not found.callbacks()
    for _ in each_build():
        for ours, theirs in zip(run(found, x, {}), function(x.double()), strict=True):
            torch.testing.assert_close(ours, theirs.to(ours.dtype), rtol=0, atol=atol, equal_nan=True)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize(("mode", "rank"), [*itertools.product(["bilinear", "nearest"], [2, 3]), ("bicubic", 2)])
def test_grid_sample(mode, rank, padding):
    for channels, corners in itertools.product((1, 3, 9, 70), (False, True)):
        x = torch.randn(2, channels, *random.choices([1, 2, 5, 8], k=rank))
        # Float32 holds each place exactly, so that both precisions round a half alike. Some are far outside.
        grid = torch.randint(-160, 160, (rank, 2, *random.choices([1, 3, 7], k=rank))).movedim(0, -1) / 64
        grid[0, 0, 0] *= 32
        x = x.movedim(1, -1).contiguous().movedim(-1, 1) if random.random() < 0.5 else x
        assert_compiled(lambda x: [F.grid_sample(x, grid.to(x.dtype), mode, padding, corners)], x, 1e-5)  # noqa: B023


def test_what_lies_outside_is_zero_beside_an_infinity():
    grid = torch.tensor([[[[-3.0, 0], [3e30, -3e30], [0.9, 0.9]]]])
    for channels in 1, 16:
        x = torch.ones(1, channels, 4, 4)
        x[:, :, 0, 0] = INF
        assert_compiled(lambda x: [F.grid_sample(x, grid.to(x.dtype), align_corners=False)], x, 1e-6)


@pytest.mark.parametrize("value", [NAN, INF, 3e38])
def test_a_place_that_is_not_finite_is_declined(value):
    grid = torch.zeros(1, 3, 9, 2)
    found = program_of(lambda grid: F.grid_sample(torch.ones(1, 2, 5, 5), grid, align_corners=True), grid, {})
    grid[0, 2, 8, 1] = value
    for _ in each_build():
        with pytest.raises(Unsupported, match="not finite"):
            run(found, grid, {})


@pytest.mark.parametrize("corners", [False, True])
def test_a_spatial_transformer(corners):
    def function(x):
        flat = F.affine_grid(x[:, :2, 0, :3] / 4, x.shape, corners)
        deep = F.affine_grid(x[:, :3, 0, :4], (x.shape[0], 1, 2, *x.shape[2:]), corners)
        return F.grid_sample(x.cumsum(2).cumsum(3), flat, align_corners=corners), flat, deep

    check(function)


@pytest.mark.parametrize(("groups", "parts", "stride", "dilation"), [(1, 1, 1, 1), (2, 1, 2, 1), (2, 4, (1, 2), 2)])
@pytest.mark.parametrize("has_mask", [False, True])
def test_a_deformable_convolution(groups, parts, stride, dilation, has_mask):
    def function(x):
        offset = F.conv2d(x, w(x, 12 * parts, 8, 3, 2) / 8, None, stride, (1, 2), dilation)
        mask = offset[:, ::2].sigmoid() if has_mask else None
        weight, bias = w(x, 6, 8 // groups, 3, 2), w(x, 6) if has_mask else None
        return deform_conv2d(x.cumsum(2).cumsum(3) + 9, offset, weight, bias, stride, (1, 2), dilation, mask)

    check(function)


def test_constant_places_and_masks_in_any_layout():
    def function(x):
        grid, offset, mask = w(x, 2, 5, 4, 2).transpose(1, 2), w(x, 2, 8, 3, 5), w(x, 2, 4, 3, 5)
        return F.grid_sample(x, grid, align_corners=True), deform_conv2d(x, offset, w(x, 3, 8, 2, 2), mask=mask)

    assert_compiled(function, torch.randn(2, 8, 4, 6), 2e-5)


def test_deformable_attention_sums_its_samples_as_it_takes_them():
    def function(x):
        queries = x.flatten(2).mT[:, :5]
        grids = (queries @ w(x, 8, 24) / 4).view(-1, 5, 2, 2, 3, 2).transpose(1, 2).flatten(0, 1)
        weights = (queries @ w(x, 8, 12)).view(-1, 5, 2, 6).softmax(-1).transpose(1, 2).reshape(-1, 1, 5, 6)
        levels = [y.repeat(1, 3, 1, 1).reshape(-1, 12, *y.shape[2:]) + 9 for y in (x, x[:, :, ::2, ::2])]
        samples = [F.grid_sample(y, grids[:, :, n], "bilinear", "border", False) for n, y in enumerate(levels)]
        return (torch.stack(samples, -2).flatten(-2) * weights).sum(-1)

    check(function)
    assert "Reduce" not in [type(step).__name__ for step in program_of(function, torch.randn(2, 8, 12, 10)).steps]


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_the_place_of_a_maximum_is_torchs_among_ties_and_nans(rank):
    plain, adaptive = (getattr(F, f"{kind}_pool{rank}d") for kind in ("max", "adaptive_max"))
    for _ in range(12):
        x = torch.randn(*[2] * random.randint(0, 1), random.choice([1, 5, 19]), *random.choices(range(5, 10), k=rank))
        x = torch.where(x > 2, NAN, torch.where(x < -0.3, -INF, x.round()))
        windows, sizes = random.choices([1, 2, 3], k=rank), random.choices(range(1, 12), k=rank)
        paddings = [random.randint(0, size // 2) for size in windows]
        options = windows, random.randint(1, 3), paddings, random.randint(1, 2), random.random() < 0.5, True
        assert_compiled(lambda x: (*plain(x, *options), *adaptive(x, sizes, True)), x, 0)  # noqa: B023


def test_a_dilated_window_that_steps_over_the_image_gives_minus_infinity():
    assert_compiled(lambda x: F.max_pool2d(x, 2, 1, 1, 2, return_indices=True), torch.randn(2, 5, 1, 3), 0)


def test_unpooling():
    def function(x):
        y, indices = F.max_pool2d(x, 2, return_indices=True)
        volume = F.max_pool3d(x[:, None], 2, return_indices=True)
        return F.max_unpool2d(after_layer(y), indices, 2), F.max_unpool3d(*volume, 2)

    check(function)


@pytest.mark.parametrize(
    ("function", "is_ours"),
    [
        (lambda x: F.grid_sample(x, x[:, :2].movedim(1, -1), align_corners=False), False),
        (lambda x: F.grid_sample(after_layer(x), x[:, :2].movedim(1, -1), "nearest", align_corners=False), False),
        (lambda x: F.grid_sample(x, after_layer(x)[:, :2].movedim(1, -1), align_corners=False), True),
        (lambda x: after_layer(F.interpolate(x, 7, mode="bilinear") - 0.5), True),
        (lambda x: after_layer(F.interpolate(x, 7, mode="bilinear").floor()), False),
        (lambda x: (y := F.interpolate(x, 7, mode="bilinear") * 2, after_layer(y)), False),
        (lambda x: x + F.interpolate(w(x, 1, 8, 3, 3), x.shape[2:], mode="bicubic"), True),
        (lambda x: x + F.interpolate(w(x, 1, 8, 3, 3).sign(), x.shape[2:], mode="bicubic"), False),
    ],
)
def test_a_module_interpolates_unless_the_last_bit_could_decide_a_mask(function, is_ours):
    assert bool(program_of(function, torch.randn(2, 8, 12, 10), exact_masks=True).callbacks()) != is_ours

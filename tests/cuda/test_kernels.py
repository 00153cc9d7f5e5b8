"""Each kernel, forward and backward, against float64, with the tolerances of the CPU kernels.

The cases are chosen by the path that they take: one launch or several, wide or narrow loads, tiles that end early.
"""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from gpu.devices import large
from ops.operations import OPERATIONS, every_operation, on
from ops.oracle import ACTIVATIONS, DTYPES, assert_near, assert_same, check, each_build, random
from ops.test_batch_norm import check_batch_norm
from ops.test_group_norm import check_group_norm, exact_standardized
from ops.test_pooling import check_pool
from ops.test_renorm import check_renorm

from normopt import ops

pytestmark = pytest.mark.usefixtures("triton_for_native")

NCHW, NHWC = False, True


def cases(names, small, big):
    """The small cases take the dtypes in turn. In all the other dtypes, they count as large."""
    rows = [
        pytest.param(dtype, *case, marks=() if dtype is DTYPES[number % 3] else large)
        for number, case in enumerate(small)
        for dtype in DTYPES
    ]
    rows += [pytest.param(DTYPES[number % 3], *case, marks=large) for number, case in enumerate(big)]
    return pytest.mark.parametrize(f"dtype,{names}", rows, ids=lambda value: str(value).removeprefix("torch."))


@cases(
    "shape,dim",
    [
        ((70000,), None),
        ((3, 9000), 1),
        ((2500, 24), 0),
        ((9000, 3), 0),
        ((3, 40, 67), 1),
        ((37, 5, 130), (0, 2)),
        ((2, 9, 3, 33), (1, 3)),
        ((3, 4, 5, 6, 7), (0, 2, 4)),
        ((4, 3, 5, 2), (0, 2)),
    ],
    [
        ((2, 600, 3, 33), (1, 3)),
        ((2_200_000,), None),
        ((2, 70001), 0),
        ((1100, 1000), 0),
        ((1100, 1000), 1),
        ((9000, 256), 0),
    ],
)
def test_variance(dtype, shape, dim):
    # A trend, so that parts have different means and a wrong merge shows.
    x = (torch.randn(shape) + torch.linspace(0, 50, math.prod(shape)).view(shape)).to(dtype)
    check(lambda x: torch.stack(ops.std_mean(x, dim)), lambda x: torch.stack(torch.std_mean(x, dim)), x)
    for _ in each_build():
        var = ops.var(x, dim, correction=0, keepdim=True)
    exact = x.double().var(dim, correction=0, keepdim=True)
    assert var.stride() == exact.stride()
    assert_near(var, exact)


@pytest.mark.parametrize(("mean", "spread"), [(1e5, 1), (0, 1e15), (0, 1e-15), (1e20, 1e15), (0.1, 0), (-3e38, 0)])
@pytest.mark.parametrize("shape", [(3, 700), pytest.param((1, 17001), marks=large)], ids=["whole", "in parts"])
def test_variance_at_extreme_offsets_and_scales(mean, spread, shape):
    x = torch.randn(shape) * spread + mean
    std, found = on("native", ops.std_mean, x, 1)
    assert_near(std, x.double().std(1))
    assert_near(found, x.double().mean(1), floor=spread)


def test_variance_with_outliers_in_the_first_tile():
    x = torch.randn(65536) * 1e-3
    for count in (1, 256, 4096):  # the last fills the tile, so the pivot is far from the mean
        x[:count] += 1e4
        assert_near(on("native", ops.var, x), x.double().var())


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("length", [37, pytest.param(17001, marks=large)])
def test_variance_of_nan_and_inf(value, length):
    x = torch.randn(3, length)
    x[0, 0] = x[1, -1] = value
    assert_same(on("native", ops.var_mean, x, 1), (x.var(1), x.mean(1)))


@pytest.mark.parametrize(("shape", "correction"), [((), 1), ((3,), 3), ((3,), 7)])
def test_variance_with_too_few_degrees_of_freedom(shape, correction):
    x = torch.randn(shape)
    with pytest.warns(UserWarning, match="degrees of freedom"):
        expected = torch.std(x, correction=correction)
    with pytest.warns(UserWarning, match="degrees of freedom"), ops.use_backend("native"):
        assert_same(ops.std(x, correction=correction), expected)


@cases(
    "shape,last,training,act",
    [
        ((3, 19, 5, 7), NCHW, True, "relu"),
        ((3, 19, 5, 7), NHWC, True, "gelu"),
        ((2, 16, 4, 8), NCHW, False, "silu"),
        ((2, 24, 4, 8), NHWC, False, "hardswish"),
        ((18, 1, 31, 33), NCHW, True, "relu6"),
        ((3, 3, 41, 37), NHWC, True, None),
        ((3, 3, 41, 37), NHWC, False, "relu"),
        ((5, 1031), NCHW, True, "silu"),
        ((2, 6, 3, 2, 5), NHWC, True, "hardswish"),
    ],
    [
        ((8, 64, 48, 48), NHWC, True, "relu"),
        ((8, 64, 48, 48), NCHW, True, "relu"),
        ((6, 67, 53, 51), NHWC, True, "gelu"),
        ((4, 70001, 2, 2), NHWC, False, "relu"),
        ((12, 2047, 7, 7), NCHW, True, None),
    ],
)
def test_batch_norm(dtype, shape, last, training, act):
    x, residual = (random(*shape, dtype=dtype, last=last) for _ in "xr")
    check_batch_norm(x + 2, 3 * random(shape[1]), random(shape[1]), residual, training, act)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_batch_norm_with_fewer_arguments_and_16_bit_parameters(dtype):
    x = random(4, 8, 3, 3, dtype=dtype)
    check_batch_norm(x, None, random(8, dtype=dtype), None, True, "relu", dtype)
    check_batch_norm(x, random(8, dtype=dtype), None, None, False, None, dtype)


@pytest.mark.parametrize("needed", ["x", "weight", "residual"])
@pytest.mark.parametrize(("training", "act"), [(True, "relu"), (False, "relu"), (True, None)])
def test_batch_norm_with_one_gradient(needed, training, act):
    tensors = {"x": random(3, 5, 4, 4), "weight": random(5), "residual": random(3, 5, 4, 4)}
    tensors[needed].requires_grad_()

    def gradient():
        y = ops.batch_norm_act(
            running_mean=torch.zeros(5), running_var=torch.ones(5), training=training, act=act, **tensors
        )
        return torch.autograd.grad(y, tensors[needed], tensors["residual"].detach())

    assert_same(on("native", gradient), on("reference", gradient))


@pytest.mark.parametrize("shape", [(4, 5, 9, 9), (18, 1, 31, 33)], ids=["whole", "in parts"])
def test_training_at_a_large_offset(shape):
    check(
        lambda x: ops.batch_norm_act(x, None, None, training=True),
        lambda x: F.batch_norm(x, None, None, training=True),
        random(*shape) + 1e5,
        floor=0,
    )


@pytest.mark.parametrize("scale", [1e18, 1e30])
@pytest.mark.parametrize(
    ("shape", "last", "groups"),
    [((1, 4, 9, 9), NCHW, 4), ((1, 4, 9, 9), NHWC, 2), ((1, 6, 9, 9), NHWC, 2), ((1, 1, 131, 131), NCHW, 1)],
    ids=["whole", "by groups", "merged", "in parts"],
)
def test_a_norm_of_values_whose_squares_leave_float32(scale, shape, last, groups):
    x = random(*shape, last=last) * scale
    x[:, 1:2] *= 1e-20  # so that a group's channels differ in scale
    x.requires_grad_()
    wide, grad = x.detach().double().requires_grad_(), random(*shape)
    exact = F.group_norm(wide, groups)
    with ops.use_backend("native"):
        y = ops.group_norm_act(x, groups)
    assert_near(y, exact)
    assert_near(torch.autograd.grad(y, x, grad)[0], torch.autograd.grad(exact, wide, grad.double())[0])


def test_running_statistics_of_large_values():
    x, mean, var = random(64, 3, 4, 4) * 1e18, torch.zeros(3), torch.ones(3)
    y = on("native", ops.batch_norm_act, x, mean, var, None, None, True)
    assert_near(y, F.batch_norm(x.double(), None, None, training=True))
    assert_near(var, 0.1 * x.double().var((0, 2, 3)))


@pytest.mark.parametrize("act", [name for name in ACTIVATIONS if name])
def test_activations_across_the_range(act):
    sizes = torch.cat([torch.linspace(0, 20, 801), torch.logspace(-30, 18, 221), torch.tensor([3.0, 6.0])])
    x = torch.cat([sizes, -sizes]).view(1, 1, -1).requires_grad_()
    wide = x.detach().double().requires_grad_()
    expected = ACTIVATIONS[act][0](wide)
    with ops.use_backend("native"):
        y = ops.batch_norm_act(x, torch.zeros(1), torch.full((1,), 0.5), eps=0.5, act=act)
    # Value by value, where `check` compares with the largest.
    torch.testing.assert_close(y.double(), expected, rtol=2e-6, atol=1e-6)
    found, wanted = torch.autograd.grad(y.sum(), x)[0], torch.autograd.grad(expected.sum(), wide)[0]
    torch.testing.assert_close(found.double(), wanted, rtol=0, atol=4e-6)


@cases(
    "shape,groups,last,act",
    [
        ((2, 12, 5, 7), 3, NCHW, "relu"),
        ((2, 32, 5, 7), 4, NHWC, "silu"),
        ((3, 7, 3, 3), 7, NHWC, "gelu"),
        ((1, 3, 67, 65), 1, NHWC, None),
        ((2, 603), 1, NCHW, "relu6"),
    ],
    [((3, 128, 56, 56), 32, NHWC, "relu"), ((3, 128, 56, 56), 32, NCHW, "relu"), ((2, 2080, 7, 7), 32, NHWC, "silu")],
)
def test_group_norm(dtype, shape, groups, last, act):
    offsets = 5 * random(shape[1], *[1] * (len(shape) - 2))
    x = (random(*shape, last=last) + offsets).to(dtype)
    check_group_norm(x, groups, random(shape[1]), random(shape[1]), act)


@cases(
    "shape,last,gain",
    [
        ((7, 5, 3, 3), NCHW, (7, 1, 1, 1)),
        ((16, 32, 3, 3), NHWC, None),
        ((3, 4099), NCHW, ()),
        ((1, 17001), NCHW, (1,)),
    ],
    [((1536, 768), NCHW, (1536,)), ((512, 512, 3, 3), NHWC, (512,)), ((70001, 9), NCHW, None)],
)
def test_standardize_weight(dtype, shape, last, gain):
    weight = (random(*shape, last=last) * 1e-2).to(dtype)  # whose variance is below the range of float16
    y = check(ops.standardize_weight, exact_standardized, weight, None if gain is None else random(*gain))
    assert y.stride() == weight.stride()


@cases(
    "shape,last,size",
    [
        ((2, 16, 8, 8), NHWC, 4),
        ((2, 67, 5, 7), NHWC, (4, 3)),
        ((3, 5, 10, 7), NCHW, (3, None)),
        ((2, 24, 3, 2), NHWC, (7, 5)),
        ((2, 40, 7, 7), NHWC, 1),
        ((5, 7, 7), NCHW, 1),
        ((1, 2, 41, 43), NHWC, 2),
    ],
    [
        ((8, 256, 32, 32), NHWC, 16),
        ((8, 256, 32, 32), NHWC, 7),
        ((8, 256, 32, 32), NHWC, 1),
        ((1, 70001, 2, 3), NHWC, (3, 2)),
        ((4, 9, 150, 150), NCHW, 6),
    ],
)
def test_pooling(dtype, shape, last, size):
    check_pool(random(*shape, dtype=dtype, last=last) + 3, size)


def test_the_longest_window_is_the_longest():
    from normopt.kernels.cuda.pool import _longest

    for count, size in itertools.product(range(1, 40), repeat=2):
        assert _longest(count, size) == max(-(-(i + 1) * size // count) - i * size // count for i in range(count))


@cases(
    "shape,dim,p",
    [
        ((5, 6, 50), 0, 2),
        ((50, 6, 50), 1, 1),
        ((50, 9, 50), 2, math.inf),
        ((7, 33), -1, 0.5),
        ((2, 17001), 0, 2.5),
        ((5003, 3), 1, 2),
    ],
    [
        ((50, 50, 50), 0, 2),
        ((50, 50, 50), 1, 2),
        ((50, 50, 50), 2, 2),
        ((600, 2048), 0, 3),
        ((4, 600_000), 0, math.inf),
    ],
)
def test_renorm(dtype, shape, dim, p):
    check_renorm(random(*shape, dtype=dtype), p, dim)


@pytest.mark.parametrize(("length", "dim"), [(40, 0), (40, 1), (2500, 0)], ids=["columns", "rows", "in parts"])
def test_variance_at_any_scale(length, dim):
    """Each slice has its own scale, so that one program meets several."""
    scales = [1e-37, 1e-30, 1e-22, 1e-18, 1e-15, 1e-10, 1, 1e15, 1e18, 1e22, 1e30, 5e37]
    kinds = [(0, scale) for scale in scales] + [(100 * scale, scale) for scale in scales[:-1]] + [(1e-30, 0)]
    mean, spread = torch.tensor(kinds).T
    x = torch.randn(length, len(kinds)) * spread + mean
    x[length // 2 :, 1] = 0  # so that the parts of a slice differ in scale
    x[-1, 6] = -3e38
    x = x.movedim(0, dim).contiguous()
    std, found_mean = on("native", ops.std_mean, x, dim)
    exact_std, exact_mean = torch.std_mean(x.double(), dim)
    torch.testing.assert_close(std.double(), exact_std, rtol=4e-6, atol=0)
    assert ((found_mean - exact_mean).abs() <= 1e-6 * (exact_std + exact_mean.abs())).all()
    torch.testing.assert_close(on("native", ops.var, x, dim), exact_std.square().float(), rtol=8e-6, atol=3e-45)


@pytest.mark.parametrize(("dtype", "scale", "p"), [(torch.float16, 1e4, 20), (torch.bfloat16, 1e30, 2)])
def test_renorm_with_powers_beyond_float32(dtype, scale, p):
    x = (random(3, 200) * scale).to(dtype)
    norms = torch.linalg.vector_norm(x.double() / scale, p, 1, keepdim=True) * scale
    assert_near(on("native", ops.renorm, x, p, 0, 1), x.double() / norms)


STRIDED = {
    "unaligned": lambda: torch.randn(387)[3:].view(2, 6, 4, 8),
    "gaps": lambda: torch.randn(2, 6, 5, 10)[..., ::2],
    "channels of an NHWC tensor": lambda: random(2, 9, 5, 5, last=True)[:, 1:7],
    "transposed": lambda: torch.randn(5, 6, 5, 2).permute(3, 1, 2, 0),
    "overlaps": lambda: torch.randn(1, 6, 5, 5).expand(2, 6, 5, 5),
}


@every_operation
@pytest.mark.parametrize("make", STRIDED.values(), ids=STRIDED)
def test_inputs_that_are_not_dense_or_not_aligned(operation, make):
    x = make()
    assert_near(on("native", operation, x), operation(x.double()))


def test_a_residual_and_a_gradient_in_another_layout():
    x, residual = random(2, 6, 5, 5, last=True).requires_grad_(), random(2, 6, 5, 5)

    def both():
        y = ops.batch_norm_act(x, None, None, training=True, residual=residual, act="relu")
        return y, torch.autograd.grad(y, x, residual[:1].expand_as(y))

    assert_same(on("native", both), on("reference", both))


@pytest.mark.parametrize("name", ["std", "training", "group_norm_act", "renorm"])
@large
def test_results_do_not_depend_on_the_run(name):
    x = random(2, 6, 131, 127).requires_grad_()
    results = []
    for _ in range(3):
        y = on("native", OPERATIONS[name], x)
        results.append((y, torch.autograd.grad(y, x, y.detach().sin())))
    torch.testing.assert_close(results[1:], results[:-1], rtol=0, atol=0)

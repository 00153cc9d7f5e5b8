"""Each operator compiles with no call of torch left, and one trace is right at several sizes, in every build."""

import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from normopt.kernels import Unsupported
from ops.oracle import each_build
from torch import nn
from torch.utils._pytree import tree_leaves

from normopt.compiler.opening import compiled
from normopt.compiler.recording import Unplannable
from normopt.compiler.tracing.tracer import trace
from normopt.ops import backend
from normopt.replay.cpu import CpuPlan, CpuProgram
from normopt_runtime.program import Refused

AXES = {0: "batch", 2: "height", 3: "width"}
SHAPES = (2, 8, 12, 10), (1, 8, 6, 22), (3, 8, 34, 8)
SMALL = [(1, 8, height, width) for height, width in ((1, 1), (1, 3), (2, 2), (3, 5), (5, 4))]
INF, NAN = math.inf, math.nan
BOTH = False, True


def program_of(function, x, axes=AXES, exact_masks=False):
    return compiled(trace(lambda inputs: function(*inputs), [x], [axes]), exact_masks=exact_masks)


def run(found, x, axes=AXES):
    program = CpuProgram(backend.chosen_kernels(), found, [(0, n) for n in axes])
    program.native.separate = True
    return tree_leaves(CpuPlan(program, [x])([x]))


def assert_agrees(actual, function, x):
    exact = tree_leaves(function(x.double() if x.is_floating_point() else x))
    for ours, theirs, plain in zip(actual, exact, tree_leaves(function(x)), strict=True):
        assert ours.dtype == plain.dtype
        most = float(theirs.double().nan_to_num(0, 0, 0).abs().max()) if ours.is_floating_point() else 0
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=4e-6 * most, equal_nan=True)


def check(function, shapes=SHAPES, make=torch.randn):
    """At a small size the program may refuse, and must if the function raises."""
    for axes, sizes in (AXES, shapes), ({}, shapes[:1]):
        found = program_of(function, make(shapes[0]), axes)
        assert not [str(step) for step in found.callbacks()]
        for _ in each_build():
            for x in map(make, sizes):
                assert_agrees(run(found, x, axes), function, x)
        for x in map(make, SMALL if axes else ()):
            try:
                actual = run(found, x)
            except (Refused, Unsupported):
                continue
            assert_agrees(actual, function, x)


NOISE = torch.randn(4096, generator=torch.Generator().manual_seed(0))


def weight(*shape):
    return NOISE[: math.prod(shape)].view(shape)


def w(x, *shape):
    return weight(*shape).to(x.dtype)


def after_layer(x):
    """In channels_last, as the kernels leave it."""
    return F.conv2d(x, w(x, 8, 8, 1, 1))


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def positions(x, axis):
    return torch.arange(x.shape[axis])


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def written_in_part(x):
    y = x * 2
    y[:, 1:3].masked_fill_(x[:, :2] > 0, -1.0)
    y /= x.shape[2]
    y[x > 1] = 3
    y[x[:, :, 0, 0] < 0] = 4
    return y


def written_sizes(x):
    sides = torch.empty(2, 2, dtype=torch.int64)
    sides[1] = 0
    sides[0, 0], sides[0, 1] = x.shape[2:]
    torch._check_tensor_all((sides[:, 0] * sides[:, 1]).sum() == x.flatten(2).shape[2])
    before = sides * 1
    sides[1] = x[0, :2, 0, 0].sign()
    return x[:, :2, 0, :2] / sides[0], before, sides + 1


@functools.cache
def cached_ramp(count):
    return torch.arange(count)


class Ramps:
    @functools.lru_cache  # noqa: B019
    def ramp(self, count):
        return torch.arange(count)


RAMPS = Ramps()
ORDER = torch.tensor([5, 0, 3, 3, 7])
CASES = {
    # Masks and integers
    "where": lambda x: torch.where(after_layer(x) > 0.25, x, -x),
    "masked_fill": lambda x: x.masked_fill(x[:, :1] <= 0, -INF),
    "masked_fill_": written_in_part,
    "masks": lambda x: ((x > 0) & ~(x > 1) | (x < -1) ^ (x >= -2), x != 0, torch.logical_and(x, x.relu())),
    "mask as a factor": lambda x: after_layer(x) * (x > 0) + (x < 1).float(),
    "mask as a residual": lambda x: after_layer(x) + (x > 0),
    "sum of masks": lambda x: (x > 0) + (x > 1),
    "joined masks": lambda x: torch.cat([x > 0, x < 1], 1),
    "counts": lambda x: ((x > 0).sum((2, 3)), (x > 2).any(1), (x > -2).all(-1, keepdim=True), (x > 0).any()),
    "casts": lambda x: ((x * 4).long(), (x * 4).int() - 3, (x * 128).long().to(torch.uint8), x.relu().bool()),
    "integer arithmetic": lambda x: ((n := (x * 8).long()) // 3, n % -5, (n * n - 7).clamp(0, 50), -n.abs()),
    "size as a number": lambda x: (x.sum((2, 3)) / (x.shape[2] * x.shape[3]), x.shape[0] - x, x * (x.shape[2] / 3)),
    "len and float": lambda x: x.reshape(len(x), -1) / float(x.shape[2]) + int(x.shape[3] / 2),
    "max and min": lambda x: F.pad(x, (0, max(12 - x.shape[3], 0)))[:, :, : min([x.shape[2], 9])],
    "power of a size": lambda x: x * x.shape[2] ** -0.5 + x / math.sqrt(x.shape[2] * x.shape[3]),
    "arange": lambda x: x + torch.arange(0.5, x.shape[3]) + torch.arange(2 * x.shape[2], 0, -2)[:, None],
    "meshgrid": lambda x: torch.stack(torch.meshgrid(positions(x, 2), positions(x, 3), indexing="xy"), -1),
    "linspace": lambda x: (
        x + torch.linspace(-1, 2, x.shape[3]) + torch.linspace(0.5, x.shape[2] - 0.5, x.shape[2])[:, None]
    ),
    "eye": lambda x: x + torch.eye(*x.shape[2:]),
    "tensor of sizes": lambda x: x[:, :2, 0, 0] / torch.tensor(x.shape[2:]) + x.new_tensor([[x.shape[3], 0.5]]),
    "sizes written to a tensor": written_sizes,
    "table in float64": lambda x: x * (torch.arange(x.shape[3], dtype=torch.float64) * 1e6 + 0.1).sin().float(),
    "test of sizes": lambda x: (
        x + 1 if x.new_ones(x.shape[2:]).bool().all() and not positions(x, 2).eq(-1).any() else x
    ),
    "cached table": lambda x: x + cached_ramp(x.shape[3]) + RAMPS.ramp(x.shape[2])[:, None],
    "one_hot": lambda x: F.one_hot(x.argmax(1), 9),
    "cumsum": lambda x: (after_layer(x).cumsum(2), x.cumsum(-1), (x > 0).cumsum(1)),
    "triangles": lambda x: (x.tril(-1), x.triu(2)),
    # Moves
    "pixel_shuffle": lambda x: (F.pixel_shuffle(x, 2), F.pixel_shuffle(after_layer(x), 2)),
    "pixel_unshuffle": lambda x: (F.pixel_unshuffle(x, 2), F.pixel_unshuffle(after_layer(x), 2)),
    "channel_shuffle": lambda x: after_layer(F.channel_shuffle(after_layer(x), 2)),
    "flip": lambda x: (x.flip(-1), after_layer(x).flip(2, 0), x[:, :3].flip(1), (x > 0).flip(2)),
    "repeat_interleave": lambda x: (x.repeat_interleave(3, -2), x.repeat_interleave(x.shape[2], 0)),
    "negative padding": lambda x: F.conv2d(F.pad(x, (-1, 2, 1, -2)), w(x, 4, 8, 3, 3)),
    "circular padding": lambda x: F.pad(x, (1, 2, 2, 1), "circular"),
    "padded rows": lambda x: [F.pad(x.flatten(2), (2, 1), mode) for mode in ("reflect", "replicate")],
    "unfold": lambda x: F.unfold(after_layer(x), (3, 2), (1, 2), (1, 0), (2, 1)),
    "fold": lambda x: F.fold(F.unfold(x, 3, 1, 1, 2) * 2, x.shape[2:], 3, 1, 1, 2),
    "dilated fold": lambda x: F.fold(F.unfold(x, 3, 2, 1, 3), x.shape[2:], 3, 2, 1, 3),
    "rot90": lambda x: [x.rot90(turns, (2, 3)) for turns in (1, 2, -1)],
    "diagonal": lambda x: [x.diagonal(offset, 3, 2) * 2 for offset in (0, 1, -2)],
    "views in place": lambda x: (x * 2).unsqueeze_(1).transpose_(2, 3).squeeze_(1).sum(1),
    "empty slice": lambda x: (y := x * 2, y[:, 3:3].fill_(1))[0],
    "padded volume": lambda x: [F.pad(x[:, None], (1, 2, 0, 1, 2, 1), mode) for mode in ("reflect", "replicate")],
    "logit": lambda x: (x.sigmoid().logit(), x.logit(0.25)),
    "glu": lambda x: F.glu(x, 1),
    # Indices
    "constant indices": lambda x: (x[:, ORDER], after_layer(x)[:, :, [0, -1]], x[:, ORDER[:, None], :, [1, -2]]),
    "neighbouring indices": lambda x: x[:, ORDER[:, None], [0, 2]],
    "constant mask": lambda x: x[:, torch.arange(8) % 3 == 0],
    "relative positions": lambda x: w(x, 80, 3)[positions(x, 2)[:, None] - positions(x, 3)],
    "index_select": lambda x: (x.index_select(1, ORDER.int()), x.index_select(3, positions(x, 3) // 2)),
    "gather": lambda x: x.gather(1, x[:, :3, 1:].abs().long()),
    "embedding": lambda x: F.embedding(x.argmin(1), w(x, 8, 5)),
    "argmax": lambda x: (x.argmax(1), x.argmax(-1, True), after_layer(x).argmin(1), x.transpose(1, 2).argmax()),
    "ties": lambda x: (x.round().argmax(1), x.round().argmin(3)),
    "max": lambda x: (*x.max(2), x.min(dim=1, keepdim=True).values, x.max()),
    "topk": lambda x: (*x.flatten(1).topk(5), *x.topk(3, 1, largest=False)),
    "sort": lambda x: (*x.round().sort(dim=2, stable=True), x.argsort(1, descending=True)),
    "take_along_dim": lambda x: x.take_along_dim(x[:1].argsort(1), 1),
    "integer ranks": lambda x: ((n := (x * 4).long()).amax(1), n.argmin(2), *n.sort(dim=1, stable=True), n.sum((1, 3))),
    "median": lambda x: (*x.median(2), *after_layer(x).median(1, True), x.median()),
    # Statistics
    "prod": lambda x: (x[:, :3].prod(1), after_layer(x).cumprod(1), (x > -2).prod(2, True), x[0, :3, 0, 0].prod()),
    "short sums": lambda x: (x[..., :3].sum(-1), tokens(after_layer(x)).unflatten(2, (4, 2)).mean(3, True)),
    "counting": lambda x: (x.relu().count_nonzero(1), x.where(x > -1, NAN).nansum(2)),
    "cdist": lambda x: [torch.cdist(tokens(x), w(x, n, 8) + 2, p) for n, p in ((3, 2), (40, 2), (40, 1), (3, INF))],
    "cross": lambda x: torch.linalg.cross(x[:, :3], x[:1, 5:], dim=1),
    "var": lambda x: (x.var(1), after_layer(x).std((2, 3), correction=0, keepdim=True), (x + 9).var((0, 1, 3))),
    "var_mean": lambda x: (*torch.var_mean(x + 1, (1, 2, 3)), *torch.std_mean(x + 1)),
    "norms": lambda x: [torch.linalg.vector_norm(x, order, (1, 3)) for order in (0, 1, 2, 3, INF, -INF)],
    "normalize": lambda x: (F.normalize(after_layer(x)), x.norm(dim=-1), F.cosine_similarity(x, x + 1)),
    "distance": lambda x: F.pairwise_distance(x.flatten(1), x.flatten(1).relu()),
    "aminmax": lambda x: (*x.aminmax(dim=1), *x.aminmax()),
    "instance_norm with statistics": lambda x: F.instance_norm(x, w(x, 8), w(x, 8).abs(), use_input_stats=False),
    "log_softmax": lambda x: (x.log_softmax(1), (x * 100).flatten(1).log_softmax(-1)),
    "logsumexp": lambda x: (x.logsumexp((2, 3)), (x * 100).logsumexp(1, True)),
    "layer_norm of a plane": lambda x: F.layer_norm(after_layer(x), x.shape[1:]),
    "layer_norm with two axes": lambda x: F.layer_norm(tokens(x).unflatten(2, (2, 4)), (2, 4), w(x, 2, 4), w(x, 2, 4)),
    "layer_norm with a computed gain": lambda x: F.layer_norm(tokens(x), (8,), x[0, :, 0, 0], w(x, 8)),
    "generalised mean": lambda x: x.clamp(min=1e-6).pow(w(x, 1).abs() + 2).mean((2, 3)).pow(0.3),
    # Products
    "baddbmm": lambda x: torch.baddbmm(x[:, :, :1, 0], x.flatten(2), tokens(x), beta=0.5, alpha=2),
    "mv": lambda x: torch.mv(x.flatten(0, 2)[:, :3], w(x, 3)),
    "addmm": lambda x: torch.addmm(x[:, :3, 0, 0], x.mean((2, 3)), w(x, 8, 3), alpha=3),
    "computed linear": lambda x: F.linear(tokens(x), x[0, :, :3, 0].T, w(x, 3)),
    "causal attention": lambda x: F.scaled_dot_product_attention(t := x.transpose(1, 3), t, t, is_causal=True),
    "masked attention": lambda x: F.scaled_dot_product_attention(t := tokens(x), t, t, t[:, None, :, 0] > -9),
    "grouped attention": lambda x: F.scaled_dot_product_attention(
        t := x.flatten(2)[..., None].expand(-1, -1, -1, 3), t[:, :2], t[:, 4:], enable_gqa=True
    ),
    # Windows
    "whole image as a window": lambda x: (F.avg_pool2d(x, x.shape[2:]), F.max_pool2d(x, (x.size(2), x.size(3)))),
    "local_response_norm": lambda x: F.local_response_norm(after_layer(x), 3, 0.5),
    "avg_pool3d": lambda x: F.avg_pool3d(x[:, None], (2, 3, 2), 2, (0, 1, 1)),
    "conv1d": lambda x: F.conv1d(x.flatten(2), w(x, 6, 4, 3), w(x, 6), 2, 1, 2, 2).relu(),
    "conv1d along channels": lambda x: F.conv1d(x.mean((2, 3))[:, None], w(x, 1, 1, 3), padding=1),
    "conv3d": lambda x: F.conv3d(x.unflatten(1, (2, 4)), w(x, 6, 1, 3, 3, 3), w(x, 6), (2, 1, 2), 1, groups=2),
    "flat conv3d": lambda x: F.conv3d(x[:, None], w(x, 4, 1, 3, 3, 1), padding=(1, 1, 0)),
    "computed filter": lambda x: F.conv2d(x, x[0, :6, :4, :3, None].expand(-1, -1, -1, 2), w(x, 6), 2, 1, 1, 2),
    "transposed conv1d": lambda x: F.conv_transpose1d(x.flatten(2), w(x, 8, 3, 4), None, 2, 1),
    "dilated max_pool": lambda x: F.max_pool2d(after_layer(x), 3, 2, 1, 2),
    "max_pool1d": lambda x: F.max_pool1d(x.flatten(2), 3, 2, 1),
    "max_pool3d": lambda x: F.max_pool3d(x[:, None], (2, 3, 3), 2, (0, 1, 1), ceil_mode=True),
    "max_pool3d of planes, or of depth": lambda x: [F.max_pool3d(x[:, None], k) for k in ((1, 2, 2), (2, 1, 1))],
    "max_pool without a batch": lambda x: (F.max_pool2d(x[0], 2), F.max_pool3d(x[:1], 2)),
    "dilated max_pool3d": lambda x: F.max_pool3d(x[:, None], 2, 1, 1, 2),
    "ceil_pool3d": lambda x: [F.avg_pool3d(x[:, None], 3, 2, 1, up, counts) for up in BOTH for counts in BOTH],
    "avg_pool1d": lambda x: (F.avg_pool1d(x.flatten(2), 3, 2), F.adaptive_avg_pool1d(x.flatten(2), 1)),
    "adaptive_max_pool": lambda x: [F.adaptive_max_pool2d(after_layer(x), size) for size in (1, (5, 3), (7, 1))],
    "adaptive volume": lambda x: [
        pool(x.unflatten(1, (2, 4)), size) for pool in (F.adaptive_avg_pool3d, F.adaptive_max_pool3d) for size in (1, 3)
    ],
    "resized volume": lambda x: [
        F.interpolate(x.unflatten(1, (2, 4)), None, scales, mode)
        for mode in ("nearest", "nearest-exact", "trilinear")
        for scales in (2, (0.5, 1, 0.5))
    ],
    "resized rows": lambda x: [F.interpolate(x.flatten(2), None, 2, mode) for mode in ("nearest", "linear")],
    "antialias": lambda x: [
        F.interpolate(x, size, mode=mode, antialias=True) for mode in ("bilinear", "bicubic") for size in (4, (16, 8))
    ],
}


@pytest.mark.parametrize("name", CASES)
def test_an_operator_is_right_at_every_size(name):
    check(CASES[name])


@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "extra", "groups", "dilation"),
    [(2, 2, 0, 0, 1, 1), (4, 2, 1, 0, 8, 1), (3, 2, 1, 1, 2, 1), (1, 2, 0, 1, 1, 1), (3, 1, 0, 0, 1, 2),
     (3, 4, 3, 2, 1, 2), (5, (3, 1), (4, 2), 0, 1, 1)],
)  # fmt: skip
def test_a_transposed_convolution(kernel, stride, padding, extra, groups, dilation):
    def function(x):
        filter, bias = w(x, 8, 3, kernel, kernel), w(x, 3 * groups)
        return F.conv_transpose2d(x, filter, bias, stride, padding, extra, groups, dilation).relu()

    check(function)


@pytest.mark.parametrize(
    "options", [{}, {"bidirectional": True, "batch_first": True, "num_layers": 2, "bias": False, "dropout": 0.5}]
)
@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_a_recurrent_layer(kind, options):
    layers = in_both_dtypes(kind(8, 19, **options))
    check(lambda x: layers[x.dtype](tokens(x)))


def in_both_dtypes(layer):
    return {torch.float32: layer.eval(), torch.float64: copy.deepcopy(layer).double()}


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.GRUCell])
def test_a_recurrent_cell(kind):
    cells = in_both_dtypes(kind(8, 19))
    check(lambda x: cells[x.dtype](x[:, :, 0, 0], cells[x.dtype](x.mean((2, 3)))))


def test_attention_takes_a_gain_for_each_head_and_a_computed_mask():
    def function(x):
        q = x.mT[..., :3]  # a head for each channel
        mask = (positions(x, 3)[:, None] - positions(x, 3)).abs() / -4
        return (q @ q.mT * w(x, 8, 1, 1) + w(x, 8, 1, 1) + mask).softmax(-1) @ q

    check(function, SHAPES[:2])
    assert "Softmax" not in [type(step).__name__ for step in program_of(function, torch.randn(SHAPES[0])).steps]


def test_a_shape_at_which_a_test_of_sizes_differs_is_refused():
    found = program_of(lambda x: x + 1 if (positions(x, 2) < 20).all() else x, torch.ones(2, 8, 12, 10))
    assert run(found, torch.ones(1, 8, 20, 3))[0].eq(2).all()
    with pytest.raises(Unsupported, match="the example's path"):
        run(found, torch.ones(1, 8, 21, 3))


def test_a_test_of_a_constant_at_an_open_place_refuses_the_other_answer():
    def function(x):
        is_even = (torch.arange(40) % 2 == 0).expand(len(x), -1)
        return x + 1 if is_even[0, x.shape[2] : x.shape[2] + 1] else x

    found = program_of(function, torch.ones(2, 8, 12, 10))
    with pytest.raises((Refused, Unsupported)):
        run(found, torch.ones(2, 8, 21, 10))


@pytest.mark.parametrize("read", [lambda sides: sides.tolist()[1], lambda sides: int(sides[1])])
def test_a_written_size_is_fixed_once_python_reads_it(read):
    def function(x):
        sides = torch.zeros(2)
        sides[1] = x.shape[2]
        return x * read(sides)

    found = program_of(function, torch.ones(2, 8, 12, 10))
    assert run(found, torch.ones(1, 8, 12, 3))[0].eq(12).all()
    with pytest.raises(Refused):
        run(found, torch.ones(1, 8, 13, 3))


def test_python_cannot_read_a_constant_that_the_input_was_written_to():
    def function(x):
        corner = torch.zeros(2)
        corner[1] = x[0, 0, 0, 0]
        return x * corner.tolist()[1]

    with pytest.raises(Unplannable, match="with tolist"):
        program_of(function, torch.ones(2, 8, 12, 10))


def test_a_dict_beside_a_cache_still_finds_its_size():
    scales = {12: 2.0}
    found = program_of(lambda x: x * scales.get(x.shape[2], 1.0) + cached_ramp(x.shape[3]), torch.ones(2, 8, 12, 10))
    assert torch.equal(run(found, torch.ones(1, 8, 12, 3))[0][0, 0, 0], torch.tensor([2.0, 3, 4]))
    with pytest.raises(Refused):
        run(found, torch.ones(1, 8, 13, 3))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.int16, torch.int8])
def test_other_dtypes_round_and_wrap_as_in_torch(dtype):
    def function(x):
        y = (x * 20).to(dtype)
        moved = torch.cat([y, y.flip(3)], 1).mT.contiguous(), F.pad(y, (1, 2), value=3), y[:, ORDER]
        picked = y > 3, y == y.flip(1), y.where(x > 0, -y), y.clamp(-7, 9), y.relu(), y.float(), y.long(), y.bool()
        fractions = (
            ((y * 0.1 + 0.3).float(), y <= 0.1, y / 3, y.floor()) if dtype.is_floating_point else (y // 3, y % -5)
        )
        return *moved, *picked, *fractions, y * y - y

    found = program_of(function, torch.randn(SHAPES[0]))
    assert not found.callbacks()
    for _ in each_build():
        for x in map(torch.randn, SHAPES):
            torch.testing.assert_close(run(found, x), list(function(x)), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["sigmoid", "tanh", "silu", "gelu", "hardswish", "relu6", "mish", "elu", "softplus"])
def test_a_function_in_float64(name):
    def function(x):
        y = getattr(F, name)(x.double() * 3)
        return y, y.erf() + y.cos() + (y.abs() + 2).log().sqrt() + (y + 1).atan2(x) + 2**y + y.expm1() + y.abs().log1p()

    x = torch.randn(5, 300)
    torch.testing.assert_close(run(program_of(function, x, {}), x, {}), list(function(x)), rtol=1e-12, atol=1e-14)


def test_a_power_of_whole_numbers_is_exact():
    x = torch.arange(50.0).repeat(2, 1)
    assert_as_torch(lambda x: (x**4, 2**x, 3 ** (x % 15), (x * x) ** 1.5), x, 0)


@pytest.mark.parametrize("function", [torch.pow, torch.atan2])
def test_a_function_of_two_is_accurate(function):
    x = torch.randn(2, 4000) * torch.tensor([[1.0], [9.0]])
    assert_as_torch(lambda x: [function(x[0].abs(), x[1]), function(x[1], x[0].round()), function(x[1], x[0])], x, 5e-7)


def test_pixels_become_floats():
    def function(x):
        return F.conv2d((x.float()[:, :3].flip(1) - 128) / 64, weight(4, 3, 1, 1)), x + x, x > 99

    check(function, make=lambda shape: torch.randint(256, shape, dtype=torch.uint8))


EDGES = [0.0, -0.0, INF, -INF, NAN, 0.5, -0.5, 1, -1, 1.5, 2.5, -2.5, 2, 3, -3, 20, 1e-42, 3e38, -3e38, 2**23 + 1]
UNARY = {
    **{name: getattr(torch, name) for name in ("log", "log2", "log10", "log1p", "expm1", "exp2", "erf", "sin", "cos")},
    **{name: getattr(torch, name) for name in ("atan", "floor", "ceil", "round", "trunc", "sign", "isnan", "isinf")},
    **{name: getattr(F, name) for name in ("mish", "softplus", "elu", "selu", "celu", "logsigmoid", "softsign")},
    **{f"pow {p}": functools.partial(torch.pow, exponent=p) for p in (0, 1, 4, -2, -0.5, 1 / 4, -1.5)},
    **{name: getattr(torch, name) for name in ("tan", "asin", "acos", "frac")},
    **{name: getattr(F, name) for name in ("softshrink", "hardshrink")},
    "2 ** x": lambda x: 2**x,
    "threshold": lambda x: F.threshold(x, 0.5, -7.0),
    "nan_to_num": lambda x: x.nan_to_num(1.0, 2.0, -3.0),
    "wide softplus": lambda x: F.softplus(x, 0.5, 3),
}
BINARY = "maximum", "minimum", "atan2", "pow", "remainder", "floor_divide", "eq", "ne", "lt", "ge", "clamp_min"


def assert_as_torch(function, x, rtol):
    """Each value on its own, however small it is."""
    found = program_of(function, x, {})
    assert not found.callbacks()
    for _ in each_build():
        for ours, theirs in zip(run(found, x, {}), tree_leaves(function(x.double())), strict=True):
            torch.testing.assert_close(ours, theirs.to(ours.dtype), rtol=rtol, atol=1e-37, equal_nan=True)


@pytest.mark.parametrize("name", UNARY)
def test_a_function_is_accurate_over_all_of_float32(name):
    sizes = torch.logspace(-12, 9, 2000)
    x = torch.cat([torch.tensor(EDGES), sizes, -sizes, torch.linspace(-9, 9, 2001)])
    # An exponential's relative error grows with its argument.
    grows = name in ("expm1", "mish", "softplus", "wide softplus", "logsigmoid")
    assert_as_torch(UNARY[name], x[~(x.abs() > 9) | (x.abs() > 200)] if grows else x, 1e-6)
    assert_as_torch(UNARY[name], x, 1e-5)


@pytest.mark.parametrize("name", BINARY)
def test_a_function_of_two_meets_inf_and_nan_as_torch_does(name):
    edges = torch.tensor([x for x in EDGES if not 1e6 < abs(x) < INF and x != 1e-42])
    assert_as_torch(lambda x: getattr(torch, name)(x[:, None], x), edges, 1e-6)


@pytest.mark.parametrize("function", [torch.remainder, torch.floor_divide])
def test_a_remainder_is_exact(function):
    """Many of these are within a rounding of a whole multiple, and some quotients are beyond the fast path."""
    divisors = torch.tensor([0.1, -0.3, 7.0, 1e-3, -1.0])[:, None]
    multiples = torch.cat([torch.arange(-160.0, 160), torch.randn(320) * 100, torch.randn(64) * 1e5])
    x = torch.stack(torch.broadcast_tensors(multiples * divisors, divisors))
    assert_as_torch(lambda x: function(x[0], x[1]), x, 1e-7)
    assert_as_torch(lambda x: torch.remainder(x[0] * 2**20, x[1]), x, 1e-7)


@pytest.mark.parametrize("value", [NAN, INF, -INF])
def test_a_reduction_meets_inf_and_nan_as_torch_does(value):
    def function(x):
        along = [(x.argmax(n), x.argmin(n), x.var(n), x.norm(dim=n), x.logsumexp(n), x.log_softmax(n)) for n in (0, 1)]
        return along, x.topk(3).values, x.topk(3, largest=False).values, x.cumsum(1)

    x = torch.randn(20, 35)
    x[3, 7] = x[3, 20] = x[9, 7] = x[12] = value
    assert_as_torch(function, x, 1e-5)


@pytest.mark.parametrize(
    ("function", "value", "reason"),
    [
        (lambda x: F.embedding(x.long(), weight(4, 2)), 4, "index is out of range"),
        (lambda x: F.embedding(x.long(), weight(4, 2)), -1, "index is out of range"),
        (lambda x: weight(4, 2)[x.long()], -5, "index is out of range"),
        (lambda x: F.one_hot(x.long(), 4), 4, "index is out of range"),
        (lambda x: x.long() * 4097 + 1, 4097, "integer is too large"),
        (lambda x: 7 // x.long(), 0, "division by zero"),
    ],
)
def test_values_that_a_kernel_cannot_serve_are_declined(function, value, reason):
    found = program_of(function, torch.ones(3, 40), {})
    x = torch.ones(3, 40)
    x[2, 37] = value
    with pytest.raises(Unsupported, match=reason):
        run(found, x, {})


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.long() + (2**24 + 1),
        lambda x: x.long() & 6,
        lambda x: x.to(torch.uint8) > -1,
        lambda x: x > torch.ones(1, dtype=torch.float64),
        lambda x: x.long().sum(),
        lambda x: x.half() + 1,
    ],
)
def test_a_module_leaves_to_torch_what_could_differ(function):
    assert program_of(function, torch.ones(3, 4), {}, exact_masks=True).callbacks()


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.group_norm(x, 2, w(x, 8), w(x, 8)),
        lambda x: x.to(memory_format=torch.channels_last) * 2,
        lambda x: x.to(memory_format=torch.contiguous_format).view(len(x), -1),
    ],
)
def test_channels_last_leaves_the_batch_open(function, batch):
    shapes = [(batch, 8, 12, 10), *SHAPES]
    check(function, shapes, lambda shape: torch.randn(shape).contiguous(memory_format=torch.channels_last))


def test_a_view_that_needs_one_size_of_image_leaves_the_batch_open():
    check(lambda x: tokens(x).view(x.shape[0], 12, 10, 8) * 2, [(2, 8, 12, 10), (1, 8, 12, 10)])

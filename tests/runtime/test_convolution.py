"""The convolutions and the norm that follows them, on random shapes, against float64, in every build."""

import math
import os
import random
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from runtime.cases import ACTIVATIONS, JOINS, last
from runtime.tables import Table, channels, permuted
from toys import needs_kernels

pytestmark = needs_kernels
ROUNDS = int(os.environ.get("NORMOPT_FUZZ_ROUNDS", 0)) // 100 or 40


@dataclass
class Geometry:
    inputs: int
    outputs: int
    groups: int
    kernel: list
    stride: list
    dilation: list
    padding: list
    size: list
    batch: int
    extra: list | None = None  # a transposed convolution's output padding
    border: str = "zeros"

    def weight(self, draw=torch.randn):
        return draw([self.outputs, self.inputs // self.groups, *self.kernel])

    def sums(self, x, weight):
        """Channels-last, in float64."""
        x, weight, rank, padding = x.double(), weight.double(), len(self.size), self.padding
        if self.extra:
            weight = weight.unflatten(0, (self.groups, -1)).transpose(1, 2).flatten(0, 1)
            function = getattr(F, f"conv_transpose{rank}d")
            return last(function(x, weight, None, self.stride, padding, self.extra, self.groups, self.dilation))
        if self.border != "zeros":
            x, padding = F.pad(x, [n for n in padding[::-1] for _ in range(2)], self.border), 0
        return last(getattr(F, f"conv{rank}d")(x, weight, None, self.stride, padding, self.dilation, self.groups))

    def add(self, t, x, y, weight, winograd=False, **fields):
        flags = {"transposed": True} if self.extra else {}
        filter = t.filter(weight, self.groups, self.stride, self.dilation, **flags)
        flags |= {} if "kernel" in fields else {"winograd": winograd, "border": self.border}
        return t.conv(x, y, filter, self.padding, **flags, **fields)


# The channels of a group's input and of its output, and the groups. Each kind leads to a way of its own.
KINDS = {
    "dense": lambda n: (n(1, 40), n(1, 90), 1),
    "few inputs": lambda n: (n(1, 7), n(1, 70), 1),
    "few outputs": lambda n: (n(1, 40), n(1, 9), 1),
    "grouped": lambda n: (n(1, 20), n(1, 70), n(2, 3)),
    "depthwise": lambda n: (1, 1, n(2, 150)),
    "winograd": lambda n: (n(16, 40), n(16, 80), n(1, 2)),
    "wide": lambda n: (n(48, 200), n(64, 200), 1),
}


def random_geometry(kind, rank, transposed):
    n = random.randint
    inputs, outputs, groups = KINDS[kind](n)
    longest = {"wide": 2, "winograd": 3}.get(kind, 7 if rank == 2 else 3)
    kernel = [random.choice([1, min(3, longest), n(1, longest)]) for _ in range(rank)]
    stride = [random.choice([1, 2, n(1, 4)]) for _ in range(rank)]
    dilation = [1 if kind == "wide" else random.choice([1, 1, n(1, 3)]) for _ in range(rank)]
    if kind == "winograd":
        kernel[-2:], stride[-2:], dilation[-2:] = [3, 3], [1, 1], [1, 1]
    reach = [(k - 1) * gap for k, gap in zip(kernel, dilation, strict=True)]
    padding = [random.choice([r // 2, n(0, r + 1)]) for r in reach]
    most = (26 if rank == 2 else 9) // (1 + transposed)
    size = [
        max(n(1, most), 2 * p + 1 - r if transposed else r + 1 - 2 * p) for r, p in zip(reach, padding, strict=True)
    ]
    found = Geometry(inputs * groups, outputs * groups, groups, kernel, stride, dilation, padding, size, n(1, 2))
    if transposed:
        found.extra = [n(0, step - 1) for step in stride]
    elif groups == 1 and all(map(int.__lt__, padding, size)):
        found.border = random.choice(["zeros", "zeros", "reflect", "replicate"])
    return found


def sliced(t, values):
    """An input, among channels of NaN."""
    margin = random.choice([0, 0, 3])
    return channels(t.input(F.pad(values, (margin, margin), value=math.nan)), margin, margin + values.shape[-1])


def random_epilogue(t, sums):
    """Its fields, and what it makes of these sums."""
    bias, slope, other = torch.randn(sums.shape[-1]), torch.randn(sums.shape[-1]), torch.randn(sums.shape)
    act, join = random.choice([*ACTIVATIONS, "leaky"]), random.choice([None, *JOINS])
    function = ACTIVATIONS.get(act, lambda x: torch.where(x > 0, x, x * slope))
    fields = {"bias": t.constant(bias)} | ({"slope": t.constant(slope)} if act == "leaky" else {"act": act})
    if not join:
        return fields, function(sums + bias)
    return fields | {"join": join, "other": sliced(t, other)}, JOINS[join](function, sums + bias, other)


def assert_results(t, expected, tolerance, note):
    """Each is the first channels of its output, which has -1 as an int32 wherever nothing wrote."""
    results = list(t.results())
    for (y, *_), (alone, *_) in zip(results[::2], results[1::2], strict=True):
        width = expected.shape[-1]
        assert torch.equal(y.view(torch.int32), alone.view(torch.int32)), note  # on any number of threads
        assert (y[..., width:].view(torch.int32) == -1).all(), note
        options = {"atol": tolerance, "rtol": tolerance, "equal_nan": True, "msg": lambda text: f"{text}\n{note}"}
        torch.testing.assert_close(y[..., :width].double(), expected, **options)


def wider_output(t, shape):
    return channels(t.output([*shape[:-1], shape[-1] + random.choice([0, 0, 5])]), 0, shape[-1])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("kind", KINDS)
def test_float32(kind, rank, transposed):
    random.seed(rank), torch.manual_seed(0)
    for _ in range(ROUNDS):
        t, layer = Table(), random_geometry(kind, rank, transposed)
        x, weight = torch.randn(layer.batch, layer.inputs, *layer.size), layer.weight()
        weight /= weight[0].numel() ** 0.5
        planar = random.random() < 0.3
        source = permuted(t.input(x), 0, *range(2, rank + 2), 1) if planar else sliced(t, last(x))
        fields, expected = random_epilogue(t, layer.sums(x, weight))
        layer.add(t, source, wider_output(t, expected.shape), weight, True, planar=planar, **fields)
        assert_results(t, expected, 1e-4 if layer.kernel[-2:] == [3, 3] else 1e-5, layer)


@pytest.mark.parametrize(("most_pixels", "most_channels"), [(9, 40), (700, 200), (150, 3000)])
def test_a_pointwise_convolution_scales_its_input(most_pixels, most_channels):
    """With one pass over the input, with several blocks of weights, and with those in slices."""
    random.seed(0), torch.manual_seed(0)
    for _ in range(ROUNDS // 2):
        t, n, act = Table(), random.randint, random.choice(list(ACTIVATIONS))
        shape = n(1, 3), 1, n(1, most_pixels), n(1, most_channels)
        x, weight = torch.randn(shape), torch.randn(n(1, 300), shape[3]) / shape[3] ** 0.5
        scale, shift = torch.randn(random.choice([1, shape[0]]), shape[3]), torch.randn(shape[3]) * n(0, 1)
        source, scales = sliced(t, x), {"scale": t.input(scale), "shift": t.constant(shift) if shift.any() else None}
        sums = ACTIVATIONS[act](x.double() * scale[:, None, None] + shift) @ weight.double().T
        fields, expected = random_epilogue(t, sums)
        filter = t.filter(weight[:, :, None, None])
        t.conv(source, wider_output(t, expected.shape), filter, input_act=act, **scales, **fields)
        assert_results(t, expected, 3e-5, (shape, len(weight)))


def test_each_sample_that_is_measured_has_its_own_scale():
    torch.manual_seed(0)
    t, x, scale, weight = Table(), torch.randn(2, 70, 61, 8), torch.randn(2, 8), torch.randn(136, 8)
    y, moments = t.output([2, 70, 61, 136]), t.output([2, 2, 136], torch.float64)
    t.conv(t.input(x), y, t.filter(weight[:, :, None, None]), scale=t.input(scale), moments=moments)
    assert_results(t, expected := (x * scale[:, None, None]).double() @ weight.double().T, 1e-5, "")
    torch.testing.assert_close(next(t.results())[1][:, 0], expected.mean((1, 2)))


@pytest.mark.parametrize("operation", ["sum", "mean"])
def test_long_sums_are_the_same_on_any_number_of_threads(operation):
    random.seed(0), torch.manual_seed(0)
    for _ in range(ROUNDS):
        t, x = Table(), torch.randn(random.randint(1, 9), random.randint(90, 2000), random.randint(2, 150)) / 30
        t.step("reduce", x=t.input(x), y=t.output([len(x), x.shape[2]]), operation=operation)
        assert_results(t, getattr(x.double(), operation)(1), 1e-6, x.shape)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [2, 3])
def test_low_precision_is_exact_on_whole_numbers(rank, transposed, dtype):
    random.seed(rank), torch.manual_seed(0)
    for _ in range(ROUNDS):
        t, layer = Table(), random_geometry(random.choice(list(KINDS)[:5]), rank, transposed)
        layer.border, layer.kernel[-1] = "zeros", layer.kernel[-1] - (layer.kernel[-2:] == [3, 3])  # Winograd rounds
        layer.size[-1] += layer.dilation[-1]
        x = torch.randint(-20, 21, [layer.batch, layer.inputs, *layer.size]).float()
        weight = layer.weight(lambda shape: torch.randint(-100, 101, shape))
        sums = layer.sums(x, weight)
        other = torch.randint(-9, 9, sums.shape).float()
        grid = {"weight_scale": t.constant(torch.ones(layer.outputs)), "input_grid": [1.0, 30]}
        planar = layer.inputs < 16 and random.random() < 0.5
        source = permuted(t.input(x), 0, *range(2, rank + 2), 1) if planar else sliced(t, last(x))
        fields = {"other": sliced(t, other), "planar": planar, **(grid if dtype is torch.int8 else {})}
        layer.add(t, source, wider_output(t, sums.shape), weight.to(dtype), kernel="narrow_conv", **fields)
        with mock.patch.dict(
            os.environ, NORMOPT_WITHOUT=random.choice(["", "amx_int8,amx_bf16", "amx_int8,vnni,usdot"])
        ):
            assert_results(t, sums + other, 0, layer)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rank", [2, 3])
@pytest.mark.parametrize("kind", ["dense", "few inputs", "few outputs", "winograd", "wide"])
def test_a_nan_spoils_only_the_results_that_read_it(kind, rank, transposed):
    random.seed(1), torch.manual_seed(0)
    for _ in range(ROUNDS // 8):
        t, layer = Table(), random_geometry(kind, rank, transposed)
        x, weight = torch.randn(layer.batch, layer.inputs, *layer.size), layer.weight()
        weight /= weight[0].numel() ** 0.5
        marked = torch.zeros_like(x).flatten().index_fill(0, torch.randint(x.numel(), [1]), 1).view_as(x)
        expected = layer.sums(x, weight).masked_fill(layer.sums(marked, torch.ones_like(weight)) > 0, math.nan)
        layer.add(t, t.input(last(x.masked_fill(marked > 0, math.nan))), t.output(expected.shape), weight, True)
        assert_results(t, expected, 1e-4, layer)


def normalized(x, groups, gain):
    return last(F.group_norm(x.double().movedim(-1, 1), groups, gain.double(), eps=1e-5))


def test_group_norm():
    random.seed(0), torch.manual_seed(0)
    for _ in range(4 * ROUNDS):
        t, groups, each = Table(), random.choice([1, 2, random.randint(1, 40)]), random.choice([1, 1, 2, 3, 16, 21])
        shape = [random.randint(1, 3), random.randint(2, 60) * random.choice([1, 4, 32]), groups * each]
        x, gain = torch.randn(shape) * 3 + torch.randn(groups).repeat_interleave(each) * 5, torch.randn(shape[2])
        source = t.input(x)
        fields, expected = random_epilogue(t, normalized(x, groups, gain))
        numbers = {"channels_last": True, "groups": groups, "eps": 1e-5, "weight": t.constant(gain)}
        t.step("group_norm", x=source, y=wider_output(t, shape), **numbers, **fields)
        assert_results(t, expected, 2e-5, (shape, groups))


@pytest.mark.parametrize(
    "layer",
    [
        Geometry(16, 40, 1, [3, 3], [1, 1], [1, 1], [1, 1], [130, 110], 2),
        Geometry(8, 24, 1, [3, 3, 3], [1, 1, 1], [1, 1, 1], [1, 1, 1], [30, 31, 32], 1),
        Geometry(3, 40, 1, [3, 3], [1, 1], [1, 1], [1, 1], [130, 110], 1),
        Geometry(64, 136, 1, [1, 1], [1, 1], [1, 1], [0, 0], [70, 61], 2),
        Geometry(16, 40, 2, [1, 2], [1, 1], [1, 1], [0, 0], [130, 110], 1),
        Geometry(40, 40, 40, [3, 3], [1, 1], [1, 1], [1, 1], [131, 110], 1),
        Geometry(8, 40, 1, [1, 3], [2, 2], [1, 1], [0, 1], [70, 60], 2, [1, 1]),
    ],
    ids=["winograd", "volume", "planes", "wide", "grouped", "depthwise", "transposed"],
)
def test_a_convolution_measures_a_large_result(layer):
    torch.manual_seed(0)
    t, x, weight = Table(), torch.randn(layer.batch, layer.inputs, *layer.size), layer.weight()
    bias, gain = torch.randn(2, layer.outputs) * 10
    sums = layer.sums(x, weight) + bias
    flat = sums.flatten(1, -2)
    y, between = t.output(flat.shape), t.buffer(sums.shape)
    moments = t.output([layer.batch, 2, layer.outputs], torch.float64)
    layer.add(t, t.input(last(x)), between, weight, True, bias=t.constant(bias), moments=moments)
    t.step(
        "group_norm",
        x=[between[0], *y[1:]],
        y=y,
        moments=moments,
        channels_last=True,
        groups=4,
        eps=1e-5,
        weight=t.constant(gain),
    )
    assert_results(t, normalized(flat, 4, gain), 1e-4, layer)
    expected = torch.stack([flat.mean(1), flat.var(1, correction=0) * flat.shape[1]], 1)
    torch.testing.assert_close(next(t.results())[1], expected, atol=1e-5, rtol=1e-5)


def test_a_norm_measures_for_itself_where_the_means_dwarf_the_spread():
    torch.manual_seed(0)
    t, x, weight = Table(), torch.randint(-9, 9, (1, 200, 200, 16)).float(), torch.eye(16)[:, :, None, None]
    y, between, moments = t.output([1, 40000, 16]), t.buffer(x.shape), t.buffer([1, 2, 16], torch.float64)
    t.conv(t.input(x), between, t.filter(weight), bias=t.constant(torch.full([16], 1.6e7)), moments=moments)
    t.step("group_norm", x=[between[0], *y[1:]], y=y, moments=moments, channels_last=True, groups=16, eps=1e-5)
    assert_results(t, normalized(x.flatten(1, 2), 16, torch.ones(16)), 1e-5, "")

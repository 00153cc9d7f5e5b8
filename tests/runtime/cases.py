"""Small programs that between them use every kernel and field. Each fills a table, and returns what torch computes."""

import functools
import itertools

import torch
import torch.nn.functional as F
import torchvision
from runtime.tables import Table, channels, expanded, permuted

CASES = {}
ACTIVATIONS = {
    None: lambda x: x,
    **{name: getattr(F, name) for name in ("relu", "relu6", "silu", "gelu", "hardswish")},
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}
JOINS = {
    "add_before": lambda act, y, other: act(y + other),
    "add_after": lambda act, y, other: act(y) + other,
    "mul_after": lambda act, y, other: act(y) * other,
}


def case(*variants):
    def register(function):
        for arguments in variants or [()]:
            name = "-".join([function.__name__, *map(str, arguments)]).replace("torch.", "").replace(" ", "")
            CASES[name] = function, arguments
        return function

    return register


def make(name):
    """The table, and its expected outputs."""
    torch.manual_seed(0)
    function, arguments = CASES[name]
    table = Table(*getattr(function, "axes", ()))
    return table, function(table, *arguments)


def last(x):
    return x.movedim(1, -1)


@case(
    (3, 24, 3, 2, 1, 1, "relu", "add_before", True),
    (20, 24, 3, 1, 1, 1, "relu6", "add_before", True),
    (32, 80, 3, 1, 1, 1, "silu", "add_after", False),
    (40, 40, 5, 2, 1, 40, "hardswish", "mul_after", False),
    (24, 24, 3, 1, 1, 24, None, "add_after", False),
    (24, 36, 3, 1, 2, 2, "gelu", "add_before", False),
    (70, 33, 1, 1, 1, 1, "gelu_tanh", "mul_after", False),
)
def conv(t, inputs, outputs, size, stride, dilation, groups, act, join, planar):
    x, bias = torch.randn(2, inputs, 15, 18), torch.randn(outputs)
    weight = torch.randn(outputs, inputs // groups, size, size) / size / (inputs // groups) ** 0.5
    sums = last(F.conv2d(x.double(), weight.double(), bias.double(), stride, size // 2, dilation, groups))
    other = torch.randn(*sums.shape[:3], outputs + 3)
    source = permuted(t.input(x), 0, 2, 3, 1) if planar else channels(t.input(F.pad(last(x), (2, 1))), 2, 2 + inputs)
    t.conv(
        source, t.output(sums.shape), t.filter(weight, groups, stride, dilation), size // 2, bias=t.constant(bias),
        other=channels(t.input(other), 3, outputs + 3), act=act, join=join, planar=planar, winograd=True,
    )  # fmt: skip
    return [JOINS[join](ACTIVATIONS[act], sums, other[..., 3:]).float()]


@case()
def scaled_conv(t):
    x, scale, shift, weight = torch.randn(2, 5, 3, 21), torch.randn(2, 21), torch.randn(21), torch.randn(19, 21) / 5
    t.conv(
        t.input(x), t.output([2, 5, 3, 19]), t.filter(weight[:, :, None, None]),
        scale=t.input(scale), shift=t.constant(shift), input_act="relu",
    )  # fmt: skip
    return [(x * scale[:, None, None] + shift).relu() @ weight.T]


@case((3, "reflect", False), (20, "replicate", False), (24, "zeros", True))
def volume(t, inputs, border, transposed):
    """A convolution, and a norm that it measures for."""
    x, (bias, gain, slope) = torch.randn(2, inputs, 3, 4, 5), torch.randn(3, 24)
    weight = torch.randn(24, inputs, 3, 3, 2) / (18 * inputs) ** 0.5
    if transposed:
        sums = F.conv_transpose3d(x, weight.transpose(0, 1), bias, (2, 1, 2), 1)
    else:
        sums = F.conv3d(F.pad(x, [1] * 6, border), weight, bias, (2, 1, 2))
    sums = F.prelu(sums, slope)
    other = torch.randn(2, sums[0, 0].numel(), 24)
    between, moments, y = t.buffer(last(sums).shape), t.buffer([2, 2, 24], torch.float64), t.output(other.shape)
    t.conv(
        t.input(last(x)), between, t.filter(weight, 1, [2, 1, 2], [1, 1, 1], transposed=transposed), [1, 1, 1],
        bias=t.constant(bias), slope=t.constant(slope), border=border, transposed=transposed, moments=moments,
    )  # fmt: skip
    t.step(
        "group_norm", x=[between[0], *y[1:]], y=y, moments=moments, channels_last=True, groups=6, eps=1e-5,
        weight=t.constant(gain), slope=t.constant(slope), other=t.input(other), join="add_after",
    )  # fmt: skip
    return [last(F.prelu(F.group_norm(sums, 6, gain), slope)).flatten(1, 3) + other]


@case((3, 1, 3, True, False), (64, 1, 3, False, True), (24, 24, 3, False, True), (48, 2, 1, False, False))
def int8_conv(t, inputs, groups, size, planar, bytes_):
    """All numbers are small multiples of powers of two, so that the result is exact."""
    steps = torch.randint(-100, 156, (2, inputs, 9, 11))
    weight, scales = torch.randint(-127, 128, (24, inputs // groups, size, size)), torch.full([24], 2.0**-9)
    other = torch.randint(0, 256, [24], dtype=torch.uint8)
    sums = last(F.conv2d(steps / 8.0, weight / 512.0, None, 1, size // 2, 1, groups))
    y = ((sums + (other.float() - 7) / 4).relu() * 2).round().clamp(-3, 252)
    x = (steps + 100).byte() if bytes_ else steps / 8.0
    t.conv(
        permuted(t.input(x), 0, 2, 3, 1) if planar else t.input(last(x)),
        t.output(y.shape, x.dtype), t.filter(weight.char(), groups), size // 2, "narrow_conv", planar=planar,
        weight_scale=t.constant(scales), other=expanded(t.constant(other), y.shape), act="relu",
        input_grid=[1 / 8, 100], other_grid=[1 / 4, 7], output_grid=[1 / 2, 3],
    )  # fmt: skip
    return [(y + 3).byte() if bytes_ else y / 2]


@case(*itertools.product((torch.bfloat16, torch.float16), (True, False)))
def half_conv(t, dtype, stored):
    x, weight, bias = (torch.randint(-4, 5, shape).float() for shape in ((2, 32, 9, 11), (40, 32, 3, 3), (40,)))
    y = last(F.conv2d(x, weight, bias, 2, 1)).to(torch.bfloat16 if stored else torch.float32)
    t.conv(
        t.input(last(x).to(dtype) if stored else last(x)), t.output(y.shape, y.dtype),
        t.filter(weight.to(dtype), stride=2), 1, "narrow_conv", bias=t.constant(bias),
        input_grid=[0.0, 0], other_grid=[0.0, 0], output_grid=[0.0, 0],
    )  # fmt: skip
    return [y]


@case((torch.float32,), (torch.uint8,), (torch.bfloat16,))
def max_pool(t, dtype):
    x = (torch.rand(2, 83, 10, 9) * 200).to(dtype)
    y = last(F.max_pool2d(x.float(), (3, 2), 2, (1, 0), ceil_mode=True)).to(dtype)
    t.step("max_pool", x=t.input(last(x)), y=t.output(y.shape, dtype), window=[3, 2], stride=[2, 2], padding=[1, 0])
    return [y]


@case()
def pointwise(t):
    a, b, half = torch.randn(3, 37, 45), torch.randn(3, 45, 37), torch.tensor(0.5)
    inputs = [t.input(a), permuted(t.input(b), 0, 2, 1), expanded(t.constant(half), a.shape)]
    code = [
        ["add", 0, 1], ["sub", 3, 2], ["abs", 4], ["sqrt", 5], ["mul_add", 6, 0, 1], ["tanh", 7], ["exp", 8],
        ["div", 0, 9], ["at_least", 10, 1], ["at_most", 11, 2], ["gelu", 12], ["sigmoid", 0], ["mul", 13, 14],
        ["copy", 15],
    ]  # fmt: skip
    t.step("pointwise", y=t.output(a.shape), inputs=inputs, code=code)
    return [F.gelu((a / ((a + b.mT - half).abs().sqrt() * a + b.mT).tanh().exp()).clamp(b.mT, half)) * a.sigmoid()]


@case((True,), (False,))
def layer_norm(t, centre):
    x, (weight, bias) = torch.randn(7, 50), torch.randn(2, 45)
    gains = {"weight": t.constant(weight), "bias": t.constant(bias) if centre else None}
    t.step("layer_norm", x=channels(t.input(x), 5, 50), y=t.output([7, 45]), eps=0.01, centre=centre, **gains)
    return [F.layer_norm(x[:, 5:], [45], weight, bias, 0.01) if centre else F.rms_norm(x[:, 5:], [45], weight, 0.01)]


@case()
def softmax(t):
    x = torch.randn(7, 50)
    t.step("softmax", x=channels(t.input(x), 0, 45), y=t.output([7, 45]))
    return [x[:, :45].softmax(1)]


@case((True,), (False,))
def group_norm(t, channels_last):
    x, (weight, bias) = torch.randn(2, 24, 35), torch.randn(2, 24)
    y = F.silu(F.group_norm(x, 4, weight, bias, 0.01))
    x, y = (x.mT, y.mT) if channels_last else (x, y)
    t.step(
        "group_norm", x=t.input(x), y=t.output(x.shape), channels_last=channels_last, groups=4, eps=0.01, act="silu",
        weight=t.constant(weight), bias=t.constant(bias),
    )  # fmt: skip
    return [y]


@case(*itertools.product(("sum", "mean", "max", "min"), (1, 1030)))
def reduce(t, operation, inner):
    x = torch.randn(5, 21, inner)
    x[0, 2, 0], x[1, 20, 0], x[2, :, 0], x[3, :, 0] = torch.nan, torch.nan, torch.inf, -torch.inf
    t.step("reduce", x=t.input(x), y=t.output([5, inner]), operation=operation)
    return [getattr(x, {"max": "amax", "min": "amin"}.get(operation, operation))(1)]


@case()
def matmul(t):
    a, b = torch.randn(6, 13, 9), torch.randn(3, 70, 9)
    t.step("matmul", a=t.input(a), b=expanded(permuted(t.input(b), 0, 2, 1), [2, 3, 9, 70]), y=t.output([3, 2, 13, 70]))
    return [(a.view(2, 3, 13, 9) @ b.mT).view(3, 2, 13, 70)]


@case((True,), (False,))
def attention(t, biased):
    q, (k, v), bias = torch.randn(2, 29, 3, 8), torch.randn(2, 2, 19, 3, 8), torch.randn(3, 29, 19)
    bias[0, 0] = -torch.inf
    t.step(
        "attention", q=permuted(t.input(q), 0, 2, 1, 3), k=permuted(t.input(k), 0, 2, 3, 1),
        v=permuted(t.input(v), 0, 2, 1, 3), bias=expanded(t.constant(bias), [2, 3, 29, 19]) if biased else None,
        y=permuted(t.output(q.shape), 0, 2, 1, 3), scale=0.3, safe=True,
    )  # fmt: skip
    heads = (x.transpose(1, 2) for x in (q, k, v))
    return [F.scaled_dot_product_attention(*heads, bias if biased else None, scale=0.3).transpose(1, 2)]


RESAMPLINGS = {
    "nearest": ({"scale": 1.7, "align_corners": False}, lambda x: F.interpolate(x, scale_factor=1.7)),
    "nearest_exact": ({"scale": None, "align_corners": False}, lambda x: F.interpolate(x, 5, mode="nearest-exact")),
    "linear": ({"scale": None, "align_corners": True}, lambda x: F.interpolate(x, 20, None, "bilinear", True)),
    "cubic": ({"scale": None, "align_corners": False}, lambda x: F.interpolate(x, 20, None, "bicubic")),
    "average": (
        {"window": 3, "stride": 2, "padding": 1, "counts_padding": True},
        lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
    ),
    "adaptive_average": ({}, lambda x: F.adaptive_avg_pool2d(x, 4)),
    "reflect": ({"before": 2}, lambda x: F.pad(x, (2, 3, 2, 0), "reflect")),
    "linear_antialias": ({}, lambda x: F.interpolate(x, (4, 9), mode="bilinear", antialias=True)),
    "cubic_antialias": ({}, lambda x: F.interpolate(x, (13, 3), mode="bicubic", antialias=True)),
    "replicate": ({"before": 2}, lambda x: F.pad(x, (2, 3, 2, 0), "replicate")),
}


@case(*zip(RESAMPLINGS))
def resample(t, mode):
    x, (fields, function) = torch.randn(2, 19, 10, 7), RESAMPLINGS[mode]
    y = last(function(x))
    t.step(
        "resample",
        x=t.input(last(x)),
        y=t.output(y.shape),
        down={"mode": mode, **fields},
        across={"mode": mode, **fields},
    )
    return [y]


@case()
def integers(t):
    pixels, labels = torch.randint(256, (5, 37), dtype=torch.uint8), torch.randint(-9, 300, (5, 37))
    inputs = t.input(pixels), t.input(labels)
    code = [["mul", 0, 1], ["whole", 2]]
    t.step("pointwise", y=t.output([5, 37], torch.int32), inputs=list(inputs), code=code)
    t.map("less", t.output([5, 37], torch.bool), *inputs)
    return [(pixels * labels).int(), pixels < labels]


@case()
def take(t):
    x, columns = torch.randn(3, 6, 9), torch.randint(-9, 9, (4, 1))
    rows = t.step("arange", y=t.buffer([3], torch.int64), start=5, step=-2)
    memory = t.input(x)[0]
    source = [memory, "float32", 0, [3, 1, 1, 6, 9], [54, 0, 0, 9, 1]]
    indices = [expanded(view, [3, 4, 3]) for view in (rows, t.input(columns))]
    t.step("take", x=source, y=t.output([3, 4, 3]), indices=indices, wraps=True)
    return [x[:, torch.tensor([5, 3, 1]), columns]]


@case((1,), (21,))
def along_terms(t, inner):
    x = torch.randn(3, 37, inner)
    source = t.input(x)
    t.step("variance", x=source, y=t.output([3, inner]), correction=1.0, root=True)
    t.step("cumsum", x=source, y=t.output(x.shape))
    for count, largest in (1, True), (4, False):
        t.step("top_k", x=source, y=t.output([3, count, inner], torch.int64), largest=largest, nan_first=False)
    return [x.std(1), x.cumsum(1), x.argmax(1, True), x.topk(4, 1, largest=False).indices]


@case()
def lstm(t):
    layer, x, state = (
        torch.nn.LSTM(5, 19, bias=False).requires_grad_(False),
        torch.randn(4, 3, 5),
        torch.randn(2, 3, 19),
    )
    y, (_, cell) = layer(x.flip(0), (state[:1], state[1:]))
    t.step(
        "lstm", x=t.input(x @ layer.weight_ih_l0.T), hidden=t.input(state[0]), cell=t.input(state[1]),
        y=t.output(y.shape), last_cell=t.output([3, 19]), filter=t.filter(layer.weight_hh_l0[..., None, None]),
        reverse=True,
    )  # fmt: skip
    return [y.flip(0), cell[0]]


@case((70, 2, False), (5, 0, True))
def roi_align(t, width, samples, aligned):
    x = torch.randn(2, width, 9, 21)
    boxes = torch.tensor([[0, 1.3, 2.2, 30.7, 11.1], [1, -7.4, -5.3, 50.2, 21.9], [1, 8.1, 8.3, 8.6, 9.2]])
    y = torchvision.ops.roi_align(x.double(), boxes.double(), (3, 2), 0.5, samples, aligned)
    source = channels(t.input(F.pad(last(x), (2, 1))), 2, 2 + width)
    t.step(
        "roi_align", x=source, boxes=t.input(boxes), y=t.output(y.shape), scale=0.5, samples=samples, aligned=aligned
    )
    return [y.float()]


@case()
def gru(t):
    layer, x, state = torch.nn.GRU(5, 19).requires_grad_(False), torch.randn(4, 3, 5), torch.randn(3, 19)
    y, _ = layer(x.flip(0), state[None])
    t.step(
        "gru", x=t.input(F.linear(x, layer.weight_ih_l0, layer.bias_ih_l0)), hidden=t.input(state), y=t.output(y.shape),
        filter=t.filter(layer.weight_hh_l0[..., None, None]), bias=t.constant(layer.bias_hh_l0), reverse=True,
    )  # fmt: skip
    return [y.flip(0)]


@case()
def products_and_ties(t):
    x = torch.randn(3, 70, 1).round() + 0.5
    source = t.input(x)
    t.step("cumsum", x=source, y=t.output(x.shape), products=True)
    for ties, count in ("sort", 70), ("topk", 9), ("unsorted_topk", 9):
        t.step("top_k", x=source, y=t.output([3, count, 1], torch.int64), largest=True, nan_first=False, ties=ties)
    return [x.cumprod(1), x.argsort(1, True), x.topk(9, 1).indices, x.topk(9, 1, sorted=False).indices]


@case(
    ("replace", torch.uint8), ("add", torch.int64), ("mul", torch.int32), ("max", torch.float32), ("min", torch.float32)
)
def put(t, combine, dtype):
    x, values, index = (
        torch.randint(9, (3, 5, 20)).to(dtype),
        torch.randint(4, (2, 7, 20)).to(dtype),
        torch.randint(-5, 5, (2, 7, 20)),
    )
    t.step(
        "put", x=t.input(x), y=t.output(x.shape, dtype), values=t.input(values), indices=[t.input(index)],
        axes=[0, 3, 2], combine=combine, wraps=True,
    )  # fmt: skip
    name = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin"}.get(combine)
    return [x.scatter_reduce(1, index % 5, values, name) if name else x.scatter(1, index % 5, values)]


@case(
    ("cubic", "reflection", "edges", 2, 35), ("linear", "zeros", "centres", 3, 2), ("nearest", "border", "edges", 2, 1)
)
def sample(t, mode, padding, units, rank, count):
    x, gains = torch.randn(2, count, *(4, 5, 6)[:rank]), torch.randn(2, 19, 3)
    grid = torch.randint(-96, 96, (2, 19, 3, rank)) / 64
    t.step(
        "sample", x=t.input(last(x)), grid=t.input(grid), gains=t.input(gains), y=t.output([2, 19, count]), mode=mode,
        padding=padding, units=units,
    )  # fmt: skip
    places, name = grid[:, None] if rank == 3 else grid, mode if mode == "nearest" else f"bi{mode}"
    samples = F.grid_sample(x, places, name, padding, units == "centres").view(2, count, 19, 3)
    return [last((samples * gains[:, None]).sum(-1))]


@case()
def argmax_pool(t):
    x = torch.randn(2, 19, 4, 7, 9).round()
    y, indices = map(last, F.max_pool3d(x, (2, 3, 3), 2, (0, 1, 1), (1, 2, 2), return_indices=True))
    window = {"window": 3, "stride": 2, "padding": 1, "dilation": 2}
    t.step(
        "argmax_pool", x=t.input(last(x)), y=t.output(y.shape), indices=t.output(y.shape, torch.int64), deep={},
        down=window, across=window,
    )  # fmt: skip
    return [y, indices]


@case()
def pointwise_float64(t):
    a, b = torch.randn(300, 3).half(), torch.randint(-99, 99, (3, 300), dtype=torch.int8)
    inputs, code = [permuted(t.input(a), 1, 0), t.input(b)], [["silu", 0], ["mul_add", 2, 1, 1]]
    dtypes = torch.float64, torch.float16, torch.int16
    for dtype in dtypes:
        t.step("pointwise_float64", y=t.output(b.shape, dtype), inputs=inputs, code=code)
    return [(F.silu(a.T.double()) * b + b).to(dtype) for dtype in dtypes]


@case()
def short_rows(t):
    points, scales = torch.randn(7, 2, 400), torch.randn(2)
    t.map("mul", t.output([7, 400, 2]), permuted(t.input(points), 0, 2, 1), expanded(t.constant(scales), [7, 400, 2]))
    return [points.mT * scales]


@case()
def check(t):
    t.step("check", x=t.input(torch.tensor([True])), y=t.output([1], torch.bool), text="it is false")
    return [torch.tensor([True])]


@case()
def network(t):
    """With open axes, a condition and a reused buffer. It returns its features and its scores."""
    x = torch.randn(2, 3, 12, 14)
    image = t.input(x, ["batch", 3, "height", "width"])
    t.table["conditions"].append([t.size("eq", t.size("mod", "height", 2), 0), "height % 2 == 0 (model.py:12)"])
    height, width = t.size("floordiv", "height", 2), t.size("floordiv", t.size("add", "width", 1), 2)
    shape, pixels = ["batch", height, width, 16], t.product(height, width)
    stem, block, head = torch.randn(16, 3, 3, 3) / 5, torch.randn(16, 16, 3, 3) / 12, torch.randn(5, 16, 1, 1)
    a = t.conv(permuted(image, 0, 2, 3, 1), t.buffer(shape), t.filter(stem, stride=2), 1, planar=True)
    b = t.map("relu", t.buffer(shape), a)
    c = t.conv(b, t.buffer(shape, reuses=a), t.filter(block), 1, other=a, winograd=True)
    features = t.map("tanh", t.output(shape), c)
    rows = [features[0], "float32", 0, ["batch", pixels, 16], [features[4][0], 16, 1]]
    means = t.step("reduce", x=rows, y=t.buffer(["batch", 16]), operation="mean")
    as_pixels = [
        [view[0], "float32", 0, ["batch", 1, 1, n], [n, n, n, 1]]
        for view, n in ((means, 16), (t.output(["batch", 5]), 5))
    ]
    t.conv(*as_pixels, t.filter(head))
    t.table["outputs"][0] = permuted(features, 0, 3, 1, 2)

    def reference(x):
        a = F.conv2d(x, stem, None, 2, 1)
        features = (F.conv2d(a.relu(), block, None, 1, 1) + a).tanh()
        return [features, features.mean((2, 3)) @ head.flatten(1).T]

    t.reference = reference
    return reference(x)


network.axes = "batch", "height", "width"

"""Random calls of ATen operators. Each function returns the arguments of one, perhaps ending in a dict of keywords."""

import math
from functools import partial
from random import choice, randint, sample, uniform

import torch


def flag():
    return choice([False, True])


def ints(low, high, count):
    return [randint(low, high) for _ in range(count)]


def shape(rank=None):
    return ints(2, 5, randint(1, 4) if rank is None else rank)


def real(*sizes):
    return torch.randn(sizes or shape()) * 2


def positive(*sizes):
    return real(*sizes).abs() + 0.1


def whole(*sizes):
    return torch.randint(-4, 5, sizes or shape())


def mask(*sizes):
    return real(*sizes) > 0


def tied(*sizes):
    return whole(*sizes).float()


def either():
    return choice([real, whole])()


def complexes():
    return torch.complex(x := real(), real(*x.shape))


def nonzero(*sizes):
    return whole(*sizes) * 2 + 1


def maybe(value):
    return choice([None, value])


def beside(x, make=real):
    """A tensor that broadcasts to `x`."""
    return make(*(choice([1, size]) for size in x.shape[randint(0, x.dim() - 1) :]))


def pair(first=real, second=real):
    return (x := first()), beside(x, second)


def axis(x):
    return randint(-x.dim(), x.dim() - 1)


def axes(x):
    return [dim - x.dim() * flag() for dim in sample(range(x.dim()), randint(1, x.dim()))]


def on_axis(make=real):
    return (x := make()), axis(x)


def resized(x, dim, size):
    return [size if n == dim % x.dim() else own for n, own in enumerate(x.shape)]


def image(rank, channels=None, make=real):
    return make(randint(1, 2), channels or randint(1, 3), *ints(6, 11, rank))


def sliced():
    x, dim = on_axis()
    return x, dim, maybe(randint(-7, 1)), choice([None, 2**63 - 1, -1, randint(2, 7)]), randint(1, 3)


def selected():
    x, dim = on_axis()
    return x, dim, randint(-x.shape[dim], x.shape[dim] - 1)


def written(reader, arguments):
    x, *place = arguments
    return x, torch.randn_like(reader(x, *place)), *place


def indexed():
    x = real(*shape(4))
    chosen = sample(range(4), 2)
    return x, [torch.randperm(x.shape[n])[:2] - x.shape[n] * flag() if n in chosen else None for n in range(4)]


def put():
    x, indices = indexed()
    if flag():
        return x, [None, mask(*x.shape[1:3])], torch.tensor(3.0), flag()
    return x, indices, torch.randn_like(torch.ops.aten.index(x, indices)), flag()


def scattered(unique):
    x, dim = on_axis()
    sizes = resized(x[..., 1:], dim, x.shape[dim])
    index = torch.rand(sizes).argsort(dim) if unique else torch.randint(x.shape[dim], sizes)
    return x, dim, index, torch.randn_like(x)


def index_written(index):
    x, dim = on_axis()
    return x, dim, index, real(*resized(x, dim, len(index)))


def joined():
    x, dim = on_axis()
    return [x, whole(*resized(x, dim, 3)), torch.empty(0)], dim


def split():
    x, dim = on_axis()
    return x, [1, x.shape[dim] - 1], dim


def spectrum(x):
    return x, sample(range(x.dim()), randint(1, min(x.dim(), 3))), randint(0, 2)


def half_spectrum():
    x, dims, normalization = spectrum(real())
    return torch.fft.rfftn(x, dim=dims), dims, normalization, x.shape[dims[-1]]


def layer_norm():
    x = real(*shape(3)) + 10
    last = x.shape[-randint(1, 2) :]
    return x, last, maybe(real(*last)), maybe(real(*last)), 1e-3


def channel_norm(channels=6):
    return image(randint(1, 3), channels) + 10, maybe(real(channels)), maybe(real(channels))


def group_norm():
    x, *affine = channel_norm()
    return x, *affine, len(x), 6, math.prod(x.shape[2:]), choice([1, 2, 3, 6]), 1e-3


def convolution():
    rank, groups, transposed = randint(1, 3), randint(1, 3), flag()
    inputs, outputs, stride = randint(1, 2), randint(1, 2), ints(1, 3, rank)
    weight = real(*((groups * inputs, outputs) if transposed else (groups * outputs, inputs)), *ints(1, 3, rank))
    extra = [randint(0, step - 1) * transposed for step in stride]
    options = stride, ints(0, 2, choice([1, rank])), ints(1, 2, rank), transposed, extra, groups
    return image(rank, groups * inputs), weight, maybe(real(groups * outputs)), *options


def attention():
    queries, keys, width = shape(3)
    visible = mask(queries, keys).index_fill(0, torch.tensor(0), False)
    allowed, shared = choice([None, None, visible, real(2, 1, queries, keys)]), flag()
    tensors = real(2, 4, queries, width), real(2, 4 - 2 * shared, keys, width), real(2, 4 - 2 * shared, keys, 3)
    return *tensors, allowed, 0.0, allowed is None and flag(), {"scale": maybe(0.3), "enable_gqa": shared}


def lstm():
    options = flag(), randint(1, 2), 0.0, False, flag(), flag()
    layer = torch.nn.LSTM(3, 4, options[1], options[0], bidirectional=options[4], proj_size=choice([0, 2]))
    x, count = real(*shape(2), 3), options[1] * (1 + options[4])
    states = [real(count, x.shape[1 - options[5]], size) for size in (layer.proj_size or 4, 4)]
    return x, states, [weight.detach() for weight in layer.parameters()], *options


def pool(rank):
    kernel = ints(2, 3, rank)
    return image(rank, make=tied), kernel, choice([[], ints(1, 3, rank)]), ints(0, 1, rank)


def adaptive(rank):
    x = image(rank, make=tied)
    return x, choice([[1] * rank, ints(1, 13, rank), [size // (2 - size % 2) for size in x.shape[2:]]])


def grid(rank):
    points = real(2, *shape(rank), rank)
    return real(2, 3, *shape(rank)), points, randint(0, 4 - rank), randint(0, 2), flag()


def patches():
    x, options = image(2), (ints(1, 3, 2), ints(1, 2, 2), ints(0, 2, 2), ints(1, 3, 2))
    return torch.randn_like(torch.nn.functional.unfold(x, *options)), x.shape[2:], *options


def resizing(rank, corners):
    factors = [choice([2.0, 4.0, 3.0, 1.0, 0.5, 0.6, 1.03125, 1.5]) for _ in range(rank)]
    size, factors = choice([(ints(2, 25, rank), None), (None, factors)])
    return image(rank), size, *([flag()] if corners else []), factors


def each(names, case):
    return dict.fromkeys(names.split(), case)


def overloads(names, overload, case):
    return {f"{name}.{overload}": case for name in names.split()}


CASES = {
    **each("asinh atan cos cosh erf erfc exp exp2 expm1 sin sinh tanh sigmoid", lambda: (either(),)),
    **each("abs neg relu sign ceil floor trunc alias clone detach lift_fresh_copy", lambda: (either(),)),
    **each("signbit silu mish hardswish hardsigmoid", lambda: (real() * 3,)),
    **each("acos asin atanh erfinv tan", lambda: (real().tanh() * 0.9,)),
    **each("acosh log log10 log1p log2 reciprocal rsqrt sqrt", lambda: (positive() + 1,)),
    **each("isinf isnan", lambda: (tied().sign().log(),)),
    **each("angle _conj view_as_real", lambda: (complexes(),)),
    **each("atan2 hypot complex fmax fmin copysign.Tensor", pair),
    **each("maximum minimum mul.Tensor", lambda: pair(either)),
    **each("logical_and logical_or logical_xor", lambda: pair(mask, whole)),
    **each("logical_not bitwise_not", lambda: (choice([mask, whole])(),)),
    **overloads("eq ne lt le gt ge", "Tensor", lambda: pair(whole, tied)),
    **overloads("eq ne lt le gt ge", "Scalar", lambda: (whole().to(torch.int8), choice([1, 0.5, 2.0]))),
    **overloads("bitwise_and bitwise_or bitwise_xor", "Tensor", lambda: pair(choice([mask, whole]), mask)),
    **overloads("bitwise_and bitwise_or bitwise_xor", "Scalar", lambda: (whole(), 3)),
    **overloads("add sub", "Tensor", lambda: (*pair(either), {"alpha": choice([1, 3])})),
    **overloads("add sub", "Scalar", lambda: (either(), choice([2, 0.5]), choice([1, 3]))),
    **overloads("div fmod remainder", "Tensor", lambda: pair(either, nonzero)),
    **overloads("mul div fmod remainder copysign", "Scalar", lambda: (either(), choice([-3, 1.5]))),
    "div.Tensor_mode": lambda: (*pair(either, nonzero), {"rounding_mode": choice([None, "floor", "trunc"])}),
    "div.Scalar_mode": lambda: (either(), -3, {"rounding_mode": choice(["floor", "trunc"])}),
    "pow.Tensor_Scalar": lambda: choice([(either(), choice([2, 3.0])), (positive(), choice([0.5, -0.5, -2, 1.3]))]),
    "pow.Tensor_Tensor": lambda: pair(positive),
    "pow.Scalar": lambda: (2.5, real()),
    **overloads("__lshift__ __rshift__", "Scalar", lambda: (whole(), randint(0, 3))),
    **overloads("__lshift__ __rshift__", "Tensor", lambda: (x := whole(), beside(x, whole).abs())),
    "round.decimals": lambda: (real(), {"decimals": randint(0, 2)}),
    "round": lambda: (tied() / 2,),
    "clamp": lambda: (either(), *choice([(None, 1), (-0.5, None), (-1, 2), (2, -1), (0, 2**63 - 1)])),
    "clamp.Tensor": lambda: (x := real(), beside(x), maybe(beside(x))),
    "where.self": lambda: (x := mask(), beside(x), beside(x, whole)),
    "_to_copy": lambda: (real(), {"dtype": choice([torch.int64, torch.bool, torch.bfloat16, torch.float64])}),
    "hardtanh": lambda: (real(), *choice([(), (0.0, 2.0)])),
    "leaky_relu": lambda: (real(), *choice([(), (0.2,)])),
    "elu": lambda: (real(), *ints(1, 3, randint(0, 3))),
    "celu": lambda: (real(), *choice([(), (2.0,)])),
    "softplus": lambda: (real(), *ints(1, 3, randint(0, 2))),
    "gelu": lambda: (real(), {"approximate": choice(["none", "tanh"])}),
    "polar": lambda: pair(positive),
    "view_as_complex": lambda: (real(*shape(), 2),),
    # Shapes
    "full": lambda: (shape(), choice([True, 3, -math.inf])),
    **each("full_like fill.Scalar", lambda: (either(), 2.5)),
    "scalar_tensor": lambda: (2.5, {"dtype": choice([torch.float32, torch.int64])}),
    "empty.memory_format": lambda: ([*shape(), 0],),
    **each("empty_strided empty_permuted", lambda: ([randint(1, 5), 0], [1, 0])),
    "arange.start_step": lambda: choice([(randint(-3, 3), randint(4, 9)), (0, 1, uniform(0.1, 0.5)), (7, -2, -2)]),
    "copy": lambda: pair(real, whole),
    **each("view _unsafe_view", lambda: (x := real(), [-1, x.shape[0], 1])),
    "permute": lambda: (x := real(), sample(range(-x.dim(), 0), x.dim())),
    "transpose.int": lambda: (x := real(), axis(x), axis(x)),
    "expand": lambda: (real(3, 1, 1), [*shape(), -1, randint(1, 4), -1]),
    "squeeze.dim": lambda: (x := real(1, 3, 1), axis(x)),
    "squeeze.dims": lambda: (x := real(1, 3, 1), axes(x)),
    "unsqueeze": on_axis,
    "cat": joined,
    "split_with_sizes": split,
    "repeat": lambda: (x := real(), ints(1, 2, x.dim() + flag())),
    "flip": lambda: (x := real(), axes(x)),
    "roll": lambda: (x := real(), *choice([([3],), (ints(-7, 7, len(dims := axes(x))), dims)])),
    "diagonal": lambda: (real(*shape(3)), randint(-1, 1), *sample(range(3), 2)),
    "constant_pad_nd": lambda: (image(2), ints(-2, 3, 2 * randint(1, 2)), choice([0, -math.inf])),
    **{
        f"{kind}_pad{rank}d": partial(lambda rank: (image(rank), ints(-1, 4, 2 * rank)), rank)
        for kind in ("reflection", "replication")
        for rank in (1, 2, 3)
    },
    "unfold": lambda: (*on_axis(), randint(1, 2), randint(1, 3)),
    "as_strided": lambda: (real(8, 9), shape(3), ints(0, 5, 3), maybe(4)),
    # Indexing
    "slice.Tensor": sliced,
    "select.int": selected,
    "slice_scatter": lambda: written(torch.ops.aten.slice, sliced()),
    "select_scatter": lambda: written(torch.select, selected()),
    **each("index.Tensor _unsafe_index.Tensor", indexed),
    "index_put": put,
    "index_select": lambda: (*on_axis(), torch.randint(2, choice([(), (5,)]))),
    "index_add": lambda: (*index_written(torch.tensor([1, 0, 1])), {"alpha": choice([1, 2])}),
    "index_copy": lambda: index_written(torch.tensor([1, 0])),
    "index_fill.int_Scalar": lambda: (*on_axis(), torch.tensor([-1]), 1.5),
    "index_fill.int_Tensor": lambda: (*on_axis(), torch.tensor([1, 0]), torch.tensor(1.5)),
    "embedding": lambda: (real(5, 3), whole().abs(), choice([-1, 2]), flag()),
    "one_hot": lambda: (whole().abs(), 6),
    "gather": lambda: scattered(False)[:3],
    "scatter.src": lambda: scattered(True),
    "scatter.value": lambda: (*scattered(False)[:3], 1.5),
    "scatter_add": lambda: scattered(False),
    "scatter_reduce.two": lambda: (
        *scattered(False),
        choice(["sum", "mean", "prod", "amax", "amin"]),
        {"include_self": flag()},
    ),
    "masked_scatter": lambda: (*pair(real, mask), real(625)),
    # Reductions
    **each("sum max min any", lambda: (choice([real, whole, mask])(),)),
    **each("mean prod", lambda: (real(2, 3),)),
    **each("sum.dim_IntList mean.dim amax amin", lambda: (x := real(), choice([[], axes(x), axes(x)]), flag())),
    **each("prod.dim_int any.dim max.dim min.dim argmax argmin", lambda: (*on_axis(tied), flag())),
    "any.dims": lambda: (x := real() > 2, axes(x), flag()),
    **overloads(
        "var var_mean std std_mean",
        "correction",
        lambda: (x := real(), axes(x), {"correction": maybe(0), "keepdim": flag()}),
    ),
    "linalg_vector_norm": lambda: (x := real(), choice([0, 1, 2, 3, math.inf, -math.inf]), maybe(axes(x)), flag()),
    "_cdist_forward": lambda: (real(2, 4, 3), real(2, 5, 3), choice([1.0, 2.0]), None),
    **each("cumsum cumprod", lambda: on_axis(choice([real, mask]))),
    **each("_softmax _log_softmax", lambda: (*on_axis(), False)),
    "sort": lambda: (*on_axis(), flag()),
    "sort.stable": lambda: (x := tied(), {"stable": True, "dim": axis(x), "descending": flag()}),
    "topk": lambda: (x := real(), 2, axis(x), flag()),
    "kthvalue": lambda: (x := real(), randint(1, 2), axis(x), flag()),
    "median.dim": lambda: (*on_axis(), flag()),
    **each("cummax logcumsumexp", lambda: on_axis(tied)),
    "searchsorted.Tensor": lambda: (tied(*[3] * flag(), 5).sort().values, tied(3, 4), {"right": flag()}),
    "bucketize.Tensor": lambda: (tied(), tied(5).sort().values, {"right": flag()}),
    "_fft_r2c": lambda: (*spectrum(real()), flag()),
    "_fft_c2c": lambda: (*spectrum(complexes()), flag()),
    "_fft_c2r": half_spectrum,
    # Norms
    "native_layer_norm": layer_norm,
    "native_group_norm": group_norm,
    "_native_batch_norm_legit_no_training": lambda: (*channel_norm(), real(6), positive(6), 0.1, 1e-3),
    "_native_batch_norm_legit.no_stats": lambda: (*channel_norm(), True, 0.1, 1e-3),
    "instance_norm": lambda: (
        *channel_norm(),
        *choice([(None, None, True), (real(6), positive(6), False)]),
        *(0.1, 1e-3, False),
    ),
    # Products
    "mm": lambda: (x := real(*shape(2)), real(x.shape[1], 3)),
    "bmm": lambda: (x := whole(*shape(3)), whole(len(x), x.shape[2], 3)),
    "matmul": lambda: (x := real(), real(x.shape[-1], *choice([(), (3,)]))),
    "addmm": lambda: (real(3), real(2, 4), real(4, 3), {"beta": randint(0, 2), "alpha": uniform(0, 2)}),
    "baddbmm": lambda: (real(2, 1), real(5, 2, 4), real(5, 4, 3), {"beta": randint(0, 2)}),
    "linear": lambda: (x := real(), real(3, x.shape[-1]), maybe(real(3))),
    "convolution": convolution,
    "scaled_dot_product_attention": attention,
    "lstm.input": lstm,
    # Pooling and sampling
    **{
        name.format(rank): partial(case, rank)
        for name, case, ranks in (
            ("max_pool{}d", lambda rank: (*pool(rank), ints(1, 2, rank), flag()), (1, 2, 3)),
            ("max_pool{}d_with_indices", lambda rank: (*pool(rank), ints(1, 2, rank), flag()), (2, 3)),
            ("avg_pool{}d", lambda rank: (*pool(rank), flag(), flag(), *[maybe(5)] * (rank > 1)), (1, 2, 3)),
            ("adaptive_max_pool{}d", adaptive, (2, 3)),
            ("adaptive_avg_pool{}d", adaptive, (1, 2, 3)),
            ("_adaptive_avg_pool{}d", adaptive, (2, 3)),
            ("grid_sampler_{}d", grid, (2, 3)),
            ("upsample_nearest{}d.vec", partial(resizing, corners=False), (1, 2, 3)),
            ("_upsample_nearest_exact{}d.vec", partial(resizing, corners=False), (1, 2, 3)),
        )
        for rank in ranks
    },
    "upsample_linear1d.vec": partial(resizing, 1, True),
    "upsample_trilinear3d.vec": partial(resizing, 3, True),
    **overloads(
        "upsample_bilinear2d upsample_bicubic2d _upsample_bilinear2d_aa _upsample_bicubic2d_aa",
        "vec",
        partial(resizing, 2, True),
    ),
    "col2im": patches,
}

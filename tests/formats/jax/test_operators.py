"""Each entry of the table against torch. Set NORMOPT_DRAWS for more random calls of each."""

import os

import pytest
import torch
import torch.nn.functional as F
from aten_cases import CASES
from lowered import answers, assert_agree, calls, graph_of, module_graph, on_jax, on_torch

from normopt.formats import resizing
from normopt.formats.jax import capturing, format
from normopt.formats.jax.graph import Program

DRAWS = int(os.environ.get("NORMOPT_DRAWS", 2))
NAMES = sorted(CASES)
IMAGES = [name for name in NAMES if any(word in name for word in ("pool", "upsample", "convolution", "grid_"))]
GROUP = 25  # operators in one program: compiling costs less that way


@pytest.mark.parametrize("start", range(0, len(NAMES), GROUP), ids=NAMES.__getitem__)
def test_entries_agree_with_torch(start, tmp_path):
    graph, inputs, outputs, labels = graph_of(calls(NAMES[start : start + GROUP], DRAWS))
    format.write(Program(graph, {}, capturing.kind_of(inputs), list(range(len(outputs)))), {}, tmp_path)
    assert_agree(labels, format.JAX.load(tmp_path)(*inputs), outputs)


def test_every_entry_has_a_case():
    """Sizes and control flow need a captured model, and are in test_format.py."""
    untested = {name for name in format.known() - set(CASES) if not name.startswith(("python.", "sym_"))}
    assert untested == {"_assert_scalar", "_local_scalar_dense"}
    assert {capturing._name(target) for target in resizing.RESIZERS} <= set(CASES) <= format.known()


def assert_gradients(drawn, shape=lambda name, position, x: x.shape):
    graph, inputs, outputs, labels = graph_of(drawn, differentiable=True)
    owners = [(call, position) for call in drawn for position in range(len(call.tensors()))]
    shapes = [shape(call.name, position, x) for (call, position), x in zip(owners, inputs, strict=True)]
    weights, expected = on_torch(inputs, outputs)
    actual, gradients = on_jax(graph, inputs, weights, shapes)
    assert_agree(labels, actual, outputs)
    assert_agree(owners, gradients, expected, 2e-4)


def image_calls():
    """Those in three dimensions run the same code, and are slow to compile."""
    return calls([name for name in IMAGES if "3d" not in name or DRAWS > 2], DRAWS // 2)


def test_gradients_agree_with_torch():
    """jax has none for a scatter's product."""
    drawn = calls([name for name in NAMES if name not in IMAGES or DRAWS > 2], DRAWS // 2)
    drawn = [call for call in drawn if (call.name, call.args[-1:]) != ("scatter_reduce.two", ["prod"])]
    assert_gradients([call for call in drawn if call.is_differentiable()])


def test_images_and_their_gradients_at_open_sizes():
    def shape(name, position, x):
        if name.startswith("grid_"):
            return ["two", *x.shape[1:]]
        return (
            x.shape
            if position
            else [f"{axis}{size}" if axis != "c" else size for axis, size in zip("ncdhw", x.shape, strict=False)]
        )

    assert_gradients([call for call in image_calls() if call.is_differentiable()], shape)


KINKS = {
    **{name: getattr(F, name) for name in ("relu", "relu6", "hardtanh", "leaky_relu", "hardswish", "hardsigmoid")},
    **{name: getattr(F, name) for name in ("elu", "celu", "selu", "softplus", "logsigmoid", "mish", "silu", "gelu")},
    "abs": torch.abs,
    "clamp": lambda x: x.clamp(-1, 3) + x.clamp_min(0) * 2 + x.clamp_max(1) * 4,
    "clamp to tensors": lambda x: x.clamp(x.flip(0), None) + 2 * x.clamp(None, x.flip(1)),
    "maximum": lambda x: x.maximum(x.flip(0)) + 2 * x.fmax(x.flip(0)) + 4 * x.fmin(x.flip(1)),
    "max": lambda x: x.max(-1).values + 2 * x.min(-1).values + 4 * x.amax(-1) + x.max(),
    "cummax": lambda x: x.cummax(-1).values,
    "max pool": lambda x: F.max_pool2d(x.relu(), 3, 2, 1),
    "dilated max pool": lambda x: F.max_pool2d(x, 2, 1, 1, 2),
    "adaptive max pool": lambda x: F.adaptive_max_pool2d(x, 4) + F.adaptive_max_pool2d(x, 1),
    "norms": lambda x: x.norm(dim=-1) + x.norm(1, dim=-1) + x.norm(3, dim=-1) + x.std(-1),
    "normalize": lambda x: F.normalize(x, dim=-1, eps=0.1),
    "distances": lambda x: torch.cdist(x[0], x[0]),
    "masked attention": lambda x: F.scaled_dot_product_attention(x.tanh(), x.tanh(), x.tanh(), x > 0),
    "detach": lambda x: x * x.detach(),
}


def test_gradients_at_kinks_and_ties():
    x = torch.tensor([-100.0, -3, -1, 0, 0, 1, 3, 6, 100])[torch.randint(9, (2, 2, 6, 6))]
    x[:, :, 0] = 0
    inputs = [x.clone().requires_grad_() for _ in KINKS]
    graph, outputs = module_graph(lambda xs: [f(x) for f, x in zip(KINKS.values(), xs, strict=True)], inputs)
    weights, expected = on_torch(inputs, outputs)
    assert all(gradient.isfinite().all() for gradient in expected)
    assert_agree(KINKS, on_jax(graph, inputs, weights)[1], expected, 2e-4)


def test_gradients_of_products_in_bfloat16():
    graph, inputs, outputs, _ = graph_of(calls(["convolution", "linear", "scaled_dot_product_attention"], 2), True)
    weights, expected = on_torch(inputs, outputs)
    for actual, wanted in zip(on_jax(graph, inputs, weights, precision="bf16")[1], expected, strict=True):
        assert wanted is None or (actual - wanted).norm() <= 0.05 * wanted.norm()


def test_a_value_that_is_not_finite_spreads_no_further_than_in_torch():
    drawn = image_calls() + calls(["col2im", "grid_sampler_2d"], 4)
    for x in (call.args[0].view(-1) for call in drawn):
        x[0], x[len(x) // 3] = torch.nan, torch.inf
    graph, inputs, outputs, labels = graph_of(drawn)
    for label, actual, expected in zip(labels, on_jax(graph, inputs)[0], outputs, strict=True):
        finite = expected.isfinite() & expected.is_floating_point()
        assert_agree([label], [actual[finite]], [expected[finite]])


def test_nearest_pixels_at_sizes_where_float32_rounds_them_away():
    """Of 26 rows, exact arithmetic takes the 13th for the 11th of 22, and torch the one before."""
    pairs = [(26, 22), (14, 46), (2, 82), (2, 97), (6, 74), (4, 194), (1021, 3001)]
    inputs = [torch.arange(float(old))[None, None] for old, _ in pairs] + [torch.zeros(new) for _, new in pairs]

    def resized(xs):
        images = list(zip(xs[: len(pairs)], xs[len(pairs) :], strict=True))
        return [F.interpolate(x, like.shape, mode=mode) for x, like in images for mode in ("nearest", "nearest-exact")]

    graph, outputs = module_graph(resized, inputs, open_axis=-1)
    assert outputs[0][0, 0, 11] == 12
    for shapes in None, [(*x.shape[:-1], f"n{x.shape[-1]}") for x in inputs]:
        assert_agree(range(len(outputs)), on_jax(graph, inputs, shapes=shapes)[0], outputs, 0)


INDEXING = {
    "index": lambda x, i: x[:, i],
    "index of integers": lambda x, i: x.long()[i],
    "comparison": lambda x, i: (x[i] < 100).float(),
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(1, i[None]),
    "take": lambda x, i: x[0].take(i),
    "take_along_dim": lambda x, i: x.take_along_dim(i[None], 1),
    "embedding": lambda x, i: F.embedding(i, x).argmax(1),
    "one_hot": lambda x, i: F.one_hot(i, 4).float(),
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
    "index_put": lambda x, i: x.index_put((i,), x[:2]),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 1.0),
    "scatter": lambda x, i: x.scatter(1, i[None], 1.0),
    "scatter_add": lambda x, i: x.scatter_add(1, i[None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[None], x, "amax"),
    "masked_scatter": lambda x, i: x[0].masked_scatter(torch.arange(4) <= i[0], x[1, :3]),
}


@pytest.mark.parametrize("name", INDEXING)
def test_an_index_that_torch_refuses_gives_no_plausible_numbers(name):
    x, refused = torch.randn(4, 4), 0
    graph, _ = module_graph(lambda xs: [INDEXING[name](*xs)], [x, torch.tensor([2, 1])])
    several = [[x, torch.tensor([index, 1])] for index in (3, 4, -1, -4, -5)]
    for inputs, actual in zip(several, answers(graph, several), strict=True):
        index = inputs[1]
        try:
            expected = INDEXING[name](*inputs)
        except (IndexError, RuntimeError):
            refused += 1
            assert (actual.isnan() if actual.is_floating_point() else actual == -(2**31)).all(), index
        else:
            assert_agree([index], [actual], [expected])
    assert refused or name == "take_along_dim"  # whose indices wrap around in later releases of torch

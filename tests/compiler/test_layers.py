"""What a convolution or a norm takes into its own kernel, in one to three dimensions."""

import pytest
import torch
import torch.nn.functional as F
from replay.planning import plan_of, steps_of
from toys import needs_kernels

pytestmark = needs_kernels
RANKS = pytest.mark.parametrize("rank", [1, 2, 3])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def constant(*shape):
    values = torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5
    return lambda x: values.to(x.dtype)


def layer(inputs, outputs, *window, transposed=False, **options):
    function = getattr(F, f"conv{'_transpose' * transposed}{len(window)}d")
    weight, bias = constant(*((inputs, outputs) if transposed else (outputs, inputs)), *window), constant(outputs)
    return lambda x: function(x, weight(x), bias(x), **options)


def image(channels, *sides):
    """As the kernels lay it out."""
    return torch.randn(2, *sides, channels).movedim(-1, 1)


def kernels(function, *inputs):
    """Without the last copy, which gives a result torch's layout."""
    steps = steps_of(function, *inputs, tolerance=2e-5)
    return steps[:-1] if steps[-1] == "Pointwise" else steps


@RANKS
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("act", ["relu", "leaky", "prelu", "one slope"])
def test_a_residual_and_an_activation_join_any_convolution(rank, transposed, act):
    first, second = (layer(20, 24, *[k] * rank, transposed=transposed, stride=2, padding=k // 2) for k in (3, 1))
    slopes = constant(24 if act == "prelu" else 1)
    function = {"relu": F.relu, "leaky": lambda x: F.leaky_relu(x, 0.2)}.get(act, lambda x: F.prelu(x, slopes(x)))
    assert kernels(lambda x: function(first(x) + second(x)), image(20, *[7, 6, 5][:rank])) == ["Convolution"] * 2


def test_a_slope_that_varies_along_a_row_is_no_epilogue():
    convolve, slopes = layer(20, 6, 1, 1), constant(6)
    steps = steps_of(lambda x: F.prelu(convolve(x).transpose(1, 3), slopes(x)), image(20, 5, 6))
    assert steps == ["Convolution", "Pointwise"]


@RANKS
@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate"])
def test_a_convolution_pads_for_itself(rank, mode):
    convolve = layer(20, 24, *[3] * rank)
    steps = kernels(lambda x: convolve(F.pad(x, [2, 1, 0, 1, 1, 3][: 2 * rank], mode)), image(20, *[7, 6, 5][:rank]))
    assert steps == ["Convolution"]


@pytest.mark.parametrize("options", [{"padding": 1}, {"groups": 20}, {"transposed": True}])
def test_a_reflection_is_copied_for_a_layer_that_cannot_make_it(options):
    convolve = layer(20 // options.get("groups", 1), 20, 3, 3, **options)
    assert kernels(lambda x: convolve(F.pad(x, [1] * 4, "reflect")), image(20, 7, 6)) == ["Resample", "Convolution"]


def test_padding_is_of_the_values_before_a_later_write():
    convolve = layer(20, 24, 3, 3)

    def function(x):
        padded = F.pad(y := x * 2, [1] * 4, "reflect")
        y[:, :3] = 5
        return convolve(padded), y

    assert "Resample" in steps_of(function, image(20, 7, 6))


@RANKS
@pytest.mark.parametrize("groups", [4, 24])
def test_a_norm_takes_moments_a_residual_and_a_slope(rank, groups):
    convolve, gain, shift = layer(24, 24, *[3] * rank, padding=1), constant(24), constant(24)

    def block(x):
        return x + F.leaky_relu(F.group_norm(convolve(x), groups, gain(x), shift(x)))

    assert kernels(block, x := image(24, *[7, 6, 5][:rank])) == ["Convolution", "GroupNorm"]
    assert "x2x24" in plan_of(block, x).program.texts[0].partition("->")[2]  # the moments


def test_two_norms_share_the_moments_of_a_large_result():
    convolve = layer(4, 32, 3, 3, padding=1)

    def block(x):
        y = convolve(x)
        return F.instance_norm(y) + F.group_norm(y, 2)

    assert kernels(block, image(4, 130, 128)) == ["Convolution", "GroupNorm", "GroupNorm"]


@RANKS
def test_a_gate_joins_the_pointwise_convolution_after_it(rank):
    expand, squeeze, project = (layer(*sizes, *[1] * rank) for sizes in ((20, 24), (24, 24), (24, 20)))

    def block(x):
        y = F.silu(expand(x))
        return x + project(squeeze(y.mean([*range(2, 2 + rank)], keepdim=True)).sigmoid() * y)

    steps = kernels(block, image(20, *[7, 6, 5][:rank]))
    assert steps == ["Convolution", "Reduce", "Convolution", "Pointwise", "Convolution"]


@pytest.mark.parametrize(
    ("window", "options", "is_joined"),
    [(1, {}, True), (3, {}, False), (1, {"stride": 2}, False), (1, {"padding": 1}, False), (1, {"groups": 2}, False)],
)
def test_a_norm_and_an_activation_join_only_a_pointwise_convolution_after_them(window, options, is_joined):
    convolve = layer(20 // options.get("groups", 1), 24, window, window, **options)
    mean, gain = constant(20), constant(20)

    def block(x):
        return convolve(F.batch_norm(x, mean(x), gain(x) ** 2 + 0.5, gain(x), mean(x)).relu())

    assert kernels(block, image(20, 7, 6)) == ["Pointwise"] * (not is_joined) + ["Convolution"]


@pytest.mark.parametrize("shape", [(2, 1, 7, 6), (2, 20, 1, 6), (2, 20, 7, 1), (2, 1, 1, 1), (2, 20, 7, 6)])
def test_a_factor_that_is_not_one_for_each_channel_is_no_scale(shape):
    convolve = layer(20, 24, 1, 1)
    assert kernels(lambda x, by: convolve(x * by), image(20, 7, 6), torch.randn(shape)) == ["Pointwise", "Convolution"]


def test_a_scaled_input_that_is_also_the_residual():
    convolve = layer(20, 20, 1, 1)

    def block(x, gate):
        y = x.tanh() * gate
        return convolve(y) + y, convolve(x * gate) + x

    assert steps_of(block, image(20, 7, 6), torch.randn(2, 20, 1, 1)).count("Convolution") == 2


def test_two_matrices_in_a_row_are_one():
    first, second, third = layer(20, 64, 1, 1), layer(64, 48, 1, 1), layer(48, 24, 1, 1)
    assert kernels(lambda x: third(second(first(x))).relu(), image(20, 5, 6)) == ["Convolution"]


def test_a_low_rank_pair_stays_two():
    first, second = layer(64, 4, 1, 1), layer(4, 64, 1, 1)
    assert kernels(lambda x: second(first(x)), image(64, 5, 6)) == ["Convolution"] * 2


def test_matrices_along_different_axes_stay_two():
    first, second = constant(6, 6), constant(6, 6)
    steps = steps_of(lambda x: F.linear(F.linear(x, first(x)).mT, second(x)), torch.randn(2, 6, 6))
    assert steps.count("Convolution") == 2


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_a_decoder_mixes_its_levels_before_it_enlarges_them(mode):
    levels = [layer(16, 128, 1, 1, stride=stride) for stride in (1, 2, 4)]
    fuse, classify = layer(3 * 128, 128, 1, 1), layer(128, 5, 1, 1)

    def head(x):
        parts = [F.interpolate(level(x).relu(), x.shape[2:], mode=mode) for level in levels]
        return classify(fuse(torch.cat(parts, 1)).relu())

    steps_of(head, x := image(16, 8, 12))
    assert not any("384" in text for text in plan_of(head, x).program.texts)


def test_a_layer_after_an_average_with_padding_stays_there():
    """Such an average would not keep the bias."""
    first, second = layer(16, 256, 1, 1), layer(256, 64, 1, 1)
    steps = kernels(lambda x: second(F.avg_pool2d(first(x).relu(), 2, 1, 1)), image(16, 2, 2))
    assert steps == ["Convolution", "Resample", "Convolution"]

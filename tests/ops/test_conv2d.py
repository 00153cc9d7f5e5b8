import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from ops import test_gradients as gradients
from ops.oracle import assert_near, channels_last, check, each_build, random, seeded, seeds, widths

from normopt import ops


def pairs(*values):
    return st.tuples(st.sampled_from(values), st.sampled_from(values))


def compare(x, weight, bias, *settings):
    def exact(x, weight, bias):
        return F.conv2d(x.contiguous(), weight.contiguous(), bias, *settings)

    return check(lambda *tensors: ops.conv2d(*tensors, *settings), exact, x, weight, bias)


@seeded
@given(
    seed=seeds,
    channels=st.tuples(st.just(1), widths, widths)
    | st.tuples(st.integers(2, 3), *[widths.filter(lambda n: n >= 16)] * 2)
    | st.tuples(widths, st.just(1), st.just(1)),
    size=pairs(2, 3, 7, 12, 19),
    kernel=pairs(1, 2, 3, 5),
    settings=st.tuples(pairs(1, 2, 3), pairs(0, 1, 4), pairs(1, 2)),
    last=st.booleans(),
)
def test_any_geometry(seed, channels, size, kernel, settings, last):
    (groups, inputs, outputs), (_, padding, dilation) = channels, settings
    assume(all(size[i] + 2 * padding[i] > (kernel[i] - 1) * dilation[i] for i in (0, 1)))
    torch.manual_seed(seed)
    x = random(2, *size, groups * inputs).permute(0, 3, 1, 2)
    weight = random(groups * outputs, inputs, *kernel, last=last)
    compare(x, weight, random(len(weight)), *settings, groups)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_padding_by_name(padding):
    compare(random(2, 5, 9, 8, last=True), random(7, 5, 4, 3), None, 1, padding, (1, 2), 1)


LARGE = {
    "winograd": ((3, 70, 30, 27), (40, 70, 3, 3), (1, 1, 1, 1)),
    "winograd in groups and parts": ((5, 64, 37, 34), (64, 32, 3, 3), (1, 0, 1, 2)),
    "pointwise in blocks": ((2, 400, 13, 11), (390, 400, 1, 1), (1, 0, 1, 1)),
    "a stem in parts": ((4, 3, 64, 64), (20, 3, 7, 7), (2, 3, 1, 1)),
    "depthwise in parts": ((4, 83, 20, 20), (83, 1, 5, 5), (2, 2, 1, 83)),
}


def results(x, weight, upstream, *settings):
    leaves = [tensor.detach().requires_grad_() for tensor in (x, weight)]
    y = ops.conv2d(*leaves, None, *settings)
    return y, *torch.autograd.grad(y, leaves, torch.ones_like(y).cumsum(2).sin() if upstream is None else upstream)


@pytest.mark.parametrize(("shape", "kernel", "settings"), LARGE.values(), ids=LARGE)
def test_large_layers_are_right_and_do_not_depend_on_the_threads(shape, kernel, settings):
    x, weight = random(*shape, last=True), random(*kernel, last=True)
    compare(x, weight, random(len(weight)), *settings)
    before, found = torch.get_num_threads(), []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            found.append(results(x, weight, None, *settings))
    finally:
        torch.set_num_threads(before)
    assert all(map(torch.equal, *found))


@pytest.mark.parametrize("mark", [-9999.0, -3e38])
def test_a_mark_for_missing_data_stays_out_of_the_gradient_of_a_masked_loss(mark):
    x, weight, upstream = random(2, 64, 24, 24, last=True), random(64, 64, 3, 3) * 1e-4, random(2, 64, 24, 24)
    x[:, :, 9, 10], upstream[:, :, 8:11, 9:12] = mark, 0
    expected = results(x.double(), weight.double(), upstream.double(), 1, 1)[2]
    for _ in each_build():
        assert_near(results(x, weight, upstream, 1, 1)[2], expected)


def test_a_nan_spoils_only_the_taps_that_read_it():
    x, weight = random(2, 64, 24, 24, last=True), random(64, 64, 3, 3)
    x[0, 5, 0, 0] = torch.nan
    expected = results(x.double(), weight.double(), None, 1, 0)
    for _ in each_build():
        assert all(
            torch.equal(a.isnan(), b.isnan()) for a, b in zip(results(x, weight, None, 1, 0), expected, strict=True)
        )


def test_a_box_filter_counts_whole_numbers_exactly():
    x, weight = channels_last(torch.randint(2, (2, 32, 24, 24)).float()), torch.ones(32, 32, 3, 3)
    for _ in each_build():
        assert torch.equal(ops.conv2d(x, weight, padding=1).double(), F.conv2d(x.double(), weight.double(), padding=1))


@pytest.mark.parametrize("shape", [(2, 4, 6, 6), (2, 1, 6, 6), (2, 4, 1, 1), (1, 4, 1, 6)])
@pytest.mark.parametrize("side", [1, 3])
def test_the_result_has_torchs_layout(shape, side):
    for x in (random(*shape), random(*shape, last=True), random(2, 8, 9, 9, last=True)[:, : shape[1], 1:7, ::2]):
        for weight in (random(5, shape[1], side, side), random(5, shape[1], side, side, last=True)):
            ours, theirs = ops.conv2d(x, weight, padding=1), F.conv2d(x, weight, padding=1)
            assert ours.stride() == theirs.stride()


@pytest.mark.parametrize(
    ("kernel", "options"),
    [
        ((4, 5, 3, 3), {}),
        ((4, 6, 9, 3), {}),
        ((5, 3, 3, 3), {"groups": 2}),
        ((4, 6, 3, 3), {"stride": 0}),
        ((4, 6, 3, 3), {"padding": -1}),
        ((4, 6, 3, 3), {"padding": "same", "stride": 2}),
        ((4, 6, 3, 3), {"bias": torch.ones(3)}),
    ],
)
def test_bad_arguments_raise_torchs_error(kernel, options):
    with pytest.raises(RuntimeError) as raised:
        ops.conv2d(random(2, 6, 5, 5, last=True), random(*kernel), **options)
    assert not isinstance(raised.value, ops.BackendError)


@pytest.mark.parametrize(
    "behaviour",
    [
        gradients.test_second_derivatives,
        gradients.test_batched_gradients,
        gradients.test_hooks_may_change_the_layout_of_saved_tensors,
        gradients.test_activation_checkpointing,
    ],
)
def test_autograd_treats_it_as_the_other_kernels(behaviour):
    def by_itself(x):
        x = x.contiguous(memory_format=torch.channels_last)
        return ops.conv2d(x, x[:, :, :2, :2] / 4, x[:, 0, 0, 0].contiguous(), padding=1)

    behaviour(by_itself)


def test_autocast_is_followed():
    with torch.autocast("cpu", torch.bfloat16):
        assert ops.conv2d(random(2, 6, 5, 5, last=True), random(4, 6, 3, 3)).dtype == torch.bfloat16

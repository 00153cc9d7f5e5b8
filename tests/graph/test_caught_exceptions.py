"""A handler is a path like any other, and the data may choose it."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from toys import BN, assert_same, bn_left, chain, conv, converted, images, net

import normopt


def check(x):
    if x.max() > 100:
        raise ValueError("too large")
    return x


class Early(Exception):
    pass


@contextlib.contextmanager
def forgiving():
    with contextlib.suppress(ValueError):
        yield


def same_frame(s, x):
    try:
        if x.max() > 100:
            raise ValueError
        return s.bn(s.conv(x))
    except ValueError:
        return s.conv(x / 255)


def bare_except(s, x):
    try:
        assert x.max() < 100
        y = s.bn(s.conv(x))
    except:  # noqa: E722
        y = s.conv(x)
    return y


def helper(s, x):
    try:
        return s.bn(s.conv(check(x)))
    except (KeyError, ValueError):
        return s.conv(x)


def grandchild(s, x):
    try:
        return s.bn(s.conv(s.checks(x)))
    except ValueError:
        return s.conv(x)


def suppressed(s, x):
    y = s.conv(x)
    with contextlib.suppress(ValueError):
        s.checks(x)
        y = s.bn(y)
    return y


def own_manager(s, x):
    y = s.conv(x)
    with torch.no_grad(), forgiving():
        assert x.isfinite().all()
        check(x)
        y = s.bn(y)
    return y


def finally_returns(s, x):
    y = s.conv(x)
    try:
        check(x)
        y = s.bn(y)
    finally:
        return y  # noqa: B012


def index_out_of_range(s, x):
    try:
        return s.bn(s.conv(x)) + s.table[(x.amax() / 50).long()[None]]
    except IndexError:
        return s.conv(x)


def unused_index(s, x):
    try:
        s.table[(x.amax() / 50).long()[None]]
    except IndexError:
        return s.conv(x)
    return s.bn(s.conv(x))


def no_factorization(s, x):
    try:
        torch.linalg.cholesky(100 - x.amax().view(1, 1))
    except RuntimeError:
        return s.conv(x)
    return s.bn(s.conv(x))


def python_raises(s, x):
    try:
        gain = [1.0][int(x.max() / 100)]
    except IndexError:
        return s.conv(x)
    return s.bn(s.conv(x)) * gain


def through_a_variable(s, x):
    layer = s.conv
    try:
        check(x)
    except ValueError:
        return layer(x)
    return s.bn(layer(x))


def decorated(s, x):
    with contextlib.suppress(ValueError):
        return s.bn(s.conv(torch.no_grad()(check)(x)))
    return s.conv(x)


FORWARDS = [
    same_frame, bare_except, helper, grandchild, suppressed, own_manager, finally_returns, index_out_of_range,
    unused_index, no_factorization, python_raises, through_a_variable, decorated,
]  # fmt: skip


def model_of(forward):
    checks = chain(net(lambda s, x: check(x)))
    return net(forward, conv=conv(), bn=BN(8), checks=checks, table=nn.Buffer(torch.randn(2)))


@pytest.mark.parametrize("forward", FORWARDS)
@pytest.mark.parametrize("recorded", [1, 200])
def test_both_paths_are_right(forward, recorded):
    model = model_of(forward)
    module = normopt.convert(model, (images() * recorded,), tune=False).model
    for scale in 1, 1, 1, 1, 200, 1:
        assert_same(model, module, images() * scale)


def test_an_exception_that_carries_a_tensor_out():
    def inner(s, x):
        y = s.conv(x)
        if x.max() > 100:
            raise Early(y)
        return s.bn(y)

    def outer(s, x):
        try:
            return s.stem(s.inner(x))
        except Early as early:
            return early.args[0]

    model = net(outer, inner=net(inner, conv=conv(), bn=BN(8)), stem=chain(conv(8, 8), BN(8)))
    assert_same(model, converted(model, "cpu").model, images() * 200)


def test_a_handler_for_a_size():
    def forward(s, x):
        try:
            return s.bn(s.conv(x))
        except RuntimeError:
            return s.conv(F.pad(x, [2] * 4))

    model = net(forward, conv=conv(padding=0), bn=BN(8))
    assert_same(model, converted(model, "cpu").model, images(size=2))


def cleans_up(s, x):
    try:
        return s.bn(s.conv(check(x)))
    finally:
        x = None


def raises_again(s, x):
    try:
        return s.bn(s.conv(check(x)))
    except ValueError as error:
        raise RuntimeError("bad input") from error


def without_gradients(s, x):
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        assert x.isfinite().all()
        return s.bn(s.conv(x))


def catches_a_mistake_in_the_code(s, x):
    try:
        return s.bn(s.conv(x, "an option"))
    except (TypeError, AttributeError):
        return s.bn(s.conv(x))


@pytest.mark.parametrize("forward", [cleans_up, raises_again, without_gradients, catches_a_mistake_in_the_code])
def test_a_handler_that_the_data_cannot_return_through_costs_no_fold(forward):
    assert bn_left(converted(model_of(forward))) == 0


def test_a_block_that_a_handler_only_calls_keeps_its_folds():
    def forward(s, x):
        try:
            return s.block(check(x))
        except ValueError:
            return s.block(x / 255)

    model = net(forward, block=chain(conv(), BN(8)))
    result = converted(model, "cpu")
    assert bn_left(result) == 0
    assert_same(model, result.model, images() * 200)


@pytest.mark.parametrize("forward", FORWARDS)
def test_a_plan_is_not_made_of_the_handlers_path(forward):
    model = model_of(forward)
    module = normopt.convert(model, (images(),), tune=False).model
    for scale in (200, 200, 200, 200, 1):
        assert_same(model, module, images() * scale)

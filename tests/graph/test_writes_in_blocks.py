"""A `forward` that loses a constant factor is written anew, and must keep each of its writes."""

import pytest
import torch
import torch.nn.functional as F
from toys import assert_same, conv, images, matched, net

import normopt


def item(y):
    y[:, 0] = 0
    return y


def by_mask(y):
    y[y > 50] = 0
    return y


def added_to_a_slice(y):
    y[:, :2] += y[:, 2:4]
    return y


def through_a_view(y):
    view = y[:, 1]
    y[:, :, 0] = 3
    view.clamp_(max=50)
    return y + view.unsqueeze(1)


def through_an_attribute(y):
    view = y.mT
    view += 1
    return y


def through_data(y):
    y.data[:, 0] = 0
    return y


def into_out(y):
    z = torch.empty_like(y)
    torch.clamp(y, max=50, out=z)
    z[:, 0] = 1
    return z


def several_at_once(y):
    torch._foreach_clamp_max_([y], 50)
    return y


def by_an_option(y):
    F.hardtanh(y, -50, 50, inplace=True)
    y[0, 0] = 0
    return y


def new_data(y):
    y.data = y.clamp(max=50)
    return y


def into_a_constant(y):
    total = torch.zeros(8)
    total += (y.amax((0, 2, 3)) - 50).relu()
    return y + total.view(8, 1, 1)


def into_a_part_of_a_constant(y):
    total = torch.zeros(2, 8)
    total[0].add_((y.amax((0, 2, 3)) - 50).relu())
    return y + total.sum()


def one_piece(y):
    (piece,) = y.chunk(1)
    piece[:, 0] = 0
    return piece


def maybe_a_copy(y):
    y.contiguous()[:, 0] = 0
    return y


FOLDED = [
    item, by_mask, added_to_a_slice, through_a_view, through_an_attribute, through_data, into_out, several_at_once,
    by_an_option,
]  # fmt: skip


@pytest.mark.parametrize(
    "use", [*FOLDED, new_data, into_a_constant, into_a_part_of_a_constant, one_piece, maybe_a_copy]
)
def test_a_write_after_a_fold(use):
    model = net(lambda s, x: s.c(use(s.b(s.a(x) * 0.5))), a=conv(), b=conv(8, 8), c=conv(8, 4))
    result = normopt.convert(model, (images(),), tune=False)
    assert matched(result, "fold-scales") or use not in FOLDED
    for x in (*(images() * 300 for _ in range(4)), images().contiguous(memory_format=torch.channels_last)):
        assert_same(model, result.model, x)

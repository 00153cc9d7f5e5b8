"""Operators that write by index, and those that rank. Indices recur and values tie."""

import random

import pytest
import torch
import torch.nn.functional as F
from compiler.test_operators import NAN, ORDER, after_layer, check, positions, program_of, run, w
from compiler.test_sampling import assert_compiled, seeded  # noqa: F401
from normopt.kernels import Unsupported
from ops.oracle import each_build

pytestmark = pytest.mark.usefixtures("seeded")


def classes(x):
    return (x.abs() * 3).long().clamp(max=7)


def assigned(x):
    y = after_layer(x)
    y[:, [1, -3, 2]] = x[:, :3]
    y[positions(x, 0), x[:, :, 0, 0].argmax(1)] = 1.5
    y[:, 2:5][:, [0, 2], :, [-1, 0]] += x[:, 0, :, 0]
    y[:, torch.arange(8) % 3 == 0] = x[:, 5:]
    y.movedim(1, -1)[x[:, 0] > 1] = w(x, 8)
    y[:, x[0, :, 0, 0] > 0] = 2
    return y


CASES = {
    "scatter": lambda x: (x.scatter(1, classes(x), -x), after_layer(x).scatter(1, classes(x)[:, :3, 1:], x)),
    "one hot": lambda x: [torch.zeros_like(y).scatter_(1, x.argmax(1, True), 1) for y in (x, x > 0, classes(x))],
    "scatter_add": lambda x: (x.scatter_add(1, classes(x), x), (n := classes(x)).scatter_add(1, n, n)),
    "scatter_reduce": lambda x: [
        x.scatter_reduce(1, classes(x), x.flip(2), name, include_self=own)
        for name in ("sum", "prod", "mean", "amax", "amin")
        for own in (False, True)
    ],
    "assignments": assigned,
    "accumulate": lambda x: x.index_put((positions(x, 0)[:, None], ORDER), x[:, :5], True),
    "index_add": lambda x: (x.index_add(1, ORDER, x[:, :5], alpha=2), x.index_add(3, positions(x, 3) // 2, x)),
    "index_copy": lambda x: x.index_copy(1, ORDER[:3], x[:, 5:]),
    "index_fill": lambda x: (x.index_fill(1, ORDER - 4, 2.0), x.index_fill(-3, ORDER, x[0, 0, 0, 0])),
}


@pytest.mark.parametrize("name", CASES)
def test_at_every_size(name):
    check(CASES[name])


def test_the_last_of_several_writes_stays_on_random_shapes():
    for _ in range(20):
        shape = [*random.choices([1, 2, 7, 40], k=random.randint(1, 3)), random.choice([1, 3, 1100])]
        random.shuffle(shape)
        if (x := torch.randn(shape)).numel() < 500_000:
            x[x > 2.5] = NAN
            index = torch.randint(shape[dim := random.randrange(len(shape))], shape)
            function = lambda x: (x.scatter(dim, index, -x), x.scatter_reduce(dim, index, -x, "amax"))  # noqa: B023, E731
            assert_compiled(function, x, 0)


@pytest.mark.parametrize(
    ("function", "value"),
    [
        (lambda x: x.scatter(0, x.long(), 1.0), 3),
        (lambda x: x.scatter_add(0, x.long(), x), -1),
        (lambda x: x.index_put((x[2].long(),), x[0]), -4),
        (lambda x: x.index_add(1, x[2].long(), x), 40),
        (lambda x: F.max_unpool2d(x[None], x[None].long(), 2), 480),
    ],
)
def test_an_index_that_is_out_of_range_is_declined(function, value):
    found = program_of(function, x := torch.ones(3, 40), {})
    x[2, 37] = value
    for _ in each_build():
        with pytest.raises(Unsupported, match="index is out of range"):
            run(found, x, {})


@pytest.mark.parametrize("terms", [1, 9, 40, 64, 700, 5000])
@pytest.mark.parametrize("steps", [2, 1e6], ids=["ties", "few ties"])
def test_ranks_are_torchs(terms, steps):
    def function(x):
        x, found = x.float(), []
        for down in False, True:
            found += [*x.sort(descending=down), *x.sort(descending=down, stable=True)]
            for k in {1, min(terms, 5), (terms + 1) // 2, terms}:
                found += [*x.topk(k, -1, down), *x.topk(k, -1, down, sorted=False)]
        return [*found, *x.median(1), x[0].median(), x.median()]

    x = (torch.randn(3, terms) * steps).round()
    x[2, ::7] = NAN
    assert_compiled(function, x, 0)

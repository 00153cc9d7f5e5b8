"""The arithmetic of views on open sizes, against arrays of the offsets that they stand for."""

import itertools
import random

import numpy as np
import torch
from compiler.random_models import seeds

from normopt.compiler.sizes import Axes, evaluated, product
from normopt.compiler.tracing.aliases import reshaped
from normopt.compiler.tracing.copies import gaps_for_format, gaps_for_shape
from normopt.compiler.views import View, nest, relocate

POINTS = [{"a": a, "b": b} for a, b in itertools.product(range(1, 5), range(1, 4))]


def walked(start, loops, point):
    found = np.array(evaluated(start, point))
    for size, stride in loops:
        found = found[..., None] + np.arange(evaluated(size, point)) * evaluated(stride, point)
    return found.ravel()


def offsets(view, point):
    found = walked(view.offset, itertools.chain(*view.axes), point)
    assert len(found) == evaluated(view.elements, point)
    return found


def tensor(view, point):
    shape, strides = ([evaluated(n, point) for n in numbers] for numbers in (view.shape, view.strides))
    return torch.arange(evaluated(view.buffer.size, point) // 4).as_strided(
        shape, strides, evaluated(view.offset, point)
    )


class Views:
    def __init__(self, seed):
        self.random = rng = random.Random(seed)
        a, b = Axes(rng.choice(POINTS)).sizes.values()
        self.factors = [rng.choice([1, 2, 2, 3, a, a, b, a + 1, (b + 1) // 2]) for _ in range(rng.randint(2, 5))]

    def grouped(self, factors):
        cuts = [0, *sorted(self.random.choices(range(len(factors) + 1), k=self.random.randint(0, 3))), len(factors)]
        return [product(factors[start:end]) for start, end in itertools.pairwise(cuts)]

    def order(self, shape):
        return self.random.sample(range(len(shape)), len(shape))

    def dense(self, shape=None):
        shape = shape or self.grouped(self.random.sample(self.factors, len(self.factors)))
        return View.new(shape, order=self.order(shape))

    def part(self, view):
        """Sliced, permuted and expanded, within its bounds at every size."""
        for axis, size in enumerate(view.shape):
            choices = [(0, (size + 1) // 2), (size // 2, size - size // 2), (size - 1, 1), (0, 1), *[(0, size)] * 5]
            view = view.narrowed(axis, *self.random.choice(choices))
        view = view.expanded([2, *view.shape]) if self.random.random() < 0.2 else view
        return view.permuted(*self.order(view.shape))


def each(quick=400):
    return ((seed, Views(seed)) for seed in seeds(quick))


def test_a_relocated_view_has_the_same_elements():
    followed = 0
    for seed, views in each():
        old = views.dense()
        larger = views.dense([size + views.random.choice([0, 0, 1]) for size in old.shape])
        new = View.strided(larger.buffer, 3, old.shape, larger.strides, old.dtype)
        regrouped = reshaped(old.permuted(*old.order()), views.grouped(views.factors)) or old
        view = views.part(regrouped)
        assert old.covers()
        if moved := relocate(view, old, new):
            followed += 1
            assert moved.shape == view.shape
            for point in POINTS:
                places = offsets(new, point)[np.argsort(offsets(old, point))]
                assert (offsets(moved, point) == places[offsets(view, point)]).all(), (seed, point)
    assert followed > 100


def test_a_nest_walks_views_in_step():
    for seed, views in each(150):
        first = views.part(views.dense())
        together = [first, views.dense(first.shape), views.dense(first.shape)]
        loops = nest(together)
        for point in POINTS:
            ours = [
                walked(x.offset, [(size, steps[n]) for size, steps in loops], point) for n, x in enumerate(together)
            ]
            theirs = [offsets(x, point) for x in together]
            assert sorted(zip(*ours, strict=True)) == sorted(zip(*theirs, strict=True)), (seed, point)


def test_what_is_said_of_a_view_holds_at_every_size():
    for seed, views in each():
        view = views.part(views.dense())
        for point in POINTS:
            found, whole = offsets(view, point), np.arange(evaluated(view.buffer.size, point) // 4)
            assert not view.covers() or np.array_equal(np.sort(found), whole), seed
            assert not view.is_contiguous() or (np.diff(found) == 1).all(), seed
            if (pitch := view.pitch()) is not None:
                rows = [(product(view.shape[:-1]), pitch), (view.shape[-1], 1)]
                assert np.array_equal(found, walked(view.offset, rows, point)), seed


def test_torch_takes_a_view_where_reshaped_does_and_copies_where_there_is_a_gap():
    def is_present(gap, point):
        return all(evaluated(a, point) != evaluated(b, point) for a, b in gap)

    kinds = set()
    for seed, views in each():
        view = views.part(views.dense())
        shape = views.grouped(views.random.choice([view.shape, view.shape[::-1]]))
        ours = reshaped(view, shape)
        for point in POINTS:
            x = tensor(view, point)
            y = x.reshape([evaluated(size, point) for size in shape])
            kinds.add((bool(ours), is_view := y.untyped_storage() is x.untyped_storage()))
            assert not ours or (is_view and torch.equal(tensor(ours, point), y)), (seed, point)
            assert not (is_view and any(is_present(gap, point) for gap in gaps_for_shape(view, shape))), (seed, point)
            for layout in torch.contiguous_format, torch.channels_last:
                has_gap = any(is_present(gap, point) for gap in gaps_for_format(view, layout))
                assert has_gap != x.is_contiguous(memory_format=layout), (seed, point)
    assert kinds == {(True, True), (False, True), (False, False)}

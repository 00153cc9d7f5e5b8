"""The operators that return a view of their argument, on open sizes. Each takes the axes, and ATen's arguments."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from normopt.compiler.sizes import Axes, Int, exact_quotient, product, smaller, total, value
from normopt.compiler.views import View, merged

_END = 1 << 62  # a slice that is open at the end has a larger one


def require(axes: Axes, relation: str, left: Int, right: Int) -> None:
    if not axes.holds(relation, left, right):
        raise RuntimeError(f"the sizes {value(left)} and {value(right)} do not fit")


def _with(x: View, shape: Sequence[Int], strides: Sequence[Int], shift: Int = 0) -> View:
    return View.strided(x.buffer, x.offset + shift, shape, strides, x.dtype)


def _transpose(_: Axes, x: View, a: int = 0, b: int = -1) -> View:
    order = list(range(len(x.shape)))
    if order:
        order[a], order[b] = order[b], order[a]
    return x.permuted(*order)


def _expand(axes: Axes, x: View, size: Sequence[Int], implicit: bool = False) -> View:
    own = [1] * (len(size) - len(x.shape)) + list(x.shape)
    shape = [old if new == -1 else new for old, new in zip(own, size, strict=True)]
    for old, new in zip(own, shape, strict=True):
        if old != 1:
            require(axes, "eq", old, new if value(old) == value(new) else 1)
        require(axes, "le", 0, new)
    return x.mapped(axes.now).expanded([axes.now(size) for size in shape])


def _place(axes: Axes, index: Int, size: Int) -> Int:
    return index if axes.holds("le", 0, index) else index + size


def _slice(axes: Axes, x: View, dim: int = 0, start: Any = None, end: Any = None, step: Int = 1) -> View:
    shape, strides, size, step = list(x.shape), x.strides, x.shape[dim], axes.fix(step)

    def clamped(index: Int, least: Int) -> Int:
        index = size if value(index) >= _END else _place(axes, index, size)
        return least if not axes.holds("le", least, index) else index if axes.holds("le", index, size) else size

    first = clamped(start or 0, 0)
    shape[dim] = (clamped(size if end is None else end, first) - first + step - 1) // step
    shift, strides[dim] = first * strides[dim], strides[dim] * step
    return _with(x, shape, strides, shift)


def _select(axes: Axes, x: View, dim: int, index: Int) -> View:
    index = _place(axes, index, x.shape[dim])
    require(axes, "le", 0, index)
    require(axes, "le", index + 1, x.shape[dim])
    return x.narrowed(dim, index, 1).permuted(*(n for n in range(len(x.shape)) if n != dim % len(x.shape)))


def _squeeze(axes: Axes, x: View, dim: Any = None) -> View:
    rank = len(x.shape)
    named = range(rank) if dim is None else [n % max(rank, 1) for n in ([dim] if isinstance(dim, int) else dim)]
    return x.permuted(*(n for n in range(rank) if n not in named or not axes.holds("eq", x.shape[n], 1)))


def _unsqueeze(_: Axes, x: View, dim: int) -> View:
    order = list(range(1, len(x.shape) + 1))
    order.insert(dim % (len(order) + 1), 0)
    return x.expanded((1, *x.shape)).permuted(*order)


def _split_with_sizes(axes: Axes, x: View, sizes: Sequence[Int], dim: int = 0) -> list[View]:
    require(axes, "eq", total(sizes), x.shape[dim])
    for size in sizes:
        require(axes, "le", 0, size)
    return [x.narrowed(dim, *piece) for piece in zip(itertools.accumulate(sizes, initial=0), sizes, strict=False)]


def _split(axes: Axes, x: View, size: Int, dim: int = 0) -> list[View]:
    whole = max((value(x.shape[dim]) - 1) // value(size), 0)
    last = x.shape[dim] - whole * size
    require(axes, "le", last, size)
    require(axes, "le", min(whole, 1), last)
    return _split_with_sizes(axes, x, [*[size] * whole, last], dim)


def _unfold(axes: Axes, x: View, dim: int, size: int, step: int) -> View:
    shape, strides = [*x.shape, size], [*x.strides, x.strides[dim]]
    dim %= len(x.shape)
    require(axes, "le", size, shape[dim])
    shape[dim], strides[dim] = (shape[dim] - size) // step + 1, strides[dim] * step
    return _with(x, shape, strides)


def _diagonal(axes: Axes, x: View, offset: int = 0, dim1: int = 0, dim2: int = 1) -> View:
    rows, columns = dim1 % len(x.shape), dim2 % len(x.shape)
    skipped = (-offset, 0) if offset < 0 else (0, offset)
    count = smaller(x.shape[rows] - skipped[0], x.shape[columns] - skipped[1])
    count = count if axes.holds("le", 1, count) else 0
    others = [n for n in range(len(x.shape)) if n not in (rows, columns)]
    shape, strides = ([numbers[n] for n in others] for numbers in (x.shape, x.strides))
    shift = skipped[0] * x.strides[rows] + skipped[1] * x.strides[columns] if count else 0
    return _with(x, [*shape, count], [*strides, x.strides[rows] + x.strides[columns]], shift)


def inferred(axes: Axes, old: Sequence[Int], new: Sequence[Int]) -> list[Int]:
    """The new shape without its -1, which from now on has as many elements as the old."""
    new = list(new)
    ours, theirs = [x for x in old if x != 1], [x for x in new if x not in (1, -1)]
    for size in list(theirs):
        require(axes, "le", 0, size)
        if size in ours and value(size):
            ours.remove(size)
            theirs.remove(size)
    if -1 in new:
        require(axes, "le", 1, product(theirs))
        require(axes, "eq", product(ours) % product(theirs), 0)
        new[new.index(-1)] = axes.now(product(ours)) // axes.now(product(theirs))
        return [axes.now(size) for size in new]
    # Group by group, as that says more than the totals do: `height == 7 * (height // 7)`.
    left: Int = 1
    right: Int = 1
    while (ours or theirs) and axes.now(left * product(ours)) != axes.now(right * product(theirs)):
        left, right = left * (ours.pop() if ours else 1), right * (theirs.pop() if theirs else 1)
        while value(left) != value(right) and (ours if value(left) < value(right) else theirs):
            left, right = (left * ours.pop(), right) if value(left) < value(right) else (left, right * theirs.pop())
        require(axes, "eq", left, right)
        left = right = 1
    return [axes.now(size) for size in new]


def reshaped(x: View, shape: Sequence[Int]) -> View | None:
    """None unless that is a view at every size. It must be known to have as many elements as `x`."""
    runs, strides = list(merged(itertools.chain(*x.axes))), list[Int]()
    for size in reversed(shape) if x.elements else ():
        if size == 1:
            strides.append(0)
            continue
        count, stride = runs.pop() if runs else (1, 1)
        # The outermost run holds whatever is left.
        if (rest := exact_quotient(count, size) if runs else count) is None:
            return None
        strides.append(stride)
        runs += [(rest, stride * size)] if rest != 1 else []
    return _with(x, shape, strides[::-1] or [0] * len(shape))


def _view(axes: Axes, x: View, size: Sequence[Int]) -> View:
    shape = inferred(axes, x.shape, size)
    # The sides of an image before the batch, which is seldom to blame.
    sides = x.shape[:0:-1]
    for culprit in 0, *(size for size in sides if value(size) == 1), *sides, *shape[:0:-1], *x.strides, *x.shape[:1]:
        axes.fix(culprit)
        if found := reshaped(x.mapped(axes.now), [axes.now(size) for size in shape]):
            return found
    raise RuntimeError("view size is not compatible with the tensor's strides")


def _same(_: Axes, x: View) -> View:
    return x


ALIASES: dict[str, Callable[..., View | list[View]]] = {
    **dict.fromkeys(("alias", "detach", "lift_fresh"), _same),
    **dict.fromkeys(("view", "_unsafe_view"), _view),
    **dict.fromkeys(("t", "transpose"), _transpose),
    **dict.fromkeys(("split", "unsafe_split"), _split),
    **dict.fromkeys(("split_with_sizes", "unsafe_split_with_sizes"), _split_with_sizes),
    "permute": lambda _, x, dims: x.permuted(*dims),
    "unbind": lambda axes, x, dim=0: [_select(axes, x, dim, n) for n in range(axes.fix(x.shape[dim]))],
    "diagonal": _diagonal,
    "expand": _expand,
    "slice": _slice,
    "select": _select,
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "unfold": _unfold,
}

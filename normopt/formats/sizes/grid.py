"""The range of sizes, as arrays on which an expression is evaluated at once."""

import itertools
from collections.abc import Iterable

import numpy as np

from normopt.formats.axes import Sizes, is_batch
from normopt.formats.sizes.expressions import Apply, Expression, axes_of, evaluator, leaves

Mask = np.ndarray  # a truth value for each point of a grid
EVERY_SIZE_TO = 2048
_LARGEST = 2**16
_SMALL = 32
_DRAWN = 3000


def always_holds(test: Expression) -> bool:
    """Proved by cases, for a test that joins comparisons of one axis each."""
    if any(abs(leaf) > _LARGEST for leaf in leaves(test) if not isinstance(leaf, str)):
        return False
    comparisons, parts = set(), [test]
    while parts:
        part = parts.pop()
        if isinstance(part, Apply) and part.operator in ("and", "or", "not"):
            parts += part.arguments
        else:
            comparisons.add(part)
    if any(len(axes_of(comparison)) != 1 for comparison in comparisons):
        return False
    sizes, cases = np.arange(1, 4 * _LARGEST), {}
    for axis in axes_of(test):
        at = evaluator({axis: sizes})
        truth = np.array([at(comparison) for comparison in comparisons if axis in axes_of(comparison)], bool)
        codes = np.random.default_rng(0).integers(2**62, size=len(truth)) @ truth
        cases[axis] = sizes[np.unique(codes, return_index=True)[1]]
    return bool(evaluator(dict(zip(cases, np.meshgrid(*cases.values()), strict=True)))(test).all())


class Grid:
    """Every size of each axis, through each of `centres`; larger ones more thinly; and drawn combinations.

    The points are in the order of their distance from the first centre. The first two centres are ordinary sizes.
    `hints` are more sizes to include.
    """

    def __init__(self, centres: list[Sizes], hints: Iterable[int] = ()) -> None:
        self.axes = list(centres[0])
        origin = np.array([centres[0][axis] for axis in self.axes])
        far = [k * 2**n + step for n in range(9, 15) for k in (2, 3, 4) for step in (0, 1)]
        far += [size + step for size in hints for step in (-1, 0, 1) if 1 < size < _LARGEST]
        line = np.unique([*range(1, EVERY_SIZE_TO + 1), *far])
        sides = np.array([not is_batch(axis) for axis in self.axes])
        moves = [*np.eye(len(origin), dtype=bool), sides]
        rows = [np.where(move, line[:, None], [c[a] for a in self.axes]) for c in centres for move in moves]
        random = np.random.default_rng(0)
        drawn = np.exp(random.uniform(0, np.log(EVERY_SIZE_TO), (_DRAWN, len(origin)))).astype(np.int64)
        steps = np.where(sides, random.choice([1, 1, 8, 32, 64], (_DRAWN, 1)), 1)
        corners = list(itertools.product(*((1, size, EVERY_SIZE_TO) for size in origin)))
        points = np.concatenate([*rows, -(-drawn // steps) * steps, corners])
        points = points[np.lexsort(points.T)]
        points = points[np.append(True, np.diff(points, axis=0).any(1))]
        self.points = points[np.argsort(np.abs(np.log(points / origin)).sum(1), kind="stable")]
        self.sizes = dict(zip(self.axes, np.ascontiguousarray(self.points.T), strict=True))
        self._evaluate = evaluator(self.sizes)
        self.everywhere = np.ones(len(self.points), bool)
        # A file may refuse the others, where the model's layers run out of pixels, as the price of an open axis.
        known = np.min([[centre[axis] for axis in self.axes] for centre in centres[:2]], axis=0)
        self.ordinary = (self.points >= np.where(sides, np.minimum(known, np.maximum(known // 4, _SMALL) + 1), 1)).all(
            1
        )

    def __call__(self, expression: Expression) -> np.ndarray:
        return np.broadcast_to(self._evaluate(expression), len(self.points))

    def holds(self, tests: Iterable[Expression]) -> Mask:
        mask = self.everywhere
        for test in tests:
            mask = mask & self(test).astype(bool)
        return mask

    def point(self, index: int | np.integer) -> Sizes:
        return dict(zip(self.axes, self.points[index].tolist(), strict=True))

    def nearest(self, mask: Mask) -> Sizes:
        """An ordinary size, if there is one."""
        return self.point(np.argmax(mask & self.ordinary if (mask & self.ordinary).any() else mask))

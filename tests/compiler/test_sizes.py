"""Open sizes against plain ints, at every point of a small grid."""

import itertools
import operator
import random

import pytest
from compiler.random_models import seeds
from toys import needs_kernels

from normopt.compiler import sizes
from normopt.compiler.program import Program
from normopt.compiler.sizes import Axes, at_least, differ, evaluated, exact_quotient, larger, smaller, value
from normopt.compiler.steps.callback import Boundary
from normopt.compiler.views import View
from normopt_runtime import kernels
from normopt_runtime import program as runtime

SEEDS = seeds(150)
GRID = [
    dict(zip("abc", point, strict=True)) for point in itertools.product([*range(1, 10), 12, 16], range(1, 7), (1, 2))
]
ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.floordiv, operator.mod]
OPERATIONS = [*((f, f) for f in ARITHMETIC), (smaller, min), (larger, max), (sizes.padded, operator.add)]


class Session:
    """Random arithmetic and questions, as a trace has them. Beside each size are its values where the answers held."""

    def __init__(self, seed, asks=True):
        self.random, self.asks = random.Random(seed), asks
        self.axes = Axes(self.random.choice(GRID))
        self.points = set(range(len(GRID)))  # at which each question has had the example's answer
        self.pool = [(size, [point[name] for point in GRID]) for name, size in self.axes.sizes.items()]
        for _ in range(10):
            self.ask() if asks and self.random.random() < 0.35 else self.compute()

    def pick(self, share_of_numbers):
        if self.random.random() < share_of_numbers:
            number = self.random.choice([-3, -1, 1, 1, 2, 2, 2, 3, 4, 7])
            return number, [number] * len(GRID)
        size, values = self.random.choice(self.pool)
        return self.axes.now(size), values

    def compute(self):
        (ours, plain), (a, these), (b, those) = self.random.choice(OPERATIONS), self.pick(0.1), self.pick(0.55)
        if plain in (operator.floordiv, operator.mod) and self.holds("eq", (b, those), (0, [0] * len(GRID))):
            return
        self.pool.append((ours(a, b), [plain(these[n], those[n]) if n in self.points else 0 for n in range(len(GRID))]))

    def ask(self):
        a, b = self.pick(0), self.pick(0.3)
        if self.random.random() < 0.4:
            number = value(a[0]) + self.random.choice([0, 0, -1, 1])
            b = number, [number] * len(GRID)
        self.holds(self.random.choice(["eq", "le"]), a, b)
        if self.random.random() < 0.3:  # about a multiple of the same size, which may be weaker or stricter
            number = 3 * value(a[0]) + self.random.randint(-9, 9)
            self.holds("le", (number, [number] * len(GRID)), (3 * a[0], [3 * x for x in a[1]]))

    def holds(self, relation, a, b):
        answer = self.axes.holds(relation, a[0], b[0])
        self.points = {n for n in self.points if getattr(operator, relation)(a[1][n], b[1][n]) == answer}
        assert self.points
        return answer

    def admits(self, point):
        return all(condition.holds(point) for condition in self.axes.conditions())


def sessions(**options):
    return (Session(seed, **options) for seed in SEEDS)


@pytest.mark.parametrize("asks", [False, True])
def test_arithmetic_and_its_text(asks):
    for seed, session in enumerate(sessions(asks=asks)):
        for size, values in session.pool:
            for form in {size, session.axes.now(size)}:
                code = compile(str(form), "size", "eval")
                for n in sorted(session.points)[::3]:
                    assert evaluated(form, GRID[n]) == eval(code, {}, GRID[n]) == values[n], (seed, form, GRID[n])


def test_conditions_admit_just_the_sizes_that_get_the_same_answers():
    for seed, session in enumerate(sessions()):
        texts = [condition.text() for condition in session.axes.conditions()]
        code = compile(" and ".join(["True", *texts]), "conditions", "eval")
        assert {n for n, point in enumerate(GRID) if session.admits(point)} == session.points, (seed, texts)
        assert {n for n, point in enumerate(GRID) if eval(code, {}, point)} == session.points, (seed, texts)
        assert len(set(texts)) == len(texts), (seed, texts)


def test_what_is_proved_is_true():
    proofs = 0
    for seed, session in enumerate(sessions()):
        pool = [(session.axes.now(size), values) for size, values in session.pool]
        for (a, these), (b, those) in itertools.product(pool, [*pool, *((k, [k] * len(GRID)) for k in range(3))]):
            if at_least(a, b):
                proofs += a != b
                assert all(these[n] >= those[n] for n in session.points), (seed, a, b)
            if differ(a, b):
                assert all(these[n] != those[n] for n in session.points), (seed, a, b)
            if (quotient := exact_quotient(a, b)) is not None:
                assert all(evaluated(quotient, GRID[n]) * those[n] == these[n] for n in sorted(session.points)[::9])
    assert proofs > 10 * len(SEEDS)


@needs_kernels
def test_the_runtime_evaluates_the_table_alike():
    for seed, session in enumerate(sessions()):
        pool = [(size, values) for size, values in session.pool if all(abs(x) < 10_000 for x in values)]
        views = [View.new([size + 10_000]) for size, _ in pool]
        table = Program(session.axes, [Boundary(writes=views), Boundary()]).table
        program = runtime.Program(kernels.load(), table, {}, {})
        for n in range(seed % 5, len(GRID), 5):
            if n in session.points:
                found = [x.shape[0] - 10_000 for x in program.bind([*GRID[n].values()]).inputs]
                assert found == [values[n] for _, values in pool], seed
            else:
                with pytest.raises(runtime.Refused) as refusal:
                    program.bind([*GRID[n].values()])
                assert any(x.text() in str(refusal.value) for x in session.axes.conditions() if not x.holds(GRID[n]))


def test_a_divisor_that_turns_out_to_be_negative():
    axes = Axes({"a": 5, "b": 4})
    a, b = axes.sizes.values()
    quotient = a // -b
    axes.fix(b)
    assert not at_least(-2, a + 4 * quotient)  # it is 0 where `a` is 4


def test_ways_to_halve_a_size_give_one_form():
    h = Axes({"h": 224}).sizes["h"]
    assert (h + 2 - 3) // 2 + 1 == (h + 1) // 2 == -(-h // 2) == sizes.padded(h, h % 2) // 2
    assert h // 2 // 2 == h // 4 and h + (7 - h % 7) % 7 == (h + 6) // 7 * 7


READABLE = {
    "h % 8 == 0": lambda holds, h, w: [holds("eq", x % 2, 0) for x in (h, h // 2, h // 4)],
    "(h // 4) % 7 == 0 and (h // 8) % 7 == 0": lambda holds, h, w: [
        holds("eq", h // 4 % 7, 0),
        holds("eq", h // 28 * 7 // 2 % 7, 0),
    ],
    "h % 7 == 0": lambda holds, h, w: holds("eq", (7 - h % 7) % 7, 0),
    "(h // 2) % 7 == 0 and (h // 4) % 7 == 0": lambda holds, h, w: [
        holds("eq", -(h // 2) % 7, 0),
        holds("eq", (h // 2 + 6) // 7 * 7 // 2 % 7, 0),
    ],
    "h >= 200": lambda holds, h, w: [holds("eq", h, 56), holds("le", 200, h)],
    "h >= 64": lambda holds, h, w: [holds("le", n, h // 32) for n in (1, 2, 1)],
    "h <= 255": lambda holds, h, w: [holds("le", h // 32, n) for n in (9, 7, 8)],
    "h >= 224 and h <= 255": lambda holds, h, w: [holds("le", 9, h), holds("eq", h // 32, 7), holds("le", h, 300)],
    "h >= 2": lambda holds, h, w: holds("eq", h, 1),
    "h % 3 >= 1": lambda holds, h, w: holds("eq", h % 3, 0),
    "h == 224": lambda holds, h, w: [holds("le", 7, h), holds("eq", h % 2, 0), holds("eq", 6 * w * (h // 2), 672 * w)],
    "h >= 3 and w >= 3": lambda holds, h, w: [holds("le", 1, x) for x in (h - 2, w - 2, (h - 2) * (w - 2))],
    "w == h": lambda holds, h, w: [
        holds("eq", x, y) for x, y in [(h, w), (h // 4, w // 4), (h // 2 * w, h * (w // 2))]
    ],
}


@pytest.mark.parametrize("text", READABLE)
def test_conditions_say_each_thing_once(text):
    axes = Axes({"h": 224, "w": 224})
    READABLE[text](axes.holds, *axes.sizes.values())
    assert " and ".join(condition.text() for condition in axes.conditions()) == text

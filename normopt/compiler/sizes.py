"""Sizes that depend on a program's open axes: polynomials in those axes, and in quotients of such polynomials.

The compiler computes with a `Size` as with an int, but `==` says that two are equal *at every shape*, and there is no
`<`. Ask `at_least` for a proof, or `usual` for a number to go by where any choice is right. So the planner never learns
anything from the example. Only `Axes.holds` does, and it notes a condition for the program to check.
"""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias, TypeVar

Int: TypeAlias = "int | Size"
Monomial = tuple[int, ...]  # the numbers of its atoms, largest first
T = TypeVar("T")
_DEEPEST = 6  # how many atoms in a row a proof replaces by their bounds
_USUAL_LEAST = 2  # what an axis of size 1 counts as, where a choice should also suit larger ones


@dataclass(eq=False)
class Atom:
    """An axis, or a "floordiv", "min" or "max" of two sizes."""

    name: str
    arguments: tuple[Int, ...]
    value: int  # for the example
    usual: int
    least: int | None

    @property
    def divisor(self) -> int | None:
        """Of a quotient by a number, which is positive."""
        return b if self.name == "floordiv" and isinstance(b := self.arguments[1], int) else None


class Size:
    """Never a constant, and there is one object for each polynomial."""

    __slots__ = "axes", "terms", "usual", "value"

    def __init__(self, axes: "Axes", terms: dict[Monomial, int]) -> None:
        self.axes, self.terms = axes, terms
        self.value = sum(k * math.prod(axes.atoms[n].value for n in atoms) for atoms, k in terms.items())
        self.usual = sum(k * math.prod(axes.atoms[n].usual for n in atoms) for atoms, k in terms.items())

    def __add__(self, other: Int) -> Int:
        return self.axes.remembered(_add, self, other)

    def __mul__(self, other: Int) -> Int:
        return self.axes.remembered(_multiply, self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Int:
        return self * -1

    def __sub__(self, other: Int) -> Int:
        return self + -other

    def __rsub__(self, other: Int) -> Int:
        return -self + other

    def __floordiv__(self, other: Int) -> Int:
        return self.axes.remembered(_divide, self, other)

    def __rfloordiv__(self, other: Int) -> Int:
        return self.axes.remembered(_divide, other, self)

    def __mod__(self, other: Int) -> Int:
        return self - self // other * other

    def __rmod__(self, other: Int) -> Int:
        return other - other // self * self

    def atoms(self) -> list[int]:
        """The latest first."""
        return sorted({n for atoms in self.terms for n in atoms}, reverse=True)

    def parts(self) -> tuple[Int, int]:
        """All but its constant term, and that."""
        constant = self.terms.get((), 0)
        return self - constant, constant

    def __repr__(self) -> str:
        for n in self.atoms():
            if self.axes.atoms[n].name == "floordiv" and self is self.axes.remainder(n):
                return " % ".join(map(_bracketed, self.axes.atoms[n].arguments))
        words = []
        for atoms, k in sorted(self.terms.items(), key=lambda term: (term[1] < 0, not term[0])):
            factors = [str(abs(k))] * (abs(k) != 1 or not atoms)
            factors += [_text(self.axes.atoms[n], len(atoms) > 1 or k != 1) for n in reversed(atoms)]
            words += ["-" if k < 0 else "+", " * ".join(factors)]
        return " ".join(words).removeprefix("+ ")


def _bracketed(x: Int) -> str:
    return f"({x})" if " " in str(x) else str(x)


def _text(atom: Atom, in_product: bool) -> str:
    if atom.name != "floordiv":
        return f"{atom.name}{atom.arguments or ''}"
    quotient = " // ".join(map(_bracketed, atom.arguments))
    return f"({quotient})" if in_product else quotient


def terms(x: Int) -> dict[Monomial, int]:
    return x.terms if isinstance(x, Size) else {(): x} if x else {}


def value(x: Int) -> int:
    return x.value if isinstance(x, Size) else x


def usual(x: Int) -> int:
    return x.usual if isinstance(x, Size) else x


def product(sizes: Iterable[Int]) -> Int:
    found: Int = 1
    for size in sizes:
        found = found * size
    return found


def total(sizes: Iterable[Int]) -> Int:
    found: Int = 0
    for size in sizes:
        found = found + size
    return found


def padded(size: Int, padding: Int) -> Int:
    """Their sum. One that is made even gets the form which other ways of rounding up give."""
    return (size + 1) // 2 * 2 if isinstance(padding, Size) and padding == size % 2 else size + padding


def at_least(a: Int, b: Int) -> bool:
    """Whether that is sure to be so at every shape."""
    gap = a - b
    return gap.value >= 0 and gap.axes.remembered(_is_natural, gap, 0) if isinstance(gap, Size) else gap >= 0


def differ(a: Int, b: Int) -> bool:
    """Whether they are sure to at every shape."""
    return at_least(a - 1, b) or at_least(b - 1, a)


def whole_part(a: Int, b: Int) -> Int:
    """Of `a / b` as polynomials, which for two numbers is `a // b`."""
    if isinstance(a, Size) or isinstance(b, Size):
        return _axes(a, b).remembered(_long_division, a, b)
    return a // b


def exact_quotient(a: Int, b: Int) -> "Int | None":
    """None unless `b` is sure to divide `a`."""
    return quotient if b and (quotient := whole_part(a, b)) * b == a else None


def smaller(a: Int, b: Int) -> Int:
    return a if at_least(b, a) else b if at_least(a, b) else _axes(a, b).atom("min", a, b)


def larger(a: Int, b: Int) -> Int:
    return b if at_least(b, a) else a if at_least(a, b) else _axes(a, b).atom("max", a, b)


def evaluated(x: Int, sizes: Mapping[str, int]) -> int:
    def of(atom: Atom) -> int:
        parts = [evaluated(part, sizes) for part in atom.arguments]
        return _OPERATIONS[atom.name](*parts) if parts else sizes[atom.name]

    if not isinstance(x, Size):
        return x
    return sum(k * math.prod(of(x.axes.atoms[n]) for n in atoms) for atoms, k in x.terms.items())


_OPERATIONS: dict[str, Callable[[int, int], int]] = {"floordiv": int.__floordiv__, "min": min, "max": max}


def _axes(a: Int, b: Int) -> "Axes":
    return next(x.axes for x in (a, b) if isinstance(x, Size))


def _add(axes: "Axes", a: Int, b: Int) -> Int:
    found = dict(terms(a))
    for atoms, k in terms(b).items():
        found[atoms] = found.get(atoms, 0) + k
    return axes.polynomial(found)


def _multiply(axes: "Axes", a: Int, b: Int) -> Int:
    found: dict[Monomial, int] = {}
    for these, j in terms(a).items():
        for those, k in terms(b).items():
            atoms = tuple(sorted(these + those, reverse=True))
            found[atoms] = found.get(atoms, 0) + j * k
    result = axes.polynomial(found)
    if isinstance(a, Size) and isinstance(b, Size) and isinstance(result, Size):
        axes.factors.setdefault(result.parts()[0], (a, b))
    return result


def _long_division(axes: "Axes", a: Int, b: Int) -> Int:
    quotient: Int = 0
    bottom, k = max(terms(b).items())
    while a:
        top, j = max(terms(a).items())
        atoms = collections.Counter(top)
        atoms.subtract(bottom)
        term = axes.polynomial({tuple(atoms.elements()): j // k}) if min(atoms.values(), default=0) >= 0 else 0
        rest = terms(a - term * b)
        a, quotient = axes.polynomial({atoms: k for atoms, k in rest.items() if atoms != top}), quotient + term
    return quotient


def _divide(axes: "Axes", a: Int, b: Int) -> Int:
    """In one form, so that a convolution, a pool and a slice that halve a size are seen to give the same."""
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if isinstance(b, Size):
        return axes.atom("floordiv", a, b)
    if b <= 0:
        return -a // -b if b else 1 // b
    if max(terms(a).items())[1] < 0:
        return -((b - 1 - a) // b)
    whole = axes.polynomial({atoms: k // b if k > 0 or not atoms else -(-k // b) for atoms, k in terms(a).items()})
    rest = a - whole * b
    if whole or not isinstance(rest, Size):
        return whole + rest // b
    if (common := math.gcd(b, *(k for atoms, k in rest.terms.items() if atoms))) > 1:
        return axes.polynomial({atoms: k // common for atoms, k in rest.terms.items()}) // (b // common)
    (first, *others), constant = [atoms for atoms in rest.terms if atoms], rest.terms.get((), 0)
    inner = axes.atoms[first[0]]
    is_nested = not others and len(first) == 1 and rest.terms[first] == 1
    if is_nested and (divisor := inner.divisor):
        return (inner.arguments[0] + constant * divisor) // (divisor * b)
    return axes.atom("floordiv", rest, b)


def _is_natural(axes: "Axes", x: Int, depth: Int) -> bool:
    """Whether one of four kinds of proof shows that it is never negative."""
    if not isinstance(x, Size):
        return x >= 0
    if x.value < 0:
        return False
    varying, constant = x.parts()
    if varying in axes.bounds and axes.bounds[varying] + constant >= 0:
        return True
    return _by_its_terms(axes, x) or _by_its_factors(axes, x) or _by_its_latest_atom(axes, x, value(depth))


def _by_its_terms(axes: "Axes", x: Size) -> bool:
    """With each atom counted from its least value, no term is negative."""
    bounds = {n: least for n in x.atoms() if (least := axes.atoms[n].least) is not None}
    if len(bounds) < len(x.atoms()):
        return False
    shifted: dict[Monomial, int] = collections.defaultdict(int)
    for atoms, k in x.terms.items():
        parts: list[tuple[Monomial, int]] = [((), k)]
        for n in atoms:
            parts = [((*own, n), j) for own, j in parts] + [(own, j * bounds[n]) for own, j in parts if bounds[n]]
        for own, j in parts:
            shifted[own] += j
    return min(shifted.values()) >= 0


def _by_its_factors(axes: "Axes", x: Size) -> bool:
    """It is a product of sizes that are positive, or at least not negative, plus a number."""
    if not (factors := axes.factors.get(x.parts()[0])):
        return False
    extra = value(x - product(factors))
    return extra >= -1 and all(at_least(factor, int(extra < 0)) for factor in factors)


def _by_its_latest_atom(axes: "Axes", x: Size, depth: int) -> bool:
    """It is still not negative with that atom's bound in its place."""
    n = x.atoms()[0]
    atom, rest = axes.atoms[n], axes.polynomial({atoms: k for atoms, k in x.terms.items() if n not in atoms})
    factor = exact_quotient(x - rest, axes.variable(n))
    if not isinstance(factor, int) or not atom.arguments or depth > _DEEPEST:
        return False
    a, b = atom.arguments
    if atom.name != "floordiv":
        holds = (_is_natural(axes, rest + factor * bound, depth + 1) for bound in (a, b))
        return any(holds) if (factor > 0) == (atom.name == "max") else all(holds)
    # An integer above -1 is not negative.
    return isinstance(b, int) and _is_natural(axes, rest * b + factor * (a - (b - 1) * (factor > 0)) + b - 1, depth + 1)


class Condition(NamedTuple):
    """`left <relation> right`, which the model's code or an operator needs at `place`."""

    relation: str  # "eq", "ne" or "le"
    left: Int
    right: Int
    place: str | None

    def text(self) -> str:
        sign = {"eq": "==", "ne": "!=", "le": "<="}[self.relation]
        words = f"{self.left} {sign} {self.right}"
        if self.relation == "le" and isinstance(self.right, Size):
            words = f"{self.right} >= {self.left}"
        return f"{words} ({self.place})" if self.place else words

    def holds(self, sizes: Mapping[str, int]) -> bool:
        try:
            left, right = evaluated(self.left, sizes), evaluated(self.right, sizes)
        except ZeroDivisionError:  # which another condition rules out
            return False
        return left <= right if self.relation == "le" else (left == right) == (self.relation == "eq")


class Axes:
    """The open axes of one program, and what has been learnt about them. `place` says where the model's code is."""

    def __init__(self, example: Mapping[str, int], place: Callable[[], str | None] = lambda: None) -> None:
        self.atoms = [Atom(name, (), size, max(size, _USUAL_LEAST), 1) for name, size in example.items()]
        self.place = place
        # Both by a polynomial without its constant term: two that it is the product of, and its least value.
        self.factors: dict[Int, tuple[Size, Size]] = {}
        self.bounds: dict[Int, int] = {}
        self._polynomials: dict[frozenset[Any], Size] = {}
        self._known: dict[Any, dict[tuple[Int, Int], Any]] = collections.defaultdict(dict)  # the results of arithmetic
        self._made: dict[tuple[str, Int, Int], Int] = {}
        self._solved: dict[int, Int] = {}  # the atoms that a condition has tied to others
        self._conditions: dict[tuple[Any, ...], Condition] = {}  # a stricter one takes the place of one with its key
        self._fixed: dict[int, Condition] = {}  # by the axis
        self.sizes = {name: self.variable(n) for n, name in enumerate(example)}

    def remembered(self, function: "Callable[[Axes, Int, Int], T]", a: Int, b: Int) -> T:
        known = self._known[function]
        try:
            return known[a, b]
        except KeyError:
            if not isinstance(a, int | Size) or not isinstance(b, int | Size):
                return NotImplemented
            return known.setdefault((a, b), function(self, a, b))

    def polynomial(self, found: Mapping[Monomial, int]) -> Int:
        found = {atoms: k for atoms, k in found.items() if k}
        if not any(found):
            return found.get((), 0)
        key = frozenset(found.items())
        return self._polynomials.get(key) or self._polynomials.setdefault(key, Size(self, found))

    def variable(self, n: int) -> Int:
        return self.polynomial({(n,): 1})

    def remainder(self, n: int) -> Int:
        """Of the division that this atom is the quotient of."""
        top, bottom = self.atoms[n].arguments
        return top - bottom * self.variable(n)

    def atom(self, name: str, a: Int, b: Int) -> Int:
        if (name, a, b) not in self._made:
            numbers = _OPERATIONS[name](value(a), value(b)), _OPERATIONS[name](usual(a), usual(b) or 1)
            self.atoms.append(atom := Atom(name, (a, b), *numbers, None))
            self._made[name, a, b] = self.variable(len(self.atoms) - 1)
            self._bound(atom)
        return self.now(self._made[name, a, b])

    def _bound(self, atom: Atom) -> bool:
        """From below, by its arguments. Returns whether that is news."""
        a, b = map(self._least, atom.arguments)
        if atom.name == "max":
            a, b = (b if a is None else a), (a if b is None else b)
        if a is None or b is None or (atom.name == "floordiv" and not atom.divisor and (a < 0 or b <= 0)):
            return False
        least = 0 if atom.name == "floordiv" and not atom.divisor else _OPERATIONS[atom.name](a, b)
        if is_news := atom.least is None or least > atom.least:
            atom.least = least
        return is_news

    def _least(self, x: Int) -> int | None:
        if not isinstance(x, Size):
            return x
        corner = sum(k * math.prod(self.atoms[n].least or 0 for n in atoms) for atoms, k in x.terms.items())
        varying, constant = x.parts()
        tries = {corner, 1, 0, self.bounds[varying] + constant if varying in self.bounds else 0}
        return next((bound for bound in sorted(tries, reverse=True) if at_least(x, bound)), None)

    @property
    def solved(self) -> int:
        """A number that grows whenever `now` may start to give other answers."""
        return len(self._solved)

    def now(self, x: Int) -> Int:
        """In the light of the conditions so far."""
        return self.remembered(Axes._resolved, x, 0) if self._solved and isinstance(x, Size) else x

    def _resolved(self, x: Int, _: Int) -> Int:
        if not isinstance(x, Size) or not (
            values := {n: self.now(self._solved[n]) for n in x.atoms() if n in self._solved}
        ):
            return x
        return total(k * product(values.get(n, self.variable(n)) for n in atoms) for atoms, k in x.terms.items())

    def holds(self, relation: str, left: Int, right: Int) -> bool:
        """Whether "eq" or "le" does for the example. From now on it does so at each shape that the program takes."""
        gap = self.now(right) - self.now(left)
        if relation == "le":
            self._require_natural(gap if value(gap) >= 0 else -gap - 1)
            return value(gap) >= 0
        if isinstance(gap, Size):
            self._require_other_than_zero(gap) if gap.value else self._require_zero(gap)
        return not value(gap)

    def fix(self, x: Int) -> int:
        while isinstance(size := self.now(x), Size):
            self.holds("eq", self.variable(n := size.atoms()[0]), self.atoms[n].value)
        return size

    def _reduced(self, x: Size) -> Int:
        """Without the positive factors that all its terms share, which leaves its sign as it is."""
        found = x // math.gcd(*x.terms.values())
        for n in x.atoms():
            while (self.atoms[n].least or 0) > 0 and all(n in atoms for atoms in terms(found)):
                found = whole_part(found, self.variable(n))
        return found

    def _require_other_than_zero(self, gap: Size) -> None:
        if at_least(positive := gap if gap.value > 0 else -gap, 0):
            self._require_natural(positive - 1)
        elif isinstance(reduced := self._reduced(gap), Size):
            self._note("ne", reduced)

    def _require_natural(self, gap: Int, is_implied: bool = False) -> None:
        """A bound on a quotient is one on what is divided, and of those on one polynomial only the highest is kept."""
        if not isinstance(gap, Size) or at_least(gap, 0):
            return
        if at_least(0, gap) and not is_implied:
            return self._require_zero(gap)
        varying, constant = gap.parts()
        common = math.gcd(*terms(varying).values())
        x, least = varying // common, -(constant // common)
        (atoms, k), *others = terms(x).items()
        atom = self.atoms[atoms[0]] if len(atoms) == 1 and not others else None
        if atom and (divisor := atom.divisor):
            top = atom.arguments[0]
            self._require_natural(top - least * divisor if k > 0 else (1 - least) * divisor - 1 - top, is_implied)
        elif not is_implied:
            above, below = self._sides(x - least)
            self._conditions["le", x] = Condition("le", below, above, self.place())
        self.bounds[x] = least
        self._forget(_is_natural)
        if atom and k > 0:
            atom.least = max(least, least if atom.least is None else atom.least)
        for later in self.atoms[max(n for atoms in terms(x) for n in atoms) + 1 :]:
            if later.arguments and self._bound(later):
                self._forget(_is_natural)

    def _sides(self, x: Int) -> tuple[Int, Int]:
        """Two that it is the difference of, with no negative terms unless one is a remainder."""
        constant = terms(x).get((), 0)
        for n in x.atoms() if isinstance(x, Size) else ():
            if self.atoms[n].name == "floordiv":
                rest = self.remainder(n)
                if isinstance(number := rest - x, int):
                    return rest, number
                if isinstance(number := x + rest, int):
                    return number, rest
        above = self.polynomial({atoms: k for atoms, k in terms(x).items() if k > 0})
        return (x - constant, -constant) if min(terms(x).values()) > 0 else (above, above - x)

    def _note(self, relation: str, gap: Size) -> None:
        signed = gap if max(gap.terms.items())[1] > 0 else -gap
        left, right = sorted(self._sides(signed), key=lambda side: isinstance(side, int))
        self._conditions.setdefault((relation, signed), Condition(relation, left, right, self.place()))

    def _require_zero(self, gap: Size) -> None:
        if not isinstance(zero := self.now(gap), Size) or not isinstance(zero := self._reduced(zero), Size):
            return
        atom = self.atoms[n := zero.atoms()[0]]
        if atom.divisor and zero.parts()[0] in (self.variable(n), -self.variable(n)):
            rest = atom.arguments[0] - atom.value * atom.divisor
            self._require_natural(rest)
            self._require_natural(atom.divisor - 1 - rest)
            return None if n in self._solved else self._solve(n, atom.value)
        if not self._note_multiple(zero):
            self._note("eq", zero)
        for n in zero.atoms():  # solved for one that stands alone, so that what follows is seen to be equal too
            k = zero.terms.get((n,), 0)
            solution = exact_quotient(k * self.variable(n) - zero, k)
            if solution is not None and not any(n in atoms for atoms in terms(solution)):
                return self._solve(n, solution)

    def _note_multiple(self, zero: Size) -> bool:
        """If that is what it comes to. So `height % 2 == 0` and `height // 2 % 2 == 0` make `height % 4 == 0`."""
        for n in zero.atoms():
            if not (divisor := self.atoms[n].divisor):
                continue
            if isinstance(factor := exact_quotient(self.now(rest := self.remainder(n)), zero), int) and factor:
                top = self.atoms[n].arguments[0]
                divisors = (key[2] for key in self._conditions if key[:2] == ("%", top))
                for lesser in [other for other in divisors if not divisor % other]:
                    del self._conditions["%", top, lesser]
                self._conditions["%", top, divisor] = Condition("eq", rest, 0, self.place())
                return True
        return False

    def _solve(self, n: int, solution: Int) -> None:
        """With what follows for the atoms that depend on this one."""
        self._tie(n, solution)
        for m, atom in list(enumerate(self.atoms)):
            if m in self._solved or not atom.arguments:
                continue
            a, b = map(self.now, atom.arguments)
            if isinstance(a, int) and isinstance(b, int):
                self._tie(m, atom.value)
            elif atom.divisor and a != atom.arguments[0]:
                again = self.now(a // b)
                if not any(m in atoms for atoms in terms(again)):
                    self._tie(m, again)
        for axis, size in enumerate(self.sizes.values()):
            if axis not in self._fixed and isinstance(self.now(size), int):
                self._fixed[axis] = Condition("eq", size, value(size), self.place())

    def _tie(self, n: int, solution: Int) -> None:
        self._solved[n] = solution
        self._forget(Axes._resolved)
        if (least := self.atoms[n].least) is not None:
            self._require_natural(solution - least, is_implied=True)

    def _forget(self, function: Any) -> None:
        self._known[function].clear()

    def _is_settled(self, x: Int) -> bool:
        """Whether it depends on fixed axes alone."""
        return all(
            all(map(self._is_settled, self.atoms[n].arguments)) if self.atoms[n].arguments else n in self._fixed
            for n in (x.atoms() if isinstance(x, Size) else ())
        )

    def conditions(self) -> Iterator[Condition]:
        yield from self._fixed.values()
        yield from (
            x for x in self._conditions.values() if not (self._is_settled(x.left) and self._is_settled(x.right))
        )

    def open(self) -> list[str]:
        """The axes that have not been tied to one size."""
        return [name for name, size in self.sizes.items() if isinstance(self.now(size), Size)]

"""Sizes that depend on a program's open axes: polynomials in those axes, and in quotients of such polynomials.

The compiler computes with a `Size` as with an int, but `==` says that two are equal *at every shape*, and there is no
`<`. Ask `at_least` for a proof, or `usual` for a number to go by where any choice is right. So the planner never learns
anything from the example. Only `Axes.holds` does, and it notes a condition for the program to check.
"""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

Int: TypeAlias = "int | Size"
Monomial = tuple[int, ...]  # the numbers of its atoms, largest first
_USUAL_LEAST = 2  # what an axis of size 1 counts as, where a choice should also suit larger ones


@dataclass(eq=False)
class Atom:
    """An axis, or a "floordiv", "min" or "max" of two sizes."""

    name: str
    arguments: tuple[Int, ...]
    value: int  # for the example
    usual: int
    least: int | None


class Size:
    """Never a constant, and there is one object for each polynomial."""

    __slots__ = "axes", "terms", "usual", "value"

    def __init__(self, axes: "Axes", terms: dict[Monomial, int]) -> None:
        self.axes, self.terms = axes, terms
        self.value = sum(k * math.prod(axes.atoms[n].value for n in atoms) for atoms, k in terms.items())
        self.usual = sum(k * math.prod(axes.atoms[n].usual for n in atoms) for atoms, k in terms.items())

    def __add__(self, other: Int) -> Int:
        return self.axes.remembered(_add, self, other)  # type: ignore[no-any-return]

    def __mul__(self, other: Int) -> Int:
        return self.axes.remembered(_multiply, self, other)  # type: ignore[no-any-return]

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Int:
        return self * -1

    def __sub__(self, other: Int) -> Int:
        return self + -other

    def __rsub__(self, other: Int) -> Int:
        return -self + other

    def __floordiv__(self, other: Int) -> Int:
        return self.axes.remembered(_divide, self, other)  # type: ignore[no-any-return]

    def __rfloordiv__(self, other: Int) -> Int:
        return self.axes.remembered(_divide, other, self)  # type: ignore[no-any-return]

    def __mod__(self, other: Int) -> Int:
        return self - self // other * other

    def __rmod__(self, other: Int) -> Int:
        return other - other // self * self

    def atoms(self) -> list[int]:
        """The latest first."""
        return sorted({n for atoms in self.terms for n in atoms}, reverse=True)

    def __repr__(self) -> str:
        for atom in (self.axes.atoms[n] for n in self.atoms()):
            if atom.name == "floordiv" and self is atom.arguments[0] % atom.arguments[1]:
                return " % ".join(map(_bracketed, atom.arguments))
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
        return _axes(a, b).remembered(_long_division, a, b)  # type: ignore[no-any-return]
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


def _axes(a: Any, b: Any) -> "Axes":
    return a.axes if isinstance(a, Size) else b.axes  # type: ignore[no-any-return]


def _add(axes: "Axes", a: Int, b: Int) -> Int:
    total = dict(terms(a))
    for atoms, k in terms(b).items():
        total[atoms] = total.get(atoms, 0) + k
    return axes.polynomial(total)


def _multiply(axes: "Axes", a: Int, b: Int) -> Int:
    total: dict[Monomial, int] = {}
    for these, j in terms(a).items():
        for those, k in terms(b).items():
            atoms = tuple(sorted(these + those, reverse=True))
            total[atoms] = total.get(atoms, 0) + j * k
    return axes.polynomial(total)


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
    is_nested = not others and len(first) == 1 and rest.terms[first] == 1 and inner.name == "floordiv"
    if is_nested and isinstance(divisor := inner.arguments[1], int):
        return (inner.arguments[0] + constant * divisor) // (divisor * b)
    return axes.atom("floordiv", rest, b)


def _is_natural(axes: "Axes", x: Int, depth: int) -> bool:
    """With each atom counted from its least value, no term may be negative. Failing that, bound the latest atom."""
    if not isinstance(x, Size):
        return x >= 0
    shifted = axes.substituted(x, {n: axes.variable(n) + (axes.atoms[n].least or 0) for n in x.atoms()})
    if all(axes.atoms[n].least is not None for n in x.atoms()) and min(terms(shifted).values()) >= 0:
        return True
    n = x.atoms()[0]
    atom, rest = axes.atoms[n], axes.polynomial({atoms: k for atoms, k in x.terms.items() if n not in atoms})
    factor = exact_quotient(x - rest, axes.variable(n))
    if not isinstance(factor, int) or not atom.arguments or depth > 6:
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
        words = f"{self.right} >= {self.left}" if self.relation == "le" else f"{self.left} == {self.right}"
        return (words.replace("==", "!=") if self.relation == "ne" else words) + f" ({self.place})" * bool(self.place)

    def holds(self, sizes: Mapping[str, int]) -> bool:
        left, right = evaluated(self.left, sizes), evaluated(self.right, sizes)
        return left <= right if self.relation == "le" else (left == right) == (self.relation == "eq")


class Axes:
    """The open axes of one program, and what has been learnt about them. `place` says where the model's code is."""

    def __init__(self, example: Mapping[str, int], place: Callable[[], str | None] = lambda: None) -> None:
        self.atoms = [Atom(name, (), size, max(size, _USUAL_LEAST), 1) for name, size in example.items()]
        self._polynomials: dict[frozenset[Any], Size] = {}
        self._known: dict[Any, dict[tuple[Int, Int], Any]] = collections.defaultdict(dict)  # the results of arithmetic
        self._made: dict[tuple[str, Int, Int], Int] = {}
        self._solved: dict[int, Int] = {}  # the atoms that a condition has tied to others
        self._conditions: dict[tuple[str, Int], Condition] = {}
        self.place = place
        self.sizes = {name: self.variable(n) for n, name in enumerate(example)}

    def remembered(self, function: Callable[..., Any], a: Int, b: Int) -> Any:
        try:
            return self._known[function][a, b]
        except KeyError:
            if not isinstance(a, int | Size) or not isinstance(b, int | Size):
                return NotImplemented
            return self._known[function].setdefault((a, b), function(self, a, b))

    def polynomial(self, found: Mapping[Monomial, int]) -> Int:
        found = {atoms: k for atoms, k in found.items() if k}
        if not any(found):
            return found.get((), 0)
        key = frozenset(found.items())
        return self._polynomials.get(key) or self._polynomials.setdefault(key, Size(self, found))

    def variable(self, n: int) -> Int:
        return self.polynomial({(n,): 1})

    def atom(self, name: str, a: Int, b: Int) -> Int:
        if (name, a, b) not in self._made:
            numbers = _OPERATIONS[name](value(a), value(b)), _OPERATIONS[name](usual(a), usual(b) or 1)
            self.atoms.append(atom := Atom(name, (a, b), *numbers, None))
            self._bound(atom)
            self._made[name, a, b] = self.variable(len(self.atoms) - 1)
        return self.now(self._made[name, a, b])

    def _bound(self, atom: Atom) -> None:
        """From below, by its arguments."""
        a, b = map(self._least, atom.arguments)
        if atom.name == "max":
            a, b = (b if a is None else a), (a if b is None else b)
        if a is not None and b is not None and (atom.name != "floordiv" or (a >= 0 and b > 0)):
            least = 0 if atom.name == "floordiv" and b != atom.arguments[1] else _OPERATIONS[atom.name](a, b)
            atom.least = least if atom.least is None else max(least, atom.least)

    def _least(self, x: Int) -> int | None:
        if not isinstance(x, Size):
            return x
        corner = value(self.substituted(x, {n: self.atoms[n].least or 0 for n in x.atoms()}))
        return next((bound for bound in (corner, 0) if at_least(x, bound)), None)

    def substituted(self, x: Int, values: Mapping[int, Int]) -> Int:
        products = (
            math.prod([values.get(n, self.variable(n)) for n in atoms], start=k) for atoms, k in terms(x).items()
        )  # type: ignore[type-var]
        return functools.reduce(lambda a, b: a + b, products, 0)

    @property
    def solved(self) -> int:
        """A number that grows whenever `now` may start to give other answers."""
        return len(self._solved)

    def now(self, x: Int) -> Int:
        """In the light of the conditions so far."""
        return self.remembered(_resolved, x, 0) if self._solved and isinstance(x, Size) else x

    def holds(self, relation: str, left: Int, right: Int) -> bool:
        """Whether "eq" or "le" does for the example. From now on it does so at each shape that the program takes."""
        gap = self.now(right) - self.now(left)
        if relation == "le":
            self._require_natural(gap if value(gap) >= 0 else -gap - 1)
            return value(gap) >= 0
        if isinstance(gap, Size) and not gap.value:
            self._note("eq", gap)
            self._solve(gap)
        elif gap and not at_least(gap, 1) and not at_least(-1, gap):
            self._note("ne", gap)
        return not value(gap)

    def fix(self, x: Int) -> int:
        while isinstance(size := self.now(x), Size):
            self.holds("eq", self.variable(n := size.atoms()[0]), self.atoms[n].value)
        return size

    def _require_natural(self, gap: Int) -> None:
        """A bound on a quotient is one on what is divided, and of those on one atom only the highest is kept."""
        if not isinstance(gap, Size) or at_least(gap, 0):
            return
        (atoms, k), *others = (term for term in gap.terms.items() if term[0])
        if others or len(atoms) > 1 or k < 0:
            return self._note("le", gap)
        atom, least = self.atoms[atoms[0]], -(gap.terms.get((), 0) // k)
        if atom.name == "floordiv" and isinstance(atom.arguments[1], int):
            self._require_natural(atom.arguments[0] - least * atom.arguments[1])
        else:
            self._conditions["least", atoms[0]] = Condition("le", least, self.variable(atoms[0]), self.place())
        atom.least = least
        for later in self.atoms[atoms[0] + 1 :]:
            self._forget(_is_natural)
            self._bound(later) if later.arguments else None
        self._forget(_is_natural)

    def _note(self, relation: str, gap: Int) -> None:
        if relation != "le" and max(terms(gap).items())[1] < 0:
            gap = -gap
        sides = [
            self.polynomial({atoms: abs(k) for atoms, k in terms(gap).items() if (k > 0) == side})
            for side in (True, False)
        ]
        if relation != "le" and " % " in str(-gap):
            sides = [-gap, 0]
        ordered = sides[::-1] if relation == "le" else sides
        self._conditions.setdefault((relation, gap), Condition(relation, ordered[0], ordered[1], self.place()))

    def _solve(self, zero: Size) -> None:
        """For an atom, if one stands alone, so that what follows is seen to be equal too."""
        for n in zero.atoms():
            if (self.atoms[n].least or 0) > 0 and isinstance(rest := exact_quotient(zero, self.variable(n)), Size):
                return self._solve(rest)
        for n in zero.atoms():
            k = zero.terms.get((n,), 0)
            solution = exact_quotient(k * self.variable(n) - zero, k)
            if solution is not None and not any(n in atoms for atoms in terms(solution)):
                self._solved[n] = solution
                break
        for n, atom in enumerate(self.atoms):
            self._forget(_resolved)
            if atom.arguments and n not in self._solved and all(isinstance(self.now(x), int) for x in atom.arguments):
                self._solved[n] = atom.value
        self._forget(_resolved)

    def _forget(self, function: Any) -> None:
        self._known[function].clear()

    def conditions(self) -> Iterator[Condition]:
        return iter(self._conditions.values())

    def open(self) -> list[str]:
        """The axes that have not been tied to one size."""
        return [name for name, size in self.sizes.items() if isinstance(self.now(size), Size)]


def _resolved(axes: Axes, x: Size, _: int) -> Int:
    return axes.substituted(x, {n: axes.now(axes._solved[n]) for n in x.atoms() if n in axes._solved})

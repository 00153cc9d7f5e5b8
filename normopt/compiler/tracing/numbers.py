"""What stands behind the `torch.SymInt`s that a traced model sees. The methods are those that torch calls on a node.

torch's own nodes rest on sympy, which takes longer to import than a model takes to trace with these.
"""

import math
import operator
import sys
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, Self

import torch

from normopt.compiler.sizes import Axes, Int, Size, at_least, differ, larger, product, smaller, total, usual, value
from normopt.compiler.tracing.caches import hash_to_miss
from normopt.graph.bytecode import instructions
from normopt.graph.places import is_model_code

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
# What torch asks in these files is about strides. Either answer is right, as long as a "yes" holds at every shape.
_LAYOUT_FILES = "Contiguity.h", "SymbolicShapeMeta", "TensorImpl", "MemoryFormat.h", "TensorBase.h"
_MOST_EXACT = 1 << 20  # the largest numerator or denominator of a float that a size can be multiplied by exactly


def wrapped(x: Int) -> Any:
    return torch.SymInt(Integer(x.axes, x)) if isinstance(x, Size) else x


def unwrapped(x: Any) -> Any:
    """A Size for an open integer. Any other open number is fixed."""
    node = x.node
    return node.now() if isinstance(node, Integer) else node.guard_float() if node.is_float() else node.bool_()


def example_of(x: int | torch.SymInt) -> int:
    """Without a condition on other shapes."""
    return value(unwrapped(x)) if isinstance(x, torch.SymInt) else x


def quotient(x: Any) -> list[Any]:
    """The two integers that give a SymFloat."""
    return [wrapped(x.node.axes.now(size)) for size in (x.node.top, x.node.bottom)]


def is_open(x: Any) -> bool:
    """Whether it is a number that still depends on an axis."""
    if isinstance(x, torch.SymFloat):
        return any(isinstance(size, torch.SymInt) for size in quotient(x))
    return isinstance(x, torch.SymInt) and isinstance(x.node.now(), Size)


def _is_in_message(frame: FrameType) -> bool:
    """Whether the text is being made within a call of `_assert`."""
    code = instructions(frame.f_code)
    here = next((x.positions for x in reversed(code) if x.offset <= frame.f_lasti), None)

    def span(at: Any) -> tuple[Any, Any]:
        return (at.lineno or 0, at.col_offset or 0), (at.end_lineno or 0, at.end_col_offset or 0)

    starts = {span(x.positions)[0] for x in code if x.argval == "_assert"}
    calls = [span(x.positions) for x in code if x.opname.startswith("CALL") and span(x.positions)[0] in starts]
    return any(first <= span(here)[0] and span(here)[1] <= last for first, last in calls)


class _Node:
    shape_env = None

    def __init__(self, axes: Axes) -> None:
        self.axes = axes

    def is_int(self) -> bool:
        return isinstance(self, Integer)

    def is_float(self) -> bool:
        return isinstance(self, _Float)

    def is_bool(self) -> bool:
        return isinstance(self, _Test)

    def is_constant(self) -> bool:
        return False

    has_hint = is_constant  # or torch would decide by the example's sizes where it could leave a question open

    def is_nested_int(self) -> bool:
        """torch hashes only such a SymInt, by `nested_int`. Code may catch the error that it raises for others."""
        return sys._getframe(1).f_code is torch.SymInt.__hash__.__code__

    def nested_int(self) -> Any:
        return hash_to_miss(sys._getframe(2)) or self.fixed()

    def wrap_int(self, x: Int) -> "Integer":
        return Integer(self.axes, x)

    def wrap_float(self, x: float) -> "_Float":
        return _Float.of(self.axes, x)

    def wrap_bool(self, x: bool) -> "_Test":
        return _Test(self.axes, "and" if x else "or", ())

    def clone(self) -> Self:
        return self

    def _graph_repr(self) -> Any:
        return self.str()

    def str(self) -> Any:
        """A model's code may well go by the text; but not by the message that it hands to `torch._assert`."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if is_model_code(frame))
        return "?" if (frame := next(frames, None)) and _is_in_message(frame) else str(self.fixed())

    def fixed(self) -> Any:
        raise NotImplementedError

    def _wrap(self, x: Any) -> "_Node":
        return (
            self.wrap_bool(x) if isinstance(x, bool) else self.wrap_int(x) if isinstance(x, int) else self.wrap_float(x)
        )

    def __getattr__(self, name: Any) -> Callable[..., "_Node"]:
        """Any other arithmetic is done on the example's numbers, and the program is then for those alone."""
        plain = name.removeprefix("sym_").removeprefix("float_").removeprefix("int_").removeprefix("bitwise_")
        function = _OTHERS.get(plain) or getattr(math, plain, None) or getattr(operator, plain, None)
        if function is None or name.startswith("_"):
            raise AttributeError(name)
        return lambda *others: self._wrap(
            function(*(x.fixed() if isinstance(x, _Node) else x for x in (self, *others)))
        )


_OTHERS: dict[str, Any] = {
    "pow": pow, "pow_by_natural": pow, "min": min, "max": max, "round": round, "and": operator.and_, "or": operator.or_,
    "is_integer": lambda x: float(x).is_integer(), "ite": lambda test, a, b: a if test else b,
}  # fmt: skip


class _Ordered(_Node):
    def _test(self, relation: str, other: Any) -> "_Test":
        raise NotImplementedError

    def eq(self, other: Any) -> "_Test":
        return self._test("eq", other)

    def ne(self, other: Any) -> "_Test":
        return self.eq(other).sym_not()

    def le(self, other: Any) -> "_Test":
        return self._test("le", other)

    def gt(self, other: Any) -> "_Test":
        return self.le(other).sym_not()

    def ge(self, other: Any) -> "_Test":
        return other.le(self)

    def lt(self, other: Any) -> "_Test":
        return self.ge(other).sym_not()


def _arithmetic(function: Callable[[Int, Int], Int]) -> Callable[["Integer", "Integer"], "Integer"]:
    return lambda a, b: Integer(a.axes, function(a.now(), b.now()))


class Integer(_Ordered):
    def __init__(self, axes: Axes, size: Int) -> None:
        self.axes, self.size = axes, size

    def now(self) -> Int:
        return self.axes.now(self.size)

    add, sub, mul = _arithmetic(operator.add), _arithmetic(operator.sub), _arithmetic(operator.mul)
    sym_min, sym_max = _arithmetic(smaller), _arithmetic(larger)

    def _divisor(self) -> Int:
        if self.axes.holds("eq", self.size, 0):
            raise ZeroDivisionError("integer division or modulo by zero")
        return self.now()

    def floordiv(self, other: "Integer") -> "Integer":
        divisor = other._divisor()
        return Integer(self.axes, self.now() // divisor)

    int_floordiv = floordiv

    def mod(self, other: "Integer") -> "Integer":
        return self.sub(self.floordiv(other).mul(other))

    def int_truediv(self, other: "Integer") -> Any:
        return self.sym_float().float_truediv(other.sym_float())

    def pow_by_natural(self, other: "Integer") -> "Integer":
        return Integer(self.axes, product([self.now()] * other.fixed()))

    def neg(self) -> "Integer":
        return Integer(self.axes, -self.size)

    def abs(self) -> "Integer":
        return self.sym_max(self.neg())

    def lshift(self, other: "Integer") -> "Integer":
        return Integer(self.axes, self.now() * (1 << other.fixed()))

    def rshift(self, other: "Integer") -> "Integer":
        return Integer(self.axes, self.now() // (1 << other.fixed()))

    def sym_sum(self, parts: Sequence["Integer"]) -> "Integer":
        return Integer(self.axes, total(part.now() for part in parts))

    def sym_float(self) -> "_Float":
        return _Float(self.axes, self.size, 1)

    floor = ceil = trunc = sym_int = pos = _Node.clone

    def _test(self, relation: str, other: "Integer") -> "_Test":
        return _Test.comparing(self.axes, relation, self.now(), other.now())

    def maybe_as_int(self) -> int | None:
        return size if isinstance(size := self.now(), int) else None

    def fixed(self, *_: Any) -> int:
        return self.axes.fix(self.size)

    guard_int = int_ = fixed


class _Float(_Ordered):
    """The float that is nearest to `top / bottom`. It is `exact` if that is the quotient itself."""

    exponent = 1.0

    def __init__(self, axes: Axes, top: Int, bottom: Int) -> None:
        self.axes, self.top, self.bottom = axes, axes.now(top), axes.now(bottom)
        self.exact = isinstance(self.bottom, int) and self.bottom.bit_count() == 1 and self.bottom <= _MOST_EXACT
        self.number: float | None = None  # of a constant

    @classmethod
    def of(cls, axes: Axes, x: float) -> "_Float":
        ratio = x.as_integer_ratio() if math.isfinite(x) else (0, 3)
        found = cls(axes, *ratio)
        found.number, found.exact = x, found.exact and abs(ratio[0]) <= _MOST_EXACT
        return found

    def _combined(self, name: str, other: "_Float", top: Int, bottom: Int) -> Any:
        if self.exact and other.exact and at_least(bottom, 1):
            return _Float(self.axes, top, bottom)
        return self.__getattr__(name)(other)

    def add(self, other: "_Float") -> Any:
        return self._combined(
            "add", other, self.top * other.bottom + other.top * self.bottom, self.bottom * other.bottom
        )

    def sub(self, other: "_Float") -> Any:
        return self._combined(
            "sub", other, self.top * other.bottom - other.top * self.bottom, self.bottom * other.bottom
        )

    def mul(self, other: "_Float") -> Any:
        return self._combined("mul", other, self.top * other.top, self.bottom * other.bottom)

    def float_truediv(self, other: "_Float") -> Any:
        return self._combined("truediv", other, self.top * other.bottom, self.bottom * other.top)

    truediv, sym_float = float_truediv, _Node.clone

    def float_pow(self, other: "_Float") -> Any:
        if self.exact and self.number is None and other.number is not None and at_least(self.top, 1):
            return _Power(self, other.number)
        return self.__getattr__("pow")(other)

    # The quotient of two small integers is never rounded onto or across a whole number.
    def floor(self) -> Integer:
        return Integer(self.axes, self.top // self.bottom if self.number is None else math.floor(self.number))

    def ceil(self) -> Integer:
        return Integer(self.axes, -(-self.top // self.bottom) if self.number is None else math.ceil(self.number))

    def trunc(self) -> Integer:
        return self.floor() if self.axes.holds("le", 0, self.top) else self.ceil()

    sym_int = trunc

    def _test(self, relation: str, other: "_Float") -> "_Test":
        if self.exact and other.exact:
            return _Test.comparing(self.axes, relation, self.top * other.bottom, other.top * self.bottom)
        return self.wrap_bool(getattr(operator, relation)(self.fixed(), other.fixed()))

    def fixed(self, *_: Any) -> float:
        return self.axes.fix(self.top) / self.axes.fix(self.bottom) if self.number is None else self.number

    guard_float = fixed


class _Power(_Float):
    """As in `tokens ** -0.5`. A tensor can be scaled by it, and anything else fixes it."""

    def __init__(self, base: _Float, exponent: float) -> None:
        super().__init__(base.axes, base.top, base.bottom)
        self.exact, self.exponent = False, exponent

    def floor(self) -> Integer:
        return Integer(self.axes, math.floor(self.fixed()))

    def ceil(self) -> Integer:
        return Integer(self.axes, math.ceil(self.fixed()))

    def fixed(self, *_: Any) -> float:
        return float(super().fixed() ** self.exponent)

    guard_float = fixed


class _Test(_Node):
    """Of sizes, "eq" or "le"; or of tests, "not", "and" or "or". With no parts, "and" is true and "or" is false."""

    def __init__(self, axes: Axes, relation: str, parts: tuple[Any, ...]) -> None:
        self.axes, self.relation, self.parts = axes, relation, parts

    @classmethod
    def comparing(cls, axes: Axes, relation: str, a: Int, b: Int) -> "_Test":
        if a == b or (relation == "le" and at_least(b, a)):
            return cls(axes, "and", ())
        if differ(a, b) if relation == "eq" else at_least(a - 1, b):
            return cls(axes, "or", ())
        return cls(axes, relation, (a, b))

    def _joined(self, relation: str, other: "_Test") -> "_Test":
        for one, rest in (self, other), (other, self):
            if not one.parts:
                return rest if one.relation == relation else one
        return _Test(self.axes, relation, (self, other))

    def sym_and(self, other: "_Test") -> "_Test":
        return self._joined("and", other)

    def sym_or(self, other: "_Test") -> "_Test":
        return self._joined("or", other)

    def sym_not(self) -> "_Test":
        return _Test(self.axes, "not", (self,)) if self.parts else self.wrap_bool(self.relation == "or")

    def _answer(self, compare: Callable[[str, Int, Int], bool]) -> bool:
        if self.relation in ("eq", "le"):
            return compare(self.relation, *self.parts)
        if self.relation == "not":
            return not self.parts[0]._answer(compare)
        # One part that settles the matter is enough to go by.
        settling = self.relation == "or"
        part = next((part for part in self.parts if part._answer(_for_example) == settling), None)
        return all(part._answer(compare) != settling for part in ([part] if part else self.parts)) != settling

    def _as_a_rule(self) -> bool:
        """Where sizes are not 1, nor equal by chance."""
        if self.relation in ("eq", "le"):
            a, b = map(self.axes.now, self.parts)
            return a == b if self.relation == "eq" else usual(a) <= usual(b)
        answers = [part._as_a_rule() for part in self.parts]
        return not answers[0] if self.relation == "not" else all(answers) if self.relation == "and" else any(answers)

    def fixed(self, file: str = "", _: int = 0) -> bool:
        return self._as_a_rule() if any(name in file for name in _LAYOUT_FILES) else self._answer(self.axes.holds)

    bool_ = guard_bool = guard_size_oblivious = expect_true = expect_size = fixed

    def guard_or_false(self, *_: Any) -> bool:
        """torch asks so where "no" leads to code that is right in either case."""
        return not self.parts and self.relation == "and"

    statically_known_true = guard_or_false

    def guard_or_true(self, *_: Any) -> bool:
        return bool(self.parts) or self.relation == "and"

    def maybe_as_bool(self) -> bool | None:
        return None if self.parts else self.relation == "and"


def _for_example(relation: str, a: Int, b: Int) -> bool:
    return bool(getattr(operator, relation)(value(a), value(b)))

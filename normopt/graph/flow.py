"""Where a function's bytecode can go from one instruction on, by jumps and through exception handlers."""

import bisect
import dis
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType

from normopt.graph.bytecode import instructions, start

_ENDS = ("RETURN_", "RAISE_", "RERAISE", "JUMP_F", "JUMP_B")
_ENDS_A_STATEMENT = ("STORE", "POP_TOP", "RESUME", "END_FOR", "POP_ITER", "JUMP_B", "RETURN_", "RAISE_")
# Context managers that never swallow an exception. Any other may, as `contextlib.suppress` does.
_TRANSPARENT = {
    "no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "autocast", "maybe_autocast", "record_function",
    "sdpa_kernel", "nullcontext", "catch_warnings",
}  # fmt: skip
# An operator does not raise these for one tensor and not for another.
_OF_THE_CODE = {"AttributeError", "ImportError", "KeyError", "ModuleNotFoundError", "StopIteration", "TypeError"}


class Flow:
    """A *place* is an index into `steps`."""

    def __init__(self, code: CodeType) -> None:
        self.steps = instructions(code)
        self._offsets = [step.offset for step in self.steps]
        self._entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        self._handlers = {
            place: self.place(entry.target)
            for entry in self._entries
            for place in range(self.place(entry.start), self.place(entry.end - 1) + 1)
        }
        self._catches: dict[tuple[int, bool], bool] = {}

    def place(self, offset: int) -> int:
        return bisect.bisect_right(self._offsets, offset) - 1

    def _operand(self, place: int) -> tuple[dis.Instruction, ...]:
        return self.steps[self._operand_places(place).start : place]

    def _operand_places(self, place: int) -> range:
        """Those that work out the top of the stack as `place` finds it."""
        first, items = place, 0
        while first and items < 1:
            step = self.steps[first := first - 1]
            items += dis.stack_effect(step.opcode, step.arg, jump=False)
        return range(first, place)

    @functools.cached_property
    def _depths(self) -> dict[int, int]:
        """The size of the stack as each place finds it."""
        found: dict[int, int] = {}
        pending = [(self.place(entry.target), entry.depth + entry.lasti + 1) for entry in self._entries]
        pending.append(([step.opname for step in self.steps].index("RESUME"), 0))
        while pending:
            place, depth = pending.pop()
            if place not in found:
                found[place], step = depth, self.steps[place]
                for after in self._next(place, False):
                    pending.append((after, depth + dis.stack_effect(step.opcode, step.arg, jump=after != place + 1)))
        return found

    def _unfinished(self, place: int) -> set[int]:
        """The earlier places whose results may still be on the stack, as a callee is while its arguments run.

        An inlined comprehension or a `:=` stores in the midst of an expression. So a statement is finished only if the
        stack was as deep after it as before, and has been no shallower since.
        """
        ends, lowest = [], self._depths.get(place, 0)
        for n in range(place, 0, -1):
            if n in self._depths and self._depths[n] <= lowest:
                lowest = self._depths[n]
                ends += [n] if self.steps[n - 1].opname.startswith(_ENDS_A_STATEMENT) else []
        finished = (range(a, b) for b, a in itertools.pairwise(ends) if self._depths[a] == self._depths[b])
        return set(range(min(ends, default=0), place)).difference(*finished)

    def variables(self, places: Iterable[int]) -> set[str]:
        """The local variables that these places use."""
        return {step.argval for n in places if (step := self.steps[n]).opcode in (*dis.haslocal, *dis.hasfree)}

    def near_writes(self, places: Iterable[int]) -> set[str]:
        """The names in what these places write to: `flatten`, for `y.flatten(1)[0] = 0`.

        Also those in the lines that set such a variable, and in the other expressions that start with it.
        """
        if not (targets := {start(self.steps[n]) for n in places if _may_write(self.steps[n])}):
            return set()
        starting, lines = defaultdict(list), defaultdict(list)
        for place, step in enumerate(self.steps):
            starting[start(step)].append(place)
            lines[_line(step)].append(place)
        roots = {name for at in targets for name in self.variables(starting[at]) or self.variables(lines[at[0]])}
        near = [place for at in targets for place in starting[at]]
        for place, step in enumerate(self.steps):
            if self.variables([place]) & roots - {"self"}:
                by_line = step.opname.startswith("STORE") or start(step)[1] is None
                near += lines[_line(step)] if by_line else starting[start(step)]
        return {self.steps[n].argval for n in near if self.steps[n].opcode in dis.hasname}

    def _next(self, place: int, of_operator: bool) -> list[int]:
        step = self.steps[place]
        onward = [] if step.opname.startswith(_ENDS) or place + 1 == len(self.steps) else [place + 1]
        if step.opcode not in dis.hasjrel:
            return onward
        target, test = [self.place(step.argval)], place - 1 - (self.steps[place - 1].opname == "TO_BOOL")
        if self.steps[test].opname == "WITH_EXCEPT_START" and self._is_transparent(self.steps[test]):
            return onward
        if self.steps[test].opname == "CHECK_EXC_MATCH" and of_operator:
            classes = [one for one in self._operand(test) if one.opname != "BUILD_TUPLE"]
            if all(one.argval in _OF_THE_CODE for one in classes):
                return target
        return onward + target

    def _is_transparent(self, end: dis.Instruction) -> bool:
        """Whether that holds for each manager on the line of this `with`."""
        line = [step for step in self.steps if _line(step) == _line(end)]
        known = sum(step.opcode in dis.hasname and step.argval in _TRANSPARENT for step in line)
        return known >= sum(step.opname == "WITH_EXCEPT_START" for step in line)

    def onward(self, starts: Iterable[int], raising: bool = True, of_operator: bool = False) -> set[int]:
        """The places that can run from these on. With `raising`, any of them may also go to its handler."""
        found, pending = set(), list(starts)
        while pending:
            if (place := pending.pop()) not in found:
                found.add(place)
                pending += self._next(place, of_operator)
                pending += [self._handlers[place]] if raising and place in self._handlers else []
        return found

    def handling(self, places: Iterable[int]) -> set[int]:
        """The places that can run once one of these has raised."""
        return self.onward(self._handlers[place] for place in places if place in self._handlers)

    def branches(self, places: Iterable[int]) -> bool:
        """Whether they have a test or a loop, or pick an item by a variable, as `features[k]` does."""
        return any(self.steps[n].opcode in dis.hasjrel or self._picks(n) for n in places)

    def _picks(self, place: int) -> bool:
        step = self.steps[place]
        is_subscript = step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")
        return is_subscript and bool(self.variables(self._operand_places(place)))

    def passed_on(self, arms: set[int], rest: set[int]) -> Iterator[tuple[set[str], set[str]]]:
        """For each value that these arms leave to the rest: its variable, if any, and those that it is made from."""
        used = self.variables(rest)
        for n in arms:
            if self.steps[n].opname.startswith("STORE") and (target := self.variables([n]) & used):
                yield target, self.variables(self._operand_places(n))
            for after in set(self._next(n, False)) & rest:
                if self._depths.get(after, 0) > self._depths.get(min(arms), 0):  # as in `a if test else b`
                    yield set(), self.variables(self._operand_places(n + 1))

    def returns(self, places: Iterable[int]) -> bool:
        return any(self.steps[place].opname.startswith(("RETURN_", "YIELD_")) for place in places)

    def catches(self, place: int, of_operator: bool) -> bool:
        """Whether the function can still return after an exception here; `of_operator`, one that torch raises."""
        if (handler := self._handlers.get(place)) is None:
            return False
        if (key := (handler, of_operator)) not in self._catches:
            self._catches[key] = self.returns(self.onward([handler], of_operator=of_operator))
        return self._catches[key]

    def affected(self, place: int, decides: bool, is_caught: bool) -> tuple[set[int], set[int]] | None:
        """The places that a decision here affects, and the rest that can still run, which it may pass a value on to.

        If it `decides` in a plain `if`, the first are the two arms; otherwise they are all. None if it only decides on
        a raise that no caller catches.
        """
        steps, every = self.steps, self.onward([place]) | self._unfinished(place)
        jump = place + (steps[place].opname in ("COMPARE_OP", "TO_BOOL"))  # which convert from Python 3.13 on
        if decides and steps[jump].opname.startswith("POP_JUMP"):
            starts = jump + 1, self.place(steps[jump].argval)
            if not is_caught and not all(self.returns(self.onward([first])) for first in starts):
                return None
            one, other = (self.onward([first], raising=False) for first in starts)
            if not self.branches(one & other):  # a later test may read what an arm set
                arms = (one ^ other) | self.handling(one | other)
                return arms, every - arms
        return every, set()


def _may_write(step: dis.Instruction) -> bool:
    """As in `y.mul_(2)`, `y *= 2` and `y[0] = 2`."""
    if step.opcode in dis.hasname:
        return step.argval.endswith("_") and not step.argval.startswith("__")
    return step.opname in ("STORE_SUBSCR", "STORE_SLICE") or (step.opname == "BINARY_OP" and "=" in step.argrepr)


def _line(step: dis.Instruction) -> int | None:
    return start(step)[0]


flow_of = functools.lru_cache(maxsize=1024)(Flow)

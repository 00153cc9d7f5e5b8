"""Which modules a piece of code can get hold of, on any path: it has to name them."""

import contextlib
import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import nn

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_ANY_CHILD = {"children", "named_children", "_modules", "getattr", "vars", "__dict__"}
_ANY_MODULE = {"modules", "named_modules", "get_submodule"}


@dataclass(frozen=True)
class Mentions:
    called: frozenset[str] = frozenset()  # as in `x.name(...)`
    other: frozenset[str] = frozenset()  # attributes, globals and strings
    strings: frozenset[str] = frozenset()
    classes: frozenset[tuple[str, str]] = frozenset()  # `isinstance` or `type`, with the names used beside it

    def __or__(self, more: "Mentions") -> "Mentions":
        return Mentions(
            self.called | more.called, self.other | more.other, self.strings | more.strings, self.classes | more.classes
        )

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return self.called | self.other


def _mentions(instructions: Iterable[dis.Instruction]) -> Mentions:
    called, other, strings, tests, nested = set(), set(), set(), set(), Mentions()
    for step in instructions:
        # From Python 3.12 on, the low bit of LOAD_ATTR's argument marks a call, and `argrepr` shows that.
        if step.opname == "LOAD_METHOD" or (step.opname == "LOAD_ATTR" and "NULL" in step.argrepr):
            called.add(step.argval)
        elif isinstance(step.argval, CodeType):
            nested |= _mentions(dis.get_instructions(step.argval))
        elif step.opname in ("LOAD_ATTR", "LOAD_SUPER_ATTR", "LOAD_GLOBAL", "STORE_ATTR"):
            other.add(step.argval)
            tests |= {step.argval} & {"isinstance", "type"} if step.opname == "LOAD_GLOBAL" else set()
        elif type(step.argval) is str and step.opname == "LOAD_CONST" and step.argval.isidentifier():
            strings.add(step.argval)
    classes = frozenset(itertools.product(tests, other))
    return Mentions(frozenset(called), frozenset(other | strings), frozenset(strings), classes) | nested


@functools.lru_cache(maxsize=4096)
def in_function(function: FunctionType) -> Mentions:
    """What one function names itself, or in the functions that it closes over."""
    inner = inspect.unwrap(function)
    inner = inner if isinstance(inner, FunctionType) else function
    codes = [f.__code__ for f in (inner, *_closed_over(inner))]
    return _mentions(itertools.chain.from_iterable(map(dis.get_instructions, codes)))


def _closed_over(function: FunctionType) -> Iterator[FunctionType]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # an empty cell
            yield from [cell.cell_contents] if isinstance(cell.cell_contents, FunctionType) else []


def _definitions(kind: type, name: str) -> Iterator[FunctionType]:
    """The method or property of this name, and those that it passes on to through `super()`."""
    for cls in kind.__mro__[: kind.__mro__.index(nn.Module)]:
        member = vars(cls).get(name)
        if isinstance(function := getattr(member, "fget", getattr(member, "__func__", member)), FunctionType):
            yield function
            if name not in in_function(function).names:
                return


def followed(kind: type, found: Mentions, scope: dict[str, Any] | None = None) -> Mentions:
    """With what the methods of `kind`, and the functions in `scope`, that are named there go on to name."""
    seen: set[FunctionType] = set()
    pending = [(found, scope or {})]
    while pending:
        mentions, scope = pending.pop()
        helpers = [f for name in mentions.other if isinstance(f := scope.get(name), FunctionType)]
        methods = [f for name in mentions.names - {"__init__"} for f in _definitions(kind, name)]
        for function in {*methods, *(f for f in helpers if not str(f.__module__).startswith("torch."))} - seen:
            seen.add(function)
            found |= in_function(function)
            pending.append((in_function(function), getattr(inspect.unwrap(function), "__globals__", {})))
    return found


def _from_methods(kind: type, *methods: str) -> Mentions:
    return followed(kind, Mentions(frozenset(methods)))


from_methods: Callable[..., Mentions] = functools.lru_cache(maxsize=1024)(_from_methods)


def within_reach(module: nn.Module, mentions: Mentions) -> dict[nn.Module, bool]:
    """Each inner module that this code of `module` can get hold of, and whether it may do more than call it."""
    if mentions.names & _ANY_MODULE:
        return dict.fromkeys(list(module.modules())[1:], True)
    found: dict[nn.Module, bool] = {}
    pending = [(module, mentions)]
    while pending:
        holder, mentions = pending.pop()
        every = isinstance(holder, _CONTAINERS) or (holder is module and mentions.names & _ANY_CHILD)
        for name, child in _held(holder):
            if (every or name in mentions.names) and not found.get(child):
                found[child] = name in mentions.other or name not in mentions.called
                if found[child]:  # a call of its `forward` is its own affair
                    methods = Mentions(mentions.called - {"forward"})
                    pending.append((child, mentions | followed(type(child), methods)))
    return found


def _held(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    yield from module.named_children()
    for name, attribute in vars(module).items():
        if type(attribute) in (list, tuple):
            yield from ((name, item) for item in attribute if isinstance(item, nn.Module))


def _onward(steps: list[dis.Instruction], start: int) -> set[int]:
    """The places in `steps` that can run from `start` on, unless something raises."""
    places = {step.offset: place for place, step in enumerate(steps)}
    found, pending = set(), [start]
    while pending:
        if (place := pending.pop()) not in found and place < len(steps):
            found.add(place)
            step = steps[place]
            pending += [places[step.argval]] if step.opcode in dis.hasjrel else []
            pending += (
                [] if step.opname.startswith(("RETURN_", "RAISE_", "RERAISE", "JUMP_F", "JUMP_B")) else [place + 1]
            )
    return found


def at_stake(frame: FrameType, decides: bool) -> Mentions | None:
    """What the code names that a decision in a running frame can affect. None if it only decides whether to raise.

    If the frame `decides` in a plain `if`, that is the two arms. Otherwise it is all that can still run.
    """
    steps = list(dis.get_instructions(frame.f_code))
    place = max(n for n, step in enumerate(steps) if step.offset <= frame.f_lasti)
    place += steps[place].opname == "TO_BOOL"
    ahead = _onward(steps, place)
    if decides and steps[place].opname.startswith("POP_JUMP"):
        target = next(n for n, step in enumerate(steps) if step.offset == steps[place].argval)
        arms = _onward(steps, place + 1), _onward(steps, target)
        if not all(any(steps[n].opname.startswith("RETURN_") for n in arm) for arm in arms):
            return None
        if not any(steps[n].opcode in dis.hasjrel for n in arms[0] & arms[1]):  # a later test may read what an arm set
            ahead = arms[0] ^ arms[1]
    start = place  # a callee is named before its arguments are worked out
    while start and steps[start - 1].opname[:5] not in ("STORE", "POP_T", "RESUM") and place in ahead:
        start -= 1
    return _mentions(steps[n] for n in ahead.union(range(start, place)))

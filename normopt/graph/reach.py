"""Which modules a piece of code can get hold of, on any path: it has to name them."""

import contextlib
import dis
import functools
import inspect
import itertools
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, fields
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from normopt.graph.flow import Flow, flow_of
from normopt.graph.reads import is_trusted, is_users

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_ANY_CHILD = {"children", "named_children", "_modules", "getattr", "vars", "__dict__"}
_ANY_MODULE = {"modules", "named_modules", "get_submodule"}


@dataclass(frozen=True)
class Mentions:
    called: frozenset[str] = frozenset()  # as in `x.name(...)`
    other: frozenset[str] = frozenset()  # attributes, globals and strings
    strings: frozenset[str] = frozenset()
    classes: frozenset[tuple[str, str]] = frozenset()  # `isinstance` or `type`, with the names used beside it
    variables: frozenset[str] = frozenset()  # the local ones that a running frame may still use
    near_writes: frozenset[str] = frozenset()  # see `Flow.near_writes`
    branches: bool = False  # whether a whole function among this code has a test or a loop

    def __or__(self, more: "Mentions") -> "Mentions":
        return Mentions(*(getattr(self, field.name) | getattr(more, field.name) for field in fields(self)))

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return self.called | self.other


def _mentions(code: Iterable[dis.Instruction]) -> Mentions:
    called, other, strings, tests, nested = set(), set(), set(), set(), Mentions()
    steps = list(code)
    for before, step in zip(steps[:1] + steps, steps, strict=False):
        if (before.argval, step.argval) == ("sys", "modules"):  # which are no model's
            continue
        if step.opname in ("LOAD_METHOD", "LOAD_SUPER_METHOD"):
            called.add(step.argval)
        elif isinstance(step.argval, CodeType):
            nested |= _whole(flow_of(step.argval))
        elif step.opname in ("LOAD_ATTR", "LOAD_SUPER_ATTR", "LOAD_GLOBAL", "STORE_ATTR"):
            other.add(step.argval)
            tests |= {step.argval} & {"isinstance", "type"} if step.opname == "LOAD_GLOBAL" else set()
        elif type(step.argval) is str and step.opname == "LOAD_CONST" and step.argval.isidentifier():
            strings.add(step.argval)
    classes = frozenset(itertools.product(tests, other))
    return Mentions(frozenset(called), frozenset(other | strings), frozenset(strings), classes) | nested


def _at(flow: Flow, places: Collection[int]) -> Mentions:
    return _mentions(flow.steps[n] for n in sorted(places)) | Mentions(near_writes=frozenset(flow.near_writes(places)))


@functools.lru_cache(maxsize=4096)
def in_function(function: FunctionType) -> Mentions:
    """What one function names itself, or in the functions that it closes over."""
    inner = inspect.unwrap(function)
    inner = inner if isinstance(inner, FunctionType) else function
    flows = [Flow(f.__code__) for f in (inner, *_closed_over(inner))]
    return functools.reduce(operator.or_, map(_whole, flows))


def _whole(flow: Flow) -> Mentions:
    places = range(len(flow.steps))
    return _at(flow, places) | Mentions(branches=flow.branches(places))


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


def _helpers(mentions: Mentions, scope: dict[str, Any]) -> list[FunctionType]:
    """The functions in `scope` that are named, and those in the user's own Python modules, as in `utils.run(...)`."""
    found = [scope.get(name) for name in mentions.other]
    seen: set[ModuleType] = set()
    for x in found:
        if isinstance(x, ModuleType) and x not in seen and is_users(vars(x).get("__file__")):
            seen.add(x)
            found += map(vars(x).get, mentions.names) if not is_trusted(vars(x)) else ()
    return [x for x in found if isinstance(x, FunctionType)]


def followed(kind: type, found: Mentions, scope: dict[str, Any] | None = None) -> Mentions:
    """With what the methods of `kind`, and the functions in `scope`, that are named there go on to name."""
    seen: set[FunctionType] = set()
    pending = [(found, scope or {})]
    while pending:
        mentions, scope = pending.pop()
        helpers = _helpers(mentions, scope)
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


def chooses(module: nn.Module, mentions: Mentions) -> bool:
    """Whether this code of `module` has a test, or could pick one of its layers."""
    return mentions.branches or any(within_reach(module, mentions).values())


def _held(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    yield from module.named_children()
    for name, attribute in vars(module).items():
        if type(attribute) in (list, tuple):
            yield from ((name, item) for item in attribute if isinstance(item, nn.Module))


def at_stake(module: nn.Module, frame: FrameType, decides: bool, is_caught: bool) -> Mentions | None:
    """What the code names that a decision in a running frame can affect. None if it only decides whether to raise.

    `is_caught` says that a caller may catch what it raises.
    """
    flow = flow_of(frame.f_code)
    if (affected := flow.affected(flow.place(frame.f_lasti), decides, is_caught)) is None:
        return None
    places, rest = affected
    tensors = {name for name, value in frame.f_locals.items() if isinstance(value, Tensor)}
    others = set(frame.f_locals) - tensors
    # A flag, a key or an index can choose in any way, as in `items.pop(k)`. A tensor needs a test that shows.
    leaves_flag = any(target & others or not sources & tensors for target, sources in flow.passed_on(places, rest))
    if leaves_flag or chooses(module, followed(type(module), _in_frame(frame, rest), frame.f_globals)):
        places |= rest
    return _in_frame(frame, places)


def _in_frame(frame: FrameType, places: Collection[int]) -> Mentions:
    """What these places name, and the functions that their variables hold, as after a nested `def`."""
    flow = flow_of(frame.f_code)
    variables = frozenset(flow.variables(places))
    held = [x for x in map(frame.f_locals.get, variables) if isinstance(x, FunctionType)]
    inner = [in_function(f) for f in held if not str(f.__module__).startswith(("torch.", "normopt."))]
    return functools.reduce(operator.or_, inner, _at(flow, places) | Mentions(variables=variables))


def through_variables(module: nn.Module, frame: FrameType, mentions: Mentions) -> Mentions:
    """The inner modules that these local variables already hold, as after `for layer in self.layers`."""
    values = [x for name, x in frame.f_locals.items() if name in mentions.variables]
    held = [item for x in values for item in (x if type(x) in (list, tuple) else [x])]
    owners = {id(x.__self__ if isinstance(x, MethodType) else x) for x in held}
    paths = [path for path, inner in module.named_modules() if id(inner) in owners]
    return Mentions(other=frozenset(name for path in paths if path for name in path.split(".")))

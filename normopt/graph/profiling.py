"""See which Python code runs during a call, and for which module."""

import collections
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Self

from torch import nn

from normopt.graph.purity import may_vary
from normopt.graph.reads import BOOKKEEPING, Reader, TooMuch, is_trusted, is_users, names_in
from normopt.graph.watch import Watch

_KEEP_TO_THEMSELVES = ("torch", "normopt", "logging", "warnings", "_py_warnings", "importlib")
CHANGES = "changes"  # how the reason starts for code with an effect
_GET_VARIABLE = type(os.environ).__getitem__.__code__


def variable_read(frame: FrameType) -> list[str]:
    """The name of the environment variable that this frame looks up, if it does."""
    return ["environ", str(frame.f_locals["key"])] if frame.f_code is _GET_VARIABLE else []


class profiled:
    """Within this, Python calls the listener as each function starts and ends."""

    def __init__(self, listener: Callable[..., None] | None) -> None:
        self._listener = listener

    def __enter__(self) -> None:
        self._before: Any = sys.getprofile()
        sys.setprofile(self._listener)

    def __exit__(self, *_: Any) -> None:
        self._before.enable() if hasattr(self._before, "enable") else sys.setprofile(self._before)  # cProfile's


@dataclass(eq=False)
class Ran:
    """The code that ran within a module's calls, but not within its children's."""

    codes: dict[CodeType, dict[str, Any]] = field(default_factory=dict)  # with the globals of each
    names: set[str] = field(default_factory=set)  # that it computed
    impure: str | None = None  # a function that it called, which may give something new each time

    def foreign(self) -> list[CodeType]:
        """The code that is not torch's own."""
        return [code for code, scope in self.codes.items() if not str(scope.get("__name__")).startswith("torch.")]

    def settings(self) -> set[tuple[int, str]]:
        """The globals of the user's own code through which one module could tell another what to do."""
        own = [(code, scope) for code, scope in self.codes.items() if is_users(code.co_filename)]
        named = ((scope, name) for code, scope in own for name in names_in(code) & scope.keys())
        return {(id(scope), name) for scope, name in named if not _is_library_or_function(scope[name])}

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def _is_library_or_function(x: Any) -> bool:
    home = sys.modules.get(x.__module__) if isinstance(x, type) else x
    return isinstance(x, FunctionType) or (isinstance(home, ModuleType) and not is_users(vars(home).get("__file__")))


def code_by_module(
    model: nn.Module, run: Callable[[], Any], earlier: dict[nn.Module, Ran] | None = None
) -> dict[nn.Module, Ran]:
    modules = {id(module): module for module in model.modules()}
    found: dict[nn.Module, Ran] = collections.defaultdict(Ran, earlier or {})
    stack: list[tuple[FrameType | None, Ran]] = [(None, found[model])]

    def listen(frame: FrameType, event: str, function: Any) -> None:
        code, (entered, ran) = frame.f_code, stack[-1]
        if event == "return" and frame is entered:
            stack.pop()
        elif event == "call":
            if code.co_name in ("_call_impl", "forward") and code.co_argcount:
                module = modules.get(id(frame.f_locals.get(code.co_varnames[0])))
                stack.extend([(frame, ran := found[module])] if module is not None else ())
            if code not in ran.codes and not is_trusted(frame.f_globals):
                ran.codes[code] = frame.f_globals
            ran.names.update(variable_read(frame))
        elif event == "c_call" and not ran.impure and _gives_news(frame, function):
            ran.impure = function.__name__

    with profiled(listen):
        run()
    return dict(found)


def _gives_news(frame: FrameType | None, function: Any) -> bool:
    """Whether the model's code may get something new from this C function each time, as from `time.time`."""
    while frame is not None:
        if str(frame.f_globals.get("__name__")).partition(".")[0] in _KEEP_TO_THEMSELVES:
            return False
        if not is_trusted(frame.f_globals):
            return may_vary(function)
        frame = frame.f_back
    return False


def beyond_guards(ran: dict[nn.Module, Ran], run: Callable[[], Any]) -> dict[nn.Module, str]:
    """The modules whose code reads what no guard could check, or has an effect that a rewrite would drop; and how."""

    def read(module: nn.Module) -> Reader:
        reader = Reader(Watch(), own=ran, follows_calls=True)
        reader.add_codes(ran[module].codes, {"forward", *ran[module].names})
        reader.read(type(module))
        for name in vars(module).keys() & reader.names - BOOKKEEPING:
            reader.read(vars(module)[name], name)
        return reader

    found, before = {}, {}
    for module in (module for module, own in ran.items() if own.foreign()):
        try:
            before[module] = (reader := read(module)).shared
            if impure := ran[module].impure:
                found[module] = f"calls {impure}(), which may give something new each time"
            elif opaque := reader.opaque():
                found[module] = f"uses {opaque}"
        except (TooMuch, RecursionError):
            found[module] = "can reach too much Python data to watch"
    run()
    for module in before.keys() - found.keys():
        after = read(module).shared
        if changed := [name for (space, name), x in before[module].items() if after.get((space, name)) != x]:
            found[module] = f"{CHANGES} `{changed[0]}` as it runs"
    return found

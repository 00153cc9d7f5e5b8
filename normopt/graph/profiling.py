"""See which Python code runs during a call, and for which module."""

import collections
import io
import os
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, Self

from torch import nn

from normopt.graph.reads import is_trusted

# The modules whose C functions have no effect but on their arguments, and the few of those that have one.
_PURE = {
    "builtins", "torch", "math", "itertools", "_operator", "_functools", "collections", "_collections", "_abc", "re",
    "_contextvars", "_weakref", "_warnings", "sys", "numpy", "_struct", "_bisect", "_heapq", "_typing",
}  # fmt: skip
_IMPURE = {"print", "input", "open", "breakpoint"}
_GET_VARIABLE = type(os.environ).__getitem__.__code__


def is_pure(function: Any) -> bool:
    owner = getattr(function, "__self__", None)
    if isinstance(owner, random.Random | io.IOBase):
        return False
    if owner is None or isinstance(owner, ModuleType):
        home = function.__module__ or getattr(owner, "__name__", "builtins")
    else:  # the class of C that it is a method of
        kinds = (owner if isinstance(owner, type) else type(owner)).__mro__
        members = ((kind, vars(kind).get(function.__name__)) for kind in kinds)
        home = next((kind for kind, x in members if x and not isinstance(x, FunctionType)), type).__module__
    return home.partition(".")[0] in _PURE and function.__name__ not in _IMPURE and "random" not in home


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

    def __deepcopy__(self, memo: Any) -> Self:
        return self


def code_by_module(model: nn.Module, run: Callable[[], Any]) -> dict[nn.Module, Ran]:
    modules = {id(module): module for module in model.modules()}
    found: dict[nn.Module, Ran] = collections.defaultdict(Ran)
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
        elif event == "c_call" and code in ran.codes and function.__name__ not in ("print", "write", "flush"):
            ran.impure = ran.impure or (None if is_pure(function) else function.__name__)

    with profiled(listen):
        run()
    return dict(found)

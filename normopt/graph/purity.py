"""Which C functions have an effect, or may give something new each time."""

import functools
import io
import random
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

from normopt.graph.bytecode import instructions, start

# The modules whose C functions have no effect but on their arguments, and the few of those that have one.
_PURE = {
    "builtins", "torch", "math", "itertools", "_operator", "_functools", "collections", "_collections", "_abc", "re",
    "_contextvars", "_weakref", "_warnings", "sys", "numpy", "_struct", "_bisect", "_heapq", "_typing",
}  # fmt: skip
_IMPURE = {"print", "input", "open", "breakpoint"}
_ONLY_EFFECTS = {"print", "write", "flush", "acquire", "release", "__enter__", "__exit__"}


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


def may_vary(function: Any) -> bool:
    """Whether this is a C function such as `time.time`."""
    is_c = issubclass(type(function), BuiltinFunctionType)
    return is_c and function.__name__ not in _ONLY_EFFECTS and not is_pure(function)


@functools.lru_cache(maxsize=8192)
def passed_on(code: CodeType) -> frozenset[str]:
    """The names that it loads but does not call itself, as `time` in `partial(time.time)`.

    A profiler does not see the calls that C code, such as `partial` or `map`, makes of a C function.
    """
    steps = instructions(code)
    calls = {start(step) for step in steps if step.opname.startswith("CALL") and start(step)[1] is not None}
    loads = {"LOAD_ATTR", "LOAD_GLOBAL", "LOAD_DEREF", *["LOAD_CONST"] * ("methodcaller" in code.co_names)}
    loaded = (step.argval for step in steps if step.opname in loads and start(step) not in calls)
    inner = [passed_on(x) for x in code.co_consts if isinstance(x, CodeType)]
    return frozenset(name for name in loaded if type(name) is str).union(*inner)

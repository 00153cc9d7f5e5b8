"""What a module's Python code could do on a path that no recording took."""

import dis
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType, FunctionType
from typing import Any

from torch import nn

_REFLECTION = {
    "modules", "named_modules", "children", "named_children", "_modules", "get_submodule", "get_parameter",
    "parameters", "named_parameters", "state_dict", "getattr", "vars", "__dict__",
}  # fmt: skip


def methods(module: nn.Module) -> dict[str, FunctionType]:
    """The methods that the module's class adds to, or overrides in, torch's own classes."""
    found: dict[str, FunctionType] = {}
    for cls in reversed(type(module).__mro__):
        if not cls.__module__.startswith("torch.nn."):
            found |= {name: f for name, f in vars(cls).items() if isinstance(f, FunctionType) and name != "__init__"}
    return found


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


@functools.lru_cache(maxsize=1024)
def names_used(function: FunctionType) -> tuple[frozenset[str], frozenset[str]]:
    """The attribute names that a function calls (`x.name(...)`), and the names it uses in any other way."""
    called, other = set(), set()
    for instruction in _instructions(inspect.unwrap(function).__code__):
        # Python 3.12 merged LOAD_METHOD into LOAD_ATTR, as the low bit of its argument.
        flagged = sys.version_info >= (3, 12) and instruction.opname == "LOAD_ATTR" and (instruction.arg or 0) & 1
        if instruction.opname == "LOAD_METHOD" or flagged:
            called.add(instruction.argval)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_GLOBAL"):
            other.add(instruction.argval)
    return frozenset(called), frozenset(other)


def sealed_children(module: nn.Module) -> set[nn.Module]:
    """The children that the module's code only ever calls, so that it cannot see their insides on any path."""
    called: set[str] = set()
    other: set[str] = set()
    for cls in type(module).__mro__[: type(module).__mro__.index(nn.Module)]:
        for name, function in vars(cls).items():
            function = function.fget if isinstance(function, property) else function
            if isinstance(function, FunctionType) and name != "__init__" and not name.endswith("state_dict"):
                called |= names_used(function)[0]
                other |= names_used(function)[1]
    if (called | other) & _REFLECTION:
        return set()
    return {child for name, child in module.named_children() if name in called and name not in other}


def entry_methods(module: nn.Module) -> list[str]:
    """The public methods besides `forward` that run the module's layers, such as timm's `forward_features`."""
    defined = methods(module)
    running = {name for name, _ in module.named_children()}
    while True:
        more = {name for name, f in defined.items() if names_used(f)[0] & running or name.startswith("forward")}
        if more <= running:
            return [name for name in defined if name in running and name != "forward" and not name.startswith("_")]
        running |= more


def caller() -> FrameType:
    """The innermost Python frame that belongs to the model, not to torch or to the recorder."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", "normopt.graph.")):
        frame = frame.f_back
    return frame


def line_of(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


class WatchedSize(int):
    """A tensor's size that reports being compared with a threshold, as in `if x.shape[-1] > 256`.

    Recording at a few shapes cannot be trusted to land on both sides of one. Comparisons with 0 and 1 are
    left alone: they are padding arithmetic and batch checks, which the recorded shapes do cover.
    """

    report: Callable[[], None]

    def __new__(cls, size: int, report: Callable[[], None]) -> "WatchedSize":
        self = super().__new__(cls, size)
        self.report = report
        return self

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return int, (int(self),)


def _watch(name: str, comparison: bool) -> None:
    def method(self: WatchedSize, other: Any) -> Any:
        result = getattr(int, name)(self, other)
        if comparison and isinstance(other, int | float) and other > 1:
            self.report()
        return WatchedSize(result, self.report) if type(result) is int else result

    setattr(WatchedSize, name, method)


for _name in ("lt", "le", "gt", "ge", "add", "radd", "sub", "rsub", "mul", "rmul", "floordiv"):
    _watch(f"__{_name}__", comparison=len(_name) == 2)

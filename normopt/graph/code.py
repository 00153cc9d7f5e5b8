"""What a module's Python code could do on a path that no recording took."""

import dis
import functools
import inspect
import itertools
import os
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType

from torch import nn

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_REFLECTION = {
    "modules", "named_modules", "children", "named_children", "_modules", "get_submodule", "get_parameter",
    "parameters", "named_parameters", "state_dict", "getattr", "vars", "__dict__",
}  # fmt: skip


def is_library(name: str) -> bool:
    """Whether the Python module of this name is torch's, timm's, torchvision's or normopt's."""
    return name.startswith(("torch.", "timm.", "torchvision.", "normopt."))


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


@functools.lru_cache(maxsize=1024)
def names_set(function: FunctionType) -> frozenset[str]:
    """The attribute names that a function assigns to."""
    return frozenset(i.argval for i in _instructions(inspect.unwrap(function).__code__) if i.opname == "STORE_ATTR")


def own_methods(module: nn.Module) -> dict[str, FunctionType]:
    """The `methods` that come from no library."""
    return {name: method for name, method in methods(module).items() if not is_library(method.__module__ or "")}


def switches_gradients(module: nn.Module) -> bool:
    """Whether `forward` changes the gradient mode or calls an autograd function, which no recording shows."""
    names = set.union(*names_reached(module, "forward"))
    return bool(names & {"no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "apply"})


def names_reached(module: nn.Module, method: str) -> tuple[set[str], set[str]]:
    """`names_used` by a method and by the methods that it calls, other than `forward`."""
    defined = methods(module)
    called: set[str] = set()
    other: set[str] = set()
    pending = [method] if method in defined else []
    while pending:
        more_called, more_other = names_used(defined[pending.pop()])
        pending += [name for name in more_called - called if name in defined and name != "forward"]
        called |= more_called
        other |= more_other
    return called, other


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


def _computes(method: FunctionType) -> bool:
    """Whether a user's method takes an argument and returns something other than weights, unlike a setter."""
    function = inspect.unwrap(method)
    if is_library(method.__module__ or "") or function.__code__.co_argcount < 2 or names_used(method)[0] & _REFLECTION:
        return False
    steps = list(dis.get_instructions(function))
    returned = [before for before, step in itertools.pairwise(steps) if step.opname == "RETURN_VALUE"]
    return any(step.opname != "LOAD_CONST" and step.argval != "self" for step in returned)


def entry_methods(module: nn.Module) -> list[str]:
    """The public methods besides `forward` that run the module's layers, such as timm's `forward_features`."""
    defined = methods(module)
    running = {name for name, _ in module.named_children()}
    containers = {name for name, child in module.named_children() if isinstance(child, _CONTAINERS)}
    running |= {name for name, f in defined.items() if names_used(f)[1] & containers and _computes(f)}
    while True:
        more = {name for name, f in defined.items() if names_used(f)[0] & running or name.startswith("forward")}
        if more <= running:
            return [name for name in defined if name in running and name != "forward" and not name.startswith("_")]
        running |= more


def caller() -> FrameType:
    """The innermost Python frame that belongs to the model, not to torch or to the interceptor."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", "normopt.graph.")):
        frame = frame.f_back
    return frame


def line_of(frame: FrameType) -> str:
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def _is_conditional(instruction: dis.Instruction) -> bool:
    return "JUMP" in instruction.opname and "_IF_" in instruction.opname


def decides(module: nn.Module) -> bool:
    """Whether code of the module's own, not a library's, has an `if` in it."""
    own = [f for f in methods(module).values() if not is_library(f.__module__ or "")]
    return any(_is_conditional(i) for f in own for i in _instructions(inspect.unwrap(f).__code__))


def _ahead(frame: FrameType) -> Iterator[dis.Instruction]:
    """The instructions from the running one to the end of its statement, on the path that takes no jump."""
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset >= frame.f_lasti:
            yield instruction
            if instruction.opname.startswith(("STORE_", "RETURN", "POP_TOP", "JUMP_FORWARD", "JUMP_BACKWARD", "RAISE")):
                return


def only_guards(frame: FrameType) -> bool:
    """Whether the running test is that of an `assert`, or of an `if` that just raises."""
    return any(instruction.opname == "RAISE_VARARGS" for instruction in _ahead(frame))


def in_condition(frame: FrameType) -> bool:
    """Whether the running expression is part of a test that chooses between two paths."""
    return any(map(_is_conditional, _ahead(frame))) and not only_guards(frame)

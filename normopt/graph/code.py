"""What a module's class has by way of methods, and where its code is running."""

import inspect
import itertools
import os
import sys
from types import FrameType, FunctionType

from torch import nn

from normopt.graph import reach
from normopt.graph.bytecode import instructions

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_NO_METHODS = ("__init__", "__annotate_func__")  # Python 3.14 makes the second of a class's annotations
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
            found |= {name: f for name, f in vars(cls).items() if isinstance(f, FunctionType)}
    return {name: f for name, f in found.items() if name not in _NO_METHODS}


def names_used(function: FunctionType) -> tuple[frozenset[str], frozenset[str]]:
    """The attribute names that a function calls (`x.name(...)`), and the names it uses in any other way."""
    return reach.in_function(function).called, reach.in_function(function).other


def own_methods(module: nn.Module) -> dict[str, FunctionType]:
    """The `methods` that come from no library."""
    return {name: method for name, method in methods(module).items() if not is_library(method.__module__ or "")}


def switches_gradients(module: nn.Module) -> bool:
    """Whether `forward` changes the gradient mode or calls an autograd function, which no recording shows."""
    names = reach.from_methods(type(module), "forward").names
    return bool(names & {"no_grad", "enable_grad", "set_grad_enabled", "inference_mode", "apply"})


def answers(method: FunctionType) -> bool:
    """Whether it takes an argument and returns something, unlike a setter."""
    steps = instructions((function := inspect.unwrap(method)).__code__)
    returned = [before for before, step in itertools.pairwise(steps) if step.opname == "RETURN_VALUE"]
    return function.__code__.co_argcount > 1 and any(x.opname != "LOAD_CONST" and x.argval != "self" for x in returned)


def _computes(method: FunctionType) -> bool:
    """Whether a user's method answers with something other than weights."""
    return not is_library(method.__module__ or "") and not names_used(method)[0] & _REFLECTION and answers(method)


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

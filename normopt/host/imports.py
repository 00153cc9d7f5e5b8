"""Import torchvision and timm without Dynamo, which is more than half of their time, and which loading never needs.

Each imports it for something small. Here each gets a form of that which waits until Dynamo is needed. If a
library comes to need more, Dynamo is imported as usual.
"""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from types import FunctionType, ModuleType
from typing import Any

_DYNAMO, _UTILS = "torch._dynamo", "torch._dynamo.utils"


def _is_compile_supported(device_type: str) -> Any:
    from torch._dynamo.utils import is_compile_supported

    return is_compile_supported(device_type)


class _Utils(ModuleType):
    """Stands in for Dynamo's `utils` in one line of torchvision's, and is withdrawn at the next import or lookup."""

    def find_spec(self, name: str, *_: Any) -> None:
        self.withdraw()
        if name == "torchvision.ops.roi_align" and _DYNAMO not in sys.modules:
            sys.modules[_UTILS] = self

    def withdraw(self) -> None:
        if sys.modules.get(_UTILS) is self:
            del sys.modules[_UTILS]

    def __getattr__(self, name: str) -> Any:
        if sys.modules.get(_UTILS) is not self or name.startswith("__"):
            raise AttributeError(name)
        self.withdraw()
        is_known = name == "is_compile_supported"
        return _is_compile_supported if is_known else getattr(importlib.import_module(_UTILS), name)


class _Disallowance:
    """A call of `disallow_in_graph`, which is made as soon as Dynamo has been imported."""

    def __init__(self, operator: Any) -> None:
        self.operator = operator

    def find_spec(self, name: str, path: Any, *_: Any) -> Any:
        if name != _DYNAMO:
            return None
        spec: Any = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module
        spec.loader.exec_module = lambda dynamo: (execute(dynamo), dynamo.disallow_in_graph(self.operator))
        return spec


class _Dynamo:
    """Stands in for `torch._dynamo` in one line of torch's `varlen` attention, which timm imports."""

    def __getattr__(self, name: str) -> Any:
        if name != "disallow_in_graph" or _DYNAMO in sys.modules or _Disallowance in map(type, sys.meta_path):
            return getattr(importlib.import_module(_DYNAMO), name)

        def disallow_later(operator: Any) -> Any:
            sys.meta_path.insert(0, _Disallowance(operator))
            return operator

        return disallow_later


@contextlib.contextmanager
def deferring_dynamo() -> Iterator[None]:
    import torch

    utils, disable = _Utils(_UTILS), torch.compiler.disable
    if _DYNAMO in sys.modules or disable.__module__ == __name__:  # or another thread is here
        yield
        return

    def lazily(*args: Any, **options: Any) -> Any:
        """timm decorates a few methods. torch's optimisers use this lazy form of the decorator."""
        is_timms = len(args) == 1 and not options and str(getattr(args[0], "__module__", "")).startswith("timm.")
        is_function = is_timms and isinstance(args[0], FunctionType)
        return torch._disable_dynamo(*args) if is_function else disable(*args, **options)

    sys.meta_path.insert(0, utils)
    torch.compiler.disable, vars(torch)["_dynamo"] = lazily, _Dynamo()
    try:
        yield
    finally:
        torch.compiler.disable = disable
        if isinstance(vars(torch)["_dynamo"], _Dynamo):
            del vars(torch)["_dynamo"]
        sys.meta_path.remove(utils)
        utils.withdraw()

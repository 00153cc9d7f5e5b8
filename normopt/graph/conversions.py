"""`len(x)`, `int(size)`, `float(size)` and `math.sqrt(size)` that leave a size open.

Python insists that these return plain numbers, so a tracer can only freeze them. While a model is captured, the
modules whose code was seen to call them get versions of their own, as torch.fx does for `len`.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any

import torch
from torch import Tensor

Scope = dict[str, Any]  # a module's globals
NAMES = frozenset({"len", "int", "float", "math"})


def _len(x: Any) -> Any:
    return x.shape[0] if isinstance(x, Tensor) and x.dim() else len(x)


def _type_like(kind: type, convert: Callable[[Any], Any], is_open: Callable[[Any], bool]) -> type:
    class Like(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return convert(args[0]) if len(args) == 1 and is_open(args[0]) else kind(*args, **kwargs)

        def __instancecheck__(cls, x: Any) -> bool:
            return isinstance(x, kind)

        def __eq__(cls, other: object) -> bool:
            return other is kind or other is cls

        def __hash__(cls) -> int:
            return hash(kind)

    return Like(kind.__name__, (kind,), {})


def _int(x: Any) -> Any:
    return x.long() if isinstance(x, Tensor) else x if isinstance(x, torch.SymInt) else math.trunc(torch.sym_float(x))


def _float(x: Any) -> Any:
    return x.double() if isinstance(x, Tensor) else torch.sym_float(x)


def _extreme(plain: Callable[..., Any], of_two: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """Python's `max` and `min` would ask which size is the larger, and hold only where the answer stays."""

    def function(*args: Any, **keywords: Any) -> Any:
        items = args[0] if len(args) == 1 and isinstance(args[0], list | tuple) else args
        if keywords or len(items) < 2 or not all(type(x) in (int, torch.SymInt) for x in items):
            return plain(*args, **keywords)
        return functools.reduce(of_two, items)

    return function


class _Math:
    def __init__(self, is_open: Callable[[Any], bool]) -> None:
        self._is_open = is_open

    def __getattr__(self, name: str) -> Any:
        plain = getattr(math, name)

        def function(x: Any) -> Any:
            if not self._is_open(x):
                return plain(x)
            if isinstance(x, Tensor):
                return x.double().sqrt() if name == "sqrt" else getattr(x.double(), name)().long()
            return torch.sym_float(x) ** 0.5 if name == "sqrt" else plain(x)

        return function if name in ("sqrt", "ceil", "floor") else plain


@contextlib.contextmanager
def open_conversions(
    scopes: Iterable[Scope],
    is_open: Callable[[Any], bool] = lambda x: isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool),
    names: Set[str] = NAMES,
) -> Iterator[None]:
    own = {"len": _len, "int": _type_like(int, _int, is_open), "float": _type_like(float, _float, is_open)}
    own |= {"max": _extreme(max, torch.sym_max), "min": _extreme(min, torch.sym_min)}
    with contextlib.ExitStack() as stack:
        for scope in scopes:
            for name in own.keys() & names - scope.keys():
                scope[name] = own[name]
                stack.callback(scope.pop, name, None)
            if "math" in names and scope.get("math") is math:
                scope["math"] = _Math(is_open)
                stack.callback(scope.update, math=math)
        yield

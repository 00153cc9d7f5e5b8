"""Let `isinstance(size, int)` hold in a traced model's own code, which could otherwise take a path of its own."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from normopt.graph.places import is_model_code

_PLAIN: dict[Any, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}
_tracing: list[int] = []  # the threads
_lock = threading.Lock()


def _attribute(number: Any, name: str) -> Any:
    """`isinstance` asks for `__class__` where the type is not the one that it wants."""
    if name == "__class__" and threading.get_ident() in _tracing:
        frame: Any = sys._getframe(1)
        if is_model_code(frame.f_back if frame.f_globals.get("__name__") == "abc" else frame):
            return _PLAIN.get(type(number), type(number))
    return object.__getattribute__(number, name)


@contextlib.contextmanager
def as_plain_numbers() -> Iterator[None]:
    with _lock:
        _tracing.append(threading.get_ident())
        for kind in _PLAIN:
            kind.__getattribute__ = _attribute
    try:
        yield
    finally:
        with _lock:
            _tracing.remove(threading.get_ident())
            for kind in () if _tracing else _PLAIN:
                del kind.__getattribute__

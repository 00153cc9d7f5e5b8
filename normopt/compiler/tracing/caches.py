"""Let a call with an open size miss a `functools.lru_cache`, whose key would fix that size. einops has such a cache."""

import contextlib
import contextvars
import functools
import inspect
import itertools
from collections.abc import Iterator
from types import FrameType
from typing import Any

from normopt.graph.bytecode import instructions, start

_CACHE = type(functools.lru_cache(print))
_missed: contextvars.ContextVar[set[Any]] = contextvars.ContextVar("missed")
_hashes = itertools.count(1 << 50)  # no size has these


@contextlib.contextmanager
def missing_caches() -> Iterator[None]:
    """They are emptied afterwards, since what a trace leaves in one holds no values."""
    token = _missed.set(caches := set[Any]())
    try:
        yield
    finally:
        _missed.reset(token)
        for cache in caches:
            cache.cache_clear()


def hash_to_miss(frame: FrameType) -> int | None:
    """For a size that this frame is hashing, if it does so by calling a cached function."""
    callee, caches = _callee(frame), _missed.get(None)
    callee = callee.__func__ if type(callee) in (staticmethod, classmethod) else callee
    if type(callee) is not _CACHE or caches is None:
        return None
    caches.add(callee)
    return next(_hashes)


def _callee(frame: FrameType) -> Any:
    """What the frame is calling, if that is a name or its attributes."""
    *earlier, call = [x for x in instructions(frame.f_code) if x.offset <= frame.f_lasti]
    if "CALL" not in call.opname or start(call)[1] is None:
        return None
    found = None
    for x in earlier:
        if start(x) != start(call):
            continue
        if x.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            found = inspect.getattr_static(found, x.argval, None)
        elif x.opname in ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST"):
            found = (frame.f_globals if x.opname == "LOAD_GLOBAL" else frame.f_locals).get(x.argval)
        elif x.positions != call.positions and x.opname != "PUSH_NULL":
            found = None
    return found

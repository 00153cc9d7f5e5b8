"""When garbage is collected, and when its memory goes back to the system."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator

_NEVER = 1 << 30


@contextlib.contextmanager
def without_full_collections() -> Iterator[None]:
    """Each walks all of torch, in 0.1 to 0.2 s, and a large import starts several. Young cycles are still freed."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        if old != _NEVER:  # else an outer call, or another thread's, puts it back
            gc.set_threshold(*gc.get_threshold()[:2], old)


def trim_heap() -> None:
    """glibc keeps what tensors of up to 32 MB have freed, and a larger one cannot use that."""
    with contextlib.suppress(AttributeError, TypeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)

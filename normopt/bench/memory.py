"""How far a call makes the process's resident memory rise."""

import gc
import re
from collections.abc import Callable
from pathlib import Path

from normopt import ops
from normopt.host.garbage import trim_heap


def peak_bytes(call: Callable[[], object]) -> int | None:
    """Above what the process holds before the call. None where the system does not tell, which is off Linux."""
    gc.collect()
    ops.release_memory()
    trim_heap()  # or the call could reuse what earlier ones have freed
    try:
        Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
        before = _high_water_mark()
    except OSError:
        call()
        return None
    call()
    return _high_water_mark() - before


def _high_water_mark() -> int:
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

"""Lends torch's OpenMP threads to the CPU kernels, and keeps them usable across a fork.

After an operator, torch's threads spin for some milliseconds, on the very cores that the kernels' own would need.

A fork's child inherits OpenMP's list of threads but not the threads, and its first parallel operator waits for them
forever. So they are ended before each fork, and OpenMP starts new ones on either side when it needs them.
"""

import ctypes
import os
from pathlib import Path
from types import ModuleType

import torch

# In the order of `borrow_threads`.
_NAMES = ("GOMP_parallel_start", "GOMP_parallel_end", "omp_get_max_threads", "omp_get_thread_num", "omp_get_num_procs")
_PAUSE_SOFT = 1
_FORKED_WITHOUT_EXEC = 0x40  # among the flags in /proc/self/stat


def lend(build: ModuleType) -> None:
    """Has that build run on torch's threads where it can. It has its own for the rest."""
    if build not in _borrowers:
        _borrowers.append(build)
        _offer(build)


def _offer(build: ModuleType) -> None:
    if _sound_in == os.getpid() and all(hasattr(_torch, name) for name in _NAMES):
        build.borrow_threads(*(ctypes.cast(getattr(_torch, name), ctypes.c_void_p).value for name in _NAMES))


def _may_have_inherited_torch() -> bool:
    """Whether torch may have started threads before a fork that this module was not there to see."""
    own, parent = Path("/proc/self"), Path(f"/proc/{os.getppid()}")
    try:
        flags = int((own / "stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return False
    if not flags & _FORKED_WITHOUT_EXEC:
        return False
    try:
        adopted = (own / "auxv").read_bytes() != (parent / "auxv").read_bytes()  # a fork copies it
        return adopted or b"libtorch_cpu" in (parent / "maps").read_bytes()
    except OSError:
        return True


def _before_fork() -> None:
    global _ended
    # Ending threads that are already gone would hang too. OpenMP has had this function since version 5.
    can_end = _sound_in == os.getpid() and hasattr(_torch, "omp_pause_resource_all")
    _ended = can_end and _torch.omp_pause_resource_all(_PAUSE_SOFT) == 0


def _in_child() -> None:
    global _sound_in
    _sound_in = os.getpid() if _ended else None
    for build in _borrowers:  # each stops borrowing at a fork
        _offer(build)


_torch = ctypes.CDLL(torch._C.__file__)  # finds symbols in the libraries that it links to, whatever those are called
_borrowers: list[ModuleType] = []
_sound_in = None if _may_have_inherited_torch() else os.getpid()  # the process in which OpenMP's threads are there
_ended = False
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_child)

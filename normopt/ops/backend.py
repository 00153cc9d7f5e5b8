"""The one place that chooses between a kernel and the reference."""

import os
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

import normopt.kernels
from normopt.kernels import Unsupported
from normopt.ops.native.guards import observer

T = TypeVar("T")

BACKENDS = ("auto", "native", "reference", "triton")


class BackendError(RuntimeError):
    """The backend forced by `use_backend` is missing, or cannot serve a call."""


@dataclass(frozen=True)
class NativeStatus:
    available: bool
    instruction_set: str | None  # "avx512", "avx2" or "portable"
    threaded: bool  # False if the compiler had no OpenMP
    reason: str | None  # why they are not available


def _load_default() -> tuple[ModuleType | None, str | None]:
    asked = os.environ.get("NORMOPT_INSTRUCTION_SET") or None
    try:
        return normopt.kernels.load(asked), None
    except ImportError as error:
        if asked:
            warnings.warn(f"NORMOPT_INSTRUCTION_SET: {error}. Using plain PyTorch.", stacklevel=1)
        return None, str(error)


_default_kernels, _why_missing = _load_default()


class _Choice(threading.local):
    def __init__(self) -> None:
        self.kernels = _default_kernels  # None chooses the reference
        self.forced = False


_choice = _Choice()


def native_status() -> NativeStatus:
    """Which CPU kernels the native backend runs on this thread, or why there are none."""
    kernels = _choice.kernels or _default_kernels
    if kernels is None:
        return NativeStatus(available=False, instruction_set=None, threaded=False, reason=_why_missing)
    return NativeStatus(available=True, instruction_set=kernels.INSTRUCTION_SET, threaded=kernels.THREADED, reason=None)


@contextmanager
def use_backend(name: str, *, instruction_set: str | None = None) -> Iterator[None]:
    """Forces a backend on this thread: "native" raises `BackendError` where "auto" would use the "reference".

    `instruction_set` picks one build of the native kernels in place of the fastest.
    """
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
    if name == "triton":
        raise BackendError('this version of normopt has no Triton kernels; use "native" or "reference"')
    kernels = None if name == "reference" else _default_kernels
    if instruction_set is not None:
        if name == "reference":
            raise ValueError("the reference backend has no instruction set to choose")
        try:
            kernels = normopt.kernels.load(instruction_set)
        except ImportError as error:
            raise BackendError(str(error)) from error
    if name == "native" and kernels is None:
        raise BackendError(_why_missing)

    before = _choice.kernels, _choice.forced
    _choice.kernels, _choice.forced = kernels, name == "native"
    try:
        yield
    finally:
        _choice.kernels, _choice.forced = before


def refuse(operation: str, reason: str) -> None:
    """Notes that no kernel can serve a call, which is an error only if the backend is forced."""
    if _choice.forced:
        raise BackendError(f"the native backend cannot serve {operation}: {reason}")


def run(native: Callable[..., T], reference: Callable[..., T], *args: Any) -> T:
    """Calls `native(kernels, *args)` if it can serve, and otherwise `reference(*args)`."""
    if is_dynamo_compiling():
        refuse(reference.__name__, "torch.compile or torch.export is tracing")
    elif (kernels := _choice.kernels) is not None:
        if reason := observer():
            refuse(reference.__name__, reason)
        else:
            try:
                return native(kernels, *args)
            except Unsupported as unsupported:
                refuse(reference.__name__, str(unsupported))
    return reference(*args)

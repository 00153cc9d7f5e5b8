"""The one place that chooses between a kernel and the reference."""

import importlib
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import ModuleType
from typing import Any, TypeVar

from torch.compiler import is_dynamo_compiling

import normopt.kernels
from normopt.kernels import Unsupported
from normopt.ops.observers import observer

T = TypeVar("T")

BACKENDS = ("auto", "native", "reference", "triton")


class BackendError(RuntimeError):
    """The backend forced by `use_backend` is missing, or cannot serve a call."""


@dataclass(frozen=True)
class NativeStatus:
    available: bool
    instruction_set: str | None  # "avx512", "avx2" or "portable"
    threaded: bool  # whenever they are available
    reason: str | None  # why they are not available


@dataclass(frozen=True)
class TritonStatus:
    available: bool  # whether the kernels can be imported; running them also takes a GPU, or the interpreter
    version: str | None
    interpreted: bool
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
        self.triton: Mapping[Any, Callable[..., Any]] | None = None  # by reference; takes the place of `kernels`
        self.name = "auto"
        self.recorder: Callable[..., Any] | None = None


_choice = _Choice()


def native_status() -> NativeStatus:
    """Which CPU kernels the native backend runs on this thread, or why there are none."""
    kernels = _choice.kernels or _default_kernels
    if kernels is None:
        return NativeStatus(available=False, instruction_set=None, threaded=False, reason=_why_missing)
    return NativeStatus(available=True, instruction_set=kernels.INSTRUCTION_SET, threaded=True, reason=None)


def triton_status() -> TritonStatus:
    """Whether this install has the Triton kernels. Imports Triton."""
    try:
        kernels = normopt.kernels.require_cuda()
    except ImportError as error:
        return TritonStatus(available=False, version=None, interpreted=False, reason=str(error))
    version = importlib.import_module("triton").__version__
    return TritonStatus(available=True, version=version, interpreted=kernels.INTERPRETED, reason=None)


@contextmanager
def use_backend(name: str, *, instruction_set: str | None = None) -> Iterator[None]:
    """Forces a backend on this thread: "native" and "triton" raise `BackendError` where they cannot serve a call.

    "auto" is "native" where that can serve, and otherwise the "reference". It never chooses "triton", so that moving
    a model to a GPU does not switch on a kernel that has not been checked there.

    `instruction_set` picks one build of the native kernels in place of the fastest.
    """
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}; choose from {', '.join(BACKENDS)}")
    kernels = _default_kernels if name in ("auto", "native") else None
    if instruction_set is not None:
        if name in ("reference", "triton"):
            raise ValueError(f"the {name} backend has no instruction set to choose")
        try:
            kernels = normopt.kernels.load(instruction_set)
        except ImportError as error:
            raise BackendError(str(error)) from error
    if name == "native" and kernels is None:
        raise BackendError(_why_missing)
    triton = None
    if name == "triton":
        if reason := triton_status().reason:
            raise BackendError(reason)
        triton = importlib.import_module("normopt.ops.triton").BY_REFERENCE

    before = _choice.kernels, _choice.triton, _choice.name
    _choice.kernels, _choice.triton, _choice.name = kernels, triton, name
    try:
        yield
    finally:
        _choice.kernels, _choice.triton, _choice.name = before


def chosen_backend() -> str:
    return _choice.name


def installed_kernels() -> ModuleType | None:
    return _default_kernels


def chosen_kernels() -> ModuleType | None:
    return _choice.kernels


@contextmanager
def recorded_by(recorder: Callable[..., Any] | None) -> Iterator[None]:
    """While a mode of torch's watches this thread, `run` leaves its work to `recorder(kernel, reference, args)`."""
    before, _choice.recorder = _choice.recorder, recorder
    try:
        yield
    finally:
        _choice.recorder = before


def refuse(operation: str, reason: str) -> None:
    """Notes that no kernel can serve a call, which is an error only if the backend is forced."""
    if _choice.name in ("native", "triton"):
        raise BackendError(f"the {_choice.name} backend cannot serve {operation}: {reason}")


def obstacle() -> str | None:
    """Why no kernel of any kind may run now, if none may."""
    if is_dynamo_compiling():
        return "torch.compile or torch.export is tracing"
    return "the reference was asked for" if _choice.name == "reference" else observer()


def run(kernel: Callable[..., T], reference: Callable[..., T], *args: Any) -> T:
    """Calls `kernel(kernels, *args)` if it can serve; and otherwise `reference(*args)`.

    The "triton" backend calls instead the function that `normopt.ops.triton` lists for `reference`.
    """
    if not (reason := obstacle()):
        try:
            if (kernels := _choice.kernels) is not None:
                return kernel(kernels, *args)
            if _choice.triton is not None and reference in _choice.triton:
                return _choice.triton[reference](*args)
            reason = "it has no Triton kernel"
        except Unsupported as unsupported:
            reason = str(unsupported)
    elif not is_dynamo_compiling() and _choice.recorder:
        return _choice.recorder(kernel, reference, args)
    refuse(reference.__name__, reason)
    return reference(*args)

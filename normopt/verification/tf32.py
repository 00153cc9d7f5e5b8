"""Make float32 mean float32 on a GPU, and leave torch's switches for that exactly as they were.

The switches are a tree, in which "none" inherits. Reading one gives what is in force, so writing that back would cut
it off from its parent. On a recent torch, cuDNN's start in a state that inherits too, and that no setter can restore.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest import mock

import torch

_backends: Any = torch.backends
# The public attribute for oneDNN's parent writes another switch than it reads.
_read, _write = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
_PARENTS = ("generic", "all"), ("cuda", "all"), ("mkldnn", "all")
_PRODUCTS = ("cuda", "matmul"), ("mkldnn", "matmul")
_LEAVES = *_PRODUCTS, ("cuda", "conv"), ("cuda", "rnn"), ("mkldnn", "conv"), ("mkldnn", "rnn")
_ways_back: list[Callable[[], None]] = []


def _switch_off() -> Callable[[], None]:
    """Returns the way back."""
    older = "highest"
    with contextlib.suppress(RuntimeError), warnings.catch_warnings(action="ignore"):
        older = torch.get_float32_matmul_precision()  # which raises once the tree says otherwise
    own = {}
    for switch in _PARENTS:
        own[switch] = _read(*switch)
        _write(*switch, "none")
    uninherited = {switch: _read(*switch) for switch in _LEAVES}
    _write(*_PARENTS[0], "ieee")
    for switch in _LEAVES:
        if switch in _PRODUCTS or _read(*switch) != "ieee":
            own[switch] = uninherited[switch]
            _write(*switch, "ieee")
    if older != "highest":
        torch.set_float32_matmul_precision("highest")

    def restore() -> None:
        if older != "highest":
            torch.set_float32_matmul_precision(older)
        for switch, value in own.items():
            _write(*switch, value)

    return restore


def _set_flags(backend: Any, names: tuple[str, ...], *values: Any, **named: Any) -> tuple[Any, ...]:
    before = tuple(getattr(backend, name) for name in names)
    for name, value in (dict(zip(names, values, strict=False)) | {key[1:]: x for key, x in named.items()}).items():
        if name in names and value is not None:
            setattr(backend, name, value)
    return before


@contextlib.contextmanager
def _flags_without_precision() -> Iterator[None]:
    """torch.export brackets itself with `set_flags`, which writes back what it has read, or raises as it reads."""
    with contextlib.ExitStack() as stack:
        for backend, names in (
            (_backends.cudnn, ("enabled", "benchmark", "benchmark_limit", "deterministic")),
            (_backends.mkldnn, ("enabled", "deterministic")),
        ):
            stack.enter_context(mock.patch.object(backend.m, "set_flags", partial(_set_flags, backend, names)))
        yield


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """By default cuDNN rounds float32 to 10 bits of mantissa, and that error of 1e-3 would hide a wrong rewrite."""
    with _flags_without_precision():
        if _ways_back or not torch.cuda.is_initialized():  # it is off already, or nothing is on a GPU
            yield
            return
        _ways_back.append(_switch_off())
        try:
            yield
        finally:
            _ways_back.pop()()


@contextlib.contextmanager
def with_own_tf32() -> Iterator[None]:
    """The user's settings again, for a timing in the midst of checks."""
    if not _ways_back:
        yield
        return
    _ways_back.pop()()
    try:
        yield
    finally:
        _ways_back.append(_switch_off())

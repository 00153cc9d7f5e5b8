"""Run a model without leaving a trace in it."""

import contextlib
import functools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_LARGE = 4096  # elements of a parameter
_ATOMS = {type(None), bool, int, float, str}
# What these packages' own objects remember (a logger's cache, a packed weight) is no part of what a model computes.
_NOT_STATE = {*sys.stdlib_module_names, "torch", "normopt"}

Undo = Callable[[], object]


@contextlib.contextmanager
def unchanged(model: Any) -> Iterator[None]:
    """On exit, put back what the modules of `model` held on entry. Anything but a module is left alone.

    That covers attributes, the contents of containers and helper objects, random generators, and the values of
    tensors. A large parameter is not copied: it is put back if it was replaced, but not if it was written in place.
    """
    undos = list(_undos(model)) if isinstance(model, nn.Module) else []
    try:
        yield
    finally:
        for undo in undos:
            undo()


def _undos(model: nn.Module) -> Iterator[Undo]:
    pending: list[Any] = [model]
    seen: set[int] = set()
    while pending:
        x = pending.pop()
        if type(x) in _ATOMS or id(x) in seen:
            continue
        seen.add(id(x))
        if isinstance(x, dict | list | set | deque):
            if not x:
                yield x.clear if type(x).__module__ in _NOT_STATE else functools.partial(_refill, x, [])
                continue
            yield functools.partial(_refill, x, _contents(x))
            pending += x.values() if isinstance(x, dict) else x
        elif isinstance(x, Tensor):
            yield from _tensor_undo(x)
        elif isinstance(x, tuple):
            pending += x
        elif isinstance(x, torch.jit.ScriptModule):
            pending += (*x.parameters(), *x.buffers())
        elif isinstance(x, nn.Module | SimpleNamespace):
            pending.append(vars(x))
        else:
            yield from _value_undo(x)
            if str(type(x).__module__).partition(".")[0] not in _NOT_STATE and not isinstance(x, type):
                pending.append(getattr(x, "__dict__", None))


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, contents: list[Any]) -> None:
    if list(map(id, _contents(container))) == list(map(id, contents)):
        return
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)


def _tensor_undo(x: Tensor) -> Iterator[Undo]:
    if type(x) not in (Tensor, nn.Parameter) or x.layout != torch.strided or x.is_nested or x.is_quantized:
        return
    if x.device.type not in ("cpu", "cuda", "mps"):  # a lazy device would compile the copy and the comparison
        return
    data = x.data
    values = None if isinstance(x, nn.Parameter) and x.numel() > _LARGE else data.clone()

    def undo() -> None:
        if (x.data_ptr(), x.shape, x.stride()) != (data.data_ptr(), data.shape, data.stride()):
            x.data = data
        if values is not None and not torch.equal(data, values):  # a write through `.data` shows in no version
            with torch.inference_mode(x.is_inference()):
                x.detach().copy_(values)

    yield undo


def _value_undo(x: Any) -> Iterator[Undo]:
    if isinstance(x, torch.Generator | np.random.RandomState):
        yield functools.partial(x.set_state, x.get_state())  # type: ignore[arg-type]
    elif type(x) is random.Random:
        yield functools.partial(x.setstate, x.getstate())
    elif isinstance(x, np.random.Generator):
        yield functools.partial(setattr, x.bit_generator, "state", x.bit_generator.state)
    elif isinstance(x, np.ndarray) and x.flags.writeable:
        yield functools.partial(np.copyto, x, x.copy())

"""Run a model without leaving a trace in it."""

import contextlib
import functools
import operator
import pickle
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from normopt.ops import seals

_ATOMS = {type(None), bool, int, float, str}
_CONTAINERS = (dict, list, set, deque)
_TABLES = {dict, OrderedDict, set}
# What these packages' own objects remember (a logger's cache, a packed weight) is no part of what a model computes.
_NOT_STATE = {*sys.stdlib_module_names, "torch", "normopt"}

Undo = Callable[[], bool]  # returns whether there was anything to undo


@contextlib.contextmanager
def unchanged(*models: Any, unless: Callable[[], bool] = bool) -> Iterator[list[Any]]:
    """On exit, put back what these modules or generators held on entry, and list the objects that had changed.

    That covers attributes, the contents of containers and helper objects, random generators, and the values of
    tensors.
    """
    empty: list[Any] = []  # apart from the rest, for speed: each module has a dozen empty tables of hooks
    undos = list(_undos([model for model in models if isinstance(model, nn.Module | torch.Generator)], empty))
    touched: list[Any] = []
    try:
        yield touched
    finally:
        if not unless():
            touched += [x for x in empty if x and _refill(x, ())]
            touched += [x for x, undo in undos if undo()]


def _undos(pending: list[Any], empty: list[Any]) -> Iterator[tuple[Any, Undo]]:
    seen: set[int] = set()
    while pending:
        x = pending.pop()
        if type(x) in _ATOMS or id(x) in seen:
            continue
        seen.add(id(x))
        if isinstance(x, _CONTAINERS):
            yield x, functools.partial(_refill, x, _contents(x))
            for item in x.values() if isinstance(x, dict) else x:
                if (kind := type(item)) not in _ATOMS:
                    (empty if kind in _TABLES and not item else pending).append(item)
        elif isinstance(x, Tensor):
            if _is_plain(x):
                yield x, _tensor_undo(x)
        elif isinstance(x, tuple):
            pending += x
        elif isinstance(x, torch.jit.ScriptModule):
            pending += (*x.parameters(), *x.buffers())
        elif isinstance(x, nn.RNNBase):  # torch would move a weight that has a lazy copy, and so lose its program
            weights = [weight for weight in x.parameters() if id(weight) not in seen and _is_plain(weight)]
            seen.update(map(id, weights))
            yield from ((weight, _tensor_undo(weight, lazily=False)) for weight in weights)
            pending.append(vars(x))
        elif isinstance(x, nn.Module | SimpleNamespace):
            pending.append(vars(x))
        elif access := _access(x):
            yield x, functools.partial(_reset, *access, access[0]())
        elif str(type(x).__module__).partition(".")[0] not in _NOT_STATE and not isinstance(x, type):
            pending.append(getattr(x, "__dict__", None))


def _contents(container: Any) -> tuple[Any, ...]:
    return (*container, *container.values()) if isinstance(container, dict) else tuple(container)


def _refill(container: Any, contents: tuple[Any, ...]) -> bool:
    if len(now := _contents(container)) == len(contents) and all(map(operator.is_, now, contents)):
        return False
    container.clear()
    if isinstance(container, dict):
        half = len(contents) // 2
        for key, value in zip(contents[:half], contents[half:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(contents)
    else:
        container.extend(contents)
    return True


def _is_plain(x: Tensor) -> bool:
    """A lazy device would compile the copy and the comparison."""
    dense = type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested and not x.is_quantized
    return dense and (x.is_cpu or x.is_cuda or x.is_mps)


def _tensor_undo(x: Tensor, lazily: bool = True) -> Undo:
    values, data = seals.copy(x) if lazily else x.detach().clone(), x.data

    def undo() -> bool:
        if moved := x.device != data.device or not x.is_set_to(data):
            x.data = data
        # By value, since a write through `.data` shows in no version. A lazy copy shares its memory until one.
        is_shared = seals.is_plain(data) and seals.address(data) == seals.address(values)
        if is_shared or torch.equal(data, values) or data.allclose(values, 0, 0, equal_nan=True):
            return moved
        with torch.inference_mode(x.is_inference()):
            x.detach().copy_(values)
        return True

    return undo


def _access(x: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """How to read and write the state of a random generator or an array."""
    if isinstance(x, torch.Generator):
        return lambda: x.get_state().numpy(), lambda state: x.set_state(torch.from_numpy(state))
    if isinstance(x, np.random.RandomState):
        return x.get_state, x.set_state
    if type(x) is random.Random:
        return x.getstate, x.setstate
    if isinstance(x, np.random.Generator):
        return lambda: x.bit_generator.state, functools.partial(setattr, x.bit_generator, "state")
    if isinstance(x, np.ndarray) and x.flags.writeable and x.dtype != object:
        return x.copy, functools.partial(np.copyto, x)
    return None


def _reset(read: Callable[[], Any], write: Callable[[Any], Any], state: Any) -> bool:
    if changed := pickle.dumps(read()) != pickle.dumps(state):
        write(state)
    return changed

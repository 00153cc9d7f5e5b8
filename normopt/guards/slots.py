"""A module's attributes, tensors and children as one table."""

import itertools
from typing import Any

from torch import Tensor, nn

from normopt.graph.reads import BOOKKEEPING

TENSORS = ("_parameters", "_buffers")
Slot = tuple[str, str]  # one of nn.Module's tables, or "" for the attributes; and a name in it


class Absent:
    """The content of a slot that is not there. A class, so that it is still itself after pickling."""


class Attachment:
    """A guard's stand-in for a method of a module."""

    module: nn.Module
    method: str


def is_attached(module: nn.Module, name: str, x: Any) -> bool:
    return isinstance(x, Attachment) and x.module is module and x.method == name


def slots(module: nn.Module) -> dict[Slot, Any]:
    held = {("", name): x for name, x in vars(module).items() if name not in BOOKKEEPING}
    return held | {(table, name): x for table in (*TENSORS, "_modules") for name, x in vars(module)[table].items()}


def same(a: Any, b: Any) -> bool:
    try:
        return a is b or (type(a) is type(b) and not isinstance(a, Tensor) and bool(a == b))
    except (RuntimeError, ValueError):  # it holds tensors or arrays
        return False


def first_float(model: nn.Module) -> Tensor | None:
    return next((x for x in itertools.chain(model.parameters(), model.buffers()) if x.is_floating_point()), None)

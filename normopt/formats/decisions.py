"""See where a model's Python code reads a size or a value while it is traced. The trace keeps only the outcome."""

import sys
import traceback
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from normopt import trees
from normopt.errors import ExportError, summary
from normopt.formats.places import place
from normopt.graph.modules import duplicate
from normopt.graph.state import unchanged

_READS = ("__bool__", "__int__", "__index__", "__float__", "item", "tolist", "numpy", "__array__", "__len__")
_SIZES = (Tensor.size, Tensor.shape.__get__, Tensor.numel, torch.numel)  # type: ignore[attr-defined]


class Decisions(TorchFunctionMode):
    """Calls `require(tensor, outcome, place)` for each read, so that a trace can hold a check for it."""

    def __init__(self, require: Callable[[Tensor, list[float], str], Any] | None = None) -> None:
        super().__init__()
        self.require = require
        self.places: list[str] = []
        self.on_values: list[str] = []  # those that read what an input holds, and not only how large it is
        self._data: dict[int, Any] = {}  # the tensors that depend on what an input holds

    def follow(self, tensors: Any) -> None:
        self._data |= {id(x): weakref.ref(x) for x in trees.tensors(tensors)}

    def _is_data(self, x: Tensor) -> bool:
        return id(x) in self._data and self._data[id(x)]() is x

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        if name in _READS:
            self._note(name, args[0])
        elif func not in _SIZES and any(map(self._is_data, trees.tensors((args, kwargs)))):
            self.follow(args[0] if name == "__setitem__" else result)
        return result

    def _note(self, name: str, x: Any) -> None:
        where = place(traceback.walk_stack(sys._getframe(2))) or "the model"
        read = x.size(0) if name == "__len__" else x != 0 if name == "__bool__" else x
        if name != "__len__" and self._is_data(x):
            self.on_values.append(where)
        self.places.append(where)
        if self.require and isinstance(read, Tensor):
            self.require(read, [float(number) for number in read.flatten().tolist()], where)

    def unexportable(self, error: Exception) -> ExportError:
        return ExportError(
            f"{self.on_values[0]} reads a tensor's values, which a trace would freeze, "
            f"and the model does not compile from source ({summary(error)})"
        )


class _Surveyed(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.decisions = Decisions()

    def forward(self, *inputs: Tensor) -> Any:
        self.decisions.follow(inputs)
        with self.decisions:
            return self.model(*inputs)


def survey(model: nn.Module, example: tuple[Tensor, ...]) -> Decisions:
    """Of a model that returns a flat tuple. Code that is switched off under tracing does not count."""
    surveyed = _Surveyed(duplicate(model, share_tensors=True))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), unchanged(model):
        torch.jit.trace(surveyed, trees.fresh(example), strict=False, check_trace=False)
    return surveyed.decisions

"""See where a model's Python code reads a size or a value while it is traced. The trace keeps only the outcome."""

import sys
import traceback
import warnings
import weakref
from collections.abc import Callable, Collection
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from normopt import trees
from normopt.errors import ExportError, summary
from normopt.graph.conversions import Scope
from normopt.graph.modules import duplicate
from normopt.graph.places import is_model_code, place, position
from normopt.graph.state import unchanged

_READS = ("__bool__", "__int__", "__index__", "__float__", "item", "tolist", "numpy", "__array__", "__len__")
_DIVISIONS = ("div", "truediv", "rtruediv", "rdiv")
_SIZES = (Tensor.size, Tensor.shape.__get__, Tensor.numel, torch.numel)  # type: ignore[attr-defined]


class Decisions(TorchFunctionMode):
    """Calls `require(tensor, outcome, place)` for each read, so that a trace can hold a check for it.

    `settled` are the positions in the code whose tests are checked in another way. A traced size is an integer tensor,
    which torch would multiply by a float in 32 bits; here that takes 64, as in Python.
    """

    def __init__(
        self, require: Callable[[Tensor, list[float], str], Any] | None = None, settled: Collection[Any] = ()
    ) -> None:
        super().__init__()
        self.require, self.settled = require, settled
        self.scopes: dict[int, Scope] = {}  # of the code that turns a size into a number
        self.has_fractions = False
        self._sizes = WeakTensorKeyDictionary()
        self.places: list[str] = []
        self.on_values: list[str] = []  # those that read what an input holds, and not only how large it is
        self._data: dict[int, Any] = {}  # the tensors that depend on what an input holds

    def follow(self, tensors: Any) -> None:
        self._data |= {id(x): weakref.ref(x) for x in trees.tensors(tensors)}

    def _is_data(self, x: Tensor) -> bool:
        return id(x) in self._data and self._data[id(x)]() is x

    def is_size(self, x: Any) -> bool:
        return isinstance(x, Tensor) and x in self._sizes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        on_sizes = any(map(self.is_size, args)) and all(self.is_size(x) or isinstance(x, int | float) for x in args)
        if on_sizes and (name.strip("_") in _DIVISIONS or any(isinstance(x, float) for x in args)):
            self.has_fractions, args = True, tuple(x.double() if isinstance(x, Tensor) else x for x in args)
        if func is F.interpolate and kwargs and kwargs.get("scale_factor") is not None:
            kwargs = self._with_size(args[0], kwargs)
        result = func(*args, **(kwargs or {}))
        if on_sizes or func in _SIZES:
            parts = result if isinstance(result, tuple) else (result,)
            self._sizes.update({x: None for x in parts if isinstance(x, Tensor) and not x.dim()})
        if name in _READS:
            self._note(name, args[0])
        elif func not in _SIZES and any(map(self._is_data, trees.tensors((args, kwargs)))):
            self.follow(args[0] if name == "__setitem__" else result)
        return result

    def _with_size(self, x: Tensor, options: dict[str, Any]) -> dict[str, Any]:
        """In these modes, torch's own Python code turns the factor into a size."""
        if not (options.get("recompute_scale_factor") or options.get("mode") == "area"):
            return options
        self.has_fractions, factors = True, options["scale_factor"]
        factors = factors if isinstance(factors, list | tuple) else [factors] * (x.dim() - 2)
        sizes: Any = x.shape[2:]  # tensors, in a trace
        size = [(n.double() * f).long() for n, f in zip(sizes, factors, strict=True)]
        return options | {"size": size, "scale_factor": None, "recompute_scale_factor": None}

    def _note(self, name: str, x: Any) -> None:
        frames = list(traceback.walk_stack(sys._getframe(2)))
        where = place(frames) or "the model"
        if name in ("__len__", "__int__", "__float__") and (own := [f for f, _ in frames if is_model_code(f)]):
            self.scopes[id(own[0].f_globals)] = own[0].f_globals
        read = x.size(0) if name == "__len__" else x != 0 if name == "__bool__" else x
        if name != "__len__" and self._is_data(x):
            self.on_values.append(where)
        self.places.append(where)
        if self.require and isinstance(read, Tensor) and not (name == "__bool__" and position(frames) in self.settled):
            self.require(read, [float(number) for number in read.flatten().tolist()], where)

    def unexportable(self, error: Exception) -> ExportError:
        return ExportError(
            f"{self.on_values[0]} reads a tensor's values, which a trace would freeze, "
            f"and the model does not compile from source ({summary(error)})"
        )


def traceable(model: nn.Module) -> nn.Module:
    """A copy whose properties do not raise. The tracer reads every attribute, also those that `forward` never does."""
    model = duplicate(model, share_tensors=True)
    for module in model.modules():
        kind = type(module)
        names = [name for name in dir(kind) if isinstance(getattr(kind, name, None), property | cached_property)]
        if raising := [name for name in names if _raises(module, name)]:
            hidden = dict.fromkeys(raising, property())  # reading one is an AttributeError, which the tracer expects
            module.__class__ = type(kind.__name__, (kind,), {"__module__": kind.__module__, **hidden})
    return model


def _raises(module: nn.Module, name: str) -> bool:
    try:
        hasattr(module, name)
    except Exception:
        return True
    return False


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
    surveyed = _Surveyed(traceable(model))
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), unchanged(model):
        torch.jit.trace(surveyed, trees.fresh(example), strict=False, check_trace=False)
    return surveyed.decisions

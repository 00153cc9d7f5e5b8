"""Protect what a model's code could reach on paths that no recording took."""

import inspect
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from normopt.graph import code
from normopt.graph.dataflow import Exposure, Frame

# Children that people call on their own, as in `model.features(x)`.
FEATURE_EXTRACTORS = ("features", "backbone", "encoder")


class Hazards:
    """The reason why each module is off limits. Also marks the recorded values that unseen code may read."""

    def __init__(self, model: nn.Module, calls: Mapping[nn.Module, list[Frame]], methods_run: set[str]) -> None:
        self.frozen: dict[nn.Module, str] = {}  # must stay the module that it is
        self.pinned: dict[nn.Module, str] = {}  # must compute the function that it does
        self._calls = calls
        for module in model.modules():
            if isinstance(module, torch.jit.ScriptModule):
                self._freeze(module, "it is inside a scripted module; convert before scripting")
            elif isinstance(module, nn.TransformerEncoderLayer):
                self._freeze(module, "nn.TransformerEncoderLayer reads these weights in a fused path of its own")
        open_argument = _open_argument(model, calls.get(model, []))
        for module, frames in calls.items():
            name = type(module).__name__
            if branch := next((frame.branch for frame in frames if frame.branch), None):
                self._protect(module, f"{name} {branch}")
            elif (
                open_argument and (module is model or not all(f.tensors_only for f in frames)) and code.decides(module)
            ):
                self._protect(module, f"{name} may take another path for another `{open_argument}`")
            self._protect_types(module)
            self._protect_settings(module)
        if not code.is_library(type(model).__module__):
            for method in sorted(set(code.entry_methods(model)) - methods_run):
                self._protect_method(model, method)
        for name, child in model.named_children():
            for frame in calls.get(child, ()) if name in FEATURE_EXTRACTORS else ():
                for value in frame.outputs:
                    value.expose(Exposure(f"is returned by {name}()"))

    def _protect(self, module: nn.Module, cause: str) -> None:
        if module not in self.frozen:
            self.frozen[module] = cause
            for frame in self._calls[module]:
                for value in frame.values():
                    value.expose(Exposure(f"may be read on another path: {cause}"))
            self._restrict(module.children(), code.sealed_children(module), cause)

    def _protect_method(self, model: nn.Module, method: str) -> None:
        cause = f"{method}() runs it too, and could not be recorded"
        called, other = code.names_reached(model, method)
        children = [child for name, child in model.named_children() if name in called | other]
        self._restrict(children, {child for name, child in model.named_children() if name not in other}, cause)
        for frame in (frame for child in children for frame in self._calls.get(child, ())):
            for value in frame.inputs + frame.outputs:
                value.expose(Exposure(f"may be read by {method}(), which could not be recorded"))

    def _protect_types(self, module: nn.Module) -> None:
        """As in `if isinstance(layer, nn.ReLU): features.append(x)`."""
        names = code.names_reached(module, "forward")[1]
        if {"isinstance", "type"} & names and not code.is_library(type(module).__module__):
            for child in module.modules():
                tested = [cls.__name__ for cls in type(child).__mro__ if cls.__name__ in names and cls is not nn.Module]
                if tested and child is not module:
                    self.frozen.setdefault(child, f"{type(module).__name__} tests whether a layer is a {tested[0]}")

    def _protect_settings(self, module: nn.Module) -> None:
        """As in `self.block.scale = scale`: a rewrite of that block would keep the value that it was recorded with."""
        in_forward = {"forward", *code.names_reached(module, "forward")[0]}
        for name, method in code.own_methods(module).items():
            for child in module.modules() if (stored := code.names_set(method)) else ():
                if child is module and (name in in_forward or name.startswith("_")):
                    continue  # tracing notices the first kind, and the second builds the module
                if found := stored & vars(child).keys() & code.names_reached(child, "forward")[1]:
                    self.frozen.setdefault(child, f"{type(module).__name__}.{name} sets its `{min(found)}`")

    def _restrict(self, children: Iterable[nn.Module], sealed: set[nn.Module], cause: str) -> None:
        for child in children:
            if child in sealed:
                self.pinned[child] = cause
            else:
                self._freeze(child, cause)

    def _freeze(self, module: nn.Module, reason: str) -> None:
        for child in module.modules():
            self.frozen.setdefault(child, reason)


def _open_argument(model: nn.Module, frames: list[Frame]) -> str | None:
    """An argument of the model that is not a tensor in the example. Optional booleans are recorded both ways."""
    if not frames or isinstance(model, torch.jit.ScriptModule) or code.is_library(type(model).__module__):
        return None
    given = frames[0].args
    for position, parameter in enumerate(inspect.signature(model.forward).parameters.values()):
        if position < len(given):
            if given[position] is None or isinstance(given[position], int | float | str):
                return parameter.name
        elif parameter.default is not parameter.empty and not isinstance(parameter.default, bool):
            return parameter.name
    return None

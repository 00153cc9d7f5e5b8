"""What a format provides, and the model in the form that exporters take."""

import inspect
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from normopt import trees
from normopt.errors import ExportError, summary
from normopt.graph.calls import invoke
from normopt.graph.modules import duplicate
from normopt.layers.layout import enter_layout, restore_layout

Runner = Callable[..., Any]  # takes the tensors of the model's arguments, in order


@dataclass(frozen=True)
class Written:
    """The shapes that a file takes besides the example's. It must refuse all others."""

    dynamic_batch: bool = False
    any_resolution: bool = False


class _Adapter(nn.Module):
    """Takes only tensors, and returns only tuples, lists and dicts of them."""

    def __init__(self, model: nn.Module, example: tuple[Any, ...], outputs: list[str], flat: bool) -> None:
        super().__init__()
        self.model = model
        self.template = trees.map_tensors(lambda _: ..., example)
        self.outputs = outputs  # by name: under tracing, a size that the model returns looks like a tensor too
        self.flat = flat

    def forward(self, *tensors: Tensor) -> Any:
        supply = iter(tensors)
        output = invoke(self.model, *trees.map_leaves(lambda x: next(supply) if x is ... else x, self.template))
        # An output that is an input would take over that input's name in an ONNX file.
        output = trees.map_tensors(lambda y: y.clone() if any(y is x for x in tensors) else y, output)
        if self.flat:
            return tuple(leaf for name, leaf in trees.leaves(output) if name in self.outputs)
        return trees.plain(output, self.outputs)


def _adapted(model: nn.Module, example: tuple[Any, ...], outputs: list[str], flat: bool = False) -> nn.Module:
    """An adapter whose arguments have names: torch 2.9 writes broken shape guards for `*args`."""

    def forward(self: _Adapter, *tensors: Tensor) -> Any:
        return _Adapter.forward(self, *tensors)

    names = ["self", *(f"input_{n}" for n in range(len(trees.tensors(example))))]
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    vars(forward)["__signature__"] = inspect.Signature(parameters)
    return type("Adapter", (_Adapter,), {"forward": forward})(model, example, outputs, flat).eval()


class Subject:
    """A model to export, with inputs that it is known to accept. The other inputs may be None."""

    def __init__(
        self,
        model: nn.Module,
        example: tuple[Any, ...],
        other_batch: tuple[Any, ...] | None,
        other_resolution: tuple[Any, ...] | None,
        value_branch: str | None,
        batch_branch: bool,
    ) -> None:
        with torch.no_grad():
            output = invoke(model, *(arguments := trees.fresh(example)))
        self.output_names = [name for name, leaf in trees.leaves(output) if isinstance(leaf, Tensor)]
        plain = trees.outline(trees.plain(output, self.output_names)) == trees.outline(output)
        plain = plain and all(
            isinstance(x, Tensor) and all(x is not y for y in trees.tensors(output)) for x in arguments
        )
        self._arguments = model, example, self.output_names
        self.module = model if plain else _adapted(*self._arguments)
        self.example = tuple(trees.tensors(example))
        self.other_batch = other_batch and tuple(trees.tensors(other_batch))
        self.other_resolution = other_resolution and tuple(trees.tensors(other_resolution))
        self.value_branch = value_branch
        self.batch_branch = batch_branch
        self.programs: dict[bool, torch.export.ExportedProgram] = {}  # by whether the batch is dynamic

    def flattened(self) -> nn.Module:
        """The model with all its outputs in one tuple."""
        return _adapted(*self._arguments, flat=True)

    def agrees(self, program: Runner, inputs: tuple[Tensor, ...] | None) -> bool:
        """Whether a captured program still does what the module does at another shape."""
        if inputs is None:
            return False
        try:
            with torch.no_grad(), torch.jit.optimized_execution(False):
                actual, expected = (trees.tensors(f(*trees.fresh(inputs))) for f in (program, self.module))
            for a, b in zip(actual, expected, strict=True):
                slack = max(1e-4, 4 * torch.finfo(b.dtype).eps) * float(b.abs().max()) if b.is_floating_point() else 0
                torch.testing.assert_close(a, b, rtol=0, atol=slack)
        except Exception:
            return False
        return True

    def without_layout(self) -> nn.Module:
        """A copy without channels_last and its hooks, which TorchScript's compiler cannot read."""
        module = duplicate(self.module)
        for child in module.modules():
            for hooks in (child._forward_hooks, child._forward_pre_hooks):
                for key in [key for key, hook in hooks.items() if hook in (enter_layout, restore_layout)]:
                    del hooks[key]
        for parameter in module.parameters():
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        return module

    def unexportable(self, error: BaseException) -> ExportError:
        if self.value_branch:
            return ExportError(f"{self.value_branch}, which this format cannot hold; use torch.where or torch.cond")
        while error.__cause__ is not None:
            error = error.__cause__
        frames = traceback.walk_tb(error.__traceback__)
        libraries = ("torch.", "normopt.", "onnx", "sympy.", "contextlib")
        own = [(f, n) for f, n in frames if not f.f_globals.get("__name__", "torch.").startswith(libraries)]
        place = f" at {Path(own[-1][0].f_code.co_filename).name}:{own[-1][1]}" if own else ""
        return ExportError(f"the exporter fails{place} ({summary(error)})")


@dataclass(frozen=True)
class Format:
    path: str  # within a bundle
    runtime: str
    export: Callable[[Subject, Path], Written]
    load: Callable[[Path], Runner]
    missing: Callable[[], str | None] = lambda: None  # how to install it, if it is not installed
    imports: tuple[str, ...] = ()  # the modules that its exporter is slow to import
    untimed: str | None = None  # why timing it here would mislead
    opening: str | None = None  # a line of Python that opens the file at {path} without normopt

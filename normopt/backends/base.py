"""What a format provides, and the model in the form that exporters take."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from normopt import trees
from normopt.errors import ExportError, summary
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

    def __init__(self, model: nn.Module, example: tuple[Any, ...]) -> None:
        super().__init__()
        self.model = model
        self.template = trees.map_tensors(lambda _: ..., example)

    def forward(self, *tensors: Tensor) -> Any:
        supply = iter(tensors)
        return trees.plain(self.model(*trees.map_leaves(lambda x: next(supply) if x is ... else x, self.template)))


class Subject:
    """A model to export, with inputs that it is known to accept. The other inputs may be None."""

    def __init__(
        self,
        model: nn.Module,
        example: tuple[Any, ...],
        other_batch: tuple[Any, ...] | None,
        other_resolution: tuple[Any, ...] | None,
        value_branch: str | None,
        size_branch: bool,
    ) -> None:
        with torch.no_grad():
            output = model(*trees.fresh(example))
        self.output_names = [name for name, leaf in trees.leaves(output) if isinstance(leaf, Tensor)]
        plain = all(isinstance(x, Tensor) for x in example) and trees.outline(trees.plain(output)) == trees.outline(
            output
        )
        self.module = model if plain else _Adapter(model, example).eval()
        self.example = tuple(trees.tensors(example))
        self.other_batch = other_batch and tuple(trees.tensors(other_batch))
        self.other_resolution = other_resolution and tuple(trees.tensors(other_resolution))
        self.value_branch = value_branch
        self.size_branch = size_branch
        self.programs: dict[bool, torch.export.ExportedProgram] = {}  # by whether the batch is dynamic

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
class Backend:
    path: str  # within a bundle
    runtime: str
    export: Callable[[Subject, Path], Written]
    load: Callable[[Path], Runner]
    missing: Callable[[], str | None] = lambda: None  # how to install it, if it is not installed

"""The model in the form that exporters take, and what is asked of its files."""

import inspect
import math
import traceback
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from normopt import trees
from normopt.errors import ExportError, InputError, summary
from normopt.formats.axes import Axes, Sizes, free_batches
from normopt.formats.pixels import OnPixels, Pixels
from normopt.graph.calls import Inputs, invoke, split
from normopt.graph.modules import duplicate, seeded
from normopt.graph.places import is_model_code, place
from normopt.graph.state import unchanged
from normopt.layers.layout import LAYOUT_HOOKS
from normopt.layers.narrow import NarrowLayer
from normopt.verification.compare import relative_error
from normopt.verification.running import run

Runner = Callable[..., Any]  # takes the tensors of the model's arguments, in order

_MOST_JITTER = 1e-3  # more than this is a choice that has flipped, and excuses nothing


@dataclass(frozen=True)
class Request:
    """What is asked of the files."""

    dynamic: tuple[str, ...] = ()  # the axes that must stay open
    opset: int | None = None
    input_names: tuple[str, ...] = ()
    output_names: tuple[str, ...] = ()
    pixels: Pixels | None = None  # the preprocessing that the file does itself
    metadata: dict[str, str] = field(default_factory=dict)
    precision: str | None = None  # of the heavy layers' arithmetic, in the formats that can set it
    any_device: bool = False  # whether a file must run on whichever device its weights and inputs are moved to
    winograd: bool = True  # whether a program may convolve so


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
    """A model to export, with inputs that it is known to accept. The other inputs may be None.

    `original` is what the files are compared with at other sizes, if that is not the model itself.
    """

    def __init__(
        self,
        model: nn.Module,
        example: tuple[Any, ...],
        other_batch: tuple[Any, ...] | None,
        other_resolution: tuple[Any, ...] | None,
        value_branch: str | None,
        request: Request | None = None,
        original: nn.Module | None = None,
    ) -> None:
        self.request = request or Request()
        original = duplicate(model if original is None else original, share_tensors=True).eval()
        self.input_names = input_names(example)
        if pixels := self.request.pixels:
            model, original = OnPixels(model, pixels, example), OnPixels(original, pixels, example)
            example = pixels.as_arguments(example)
            other_batch, other_resolution = (x and pixels.as_arguments(x) for x in (other_batch, other_resolution))
        with torch.no_grad(), unchanged(model):
            output = invoke(model, *(arguments := trees.fresh(example)))
        self.output_names = [name for name, leaf in trees.leaves(output) if isinstance(leaf, Tensor)]
        plain = trees.outline(trees.plain(output, self.output_names)) == trees.outline(output)
        plain = (
            plain
            and not self.request.pixels
            and all(isinstance(x, Tensor) and all(x is not y for y in trees.tensors(output)) for x in arguments)
        )
        self._arguments = model, example, self.output_names
        self._original = _adapted(original, example, self.output_names, flat=True)
        self.module = model if plain else _adapted(*self._arguments)
        self.axes = Axes(example, free_batches(example, lambda x: self.answer(tuple(trees.tensors(x))) is not None))
        self.arguments = example
        self.example = tuple(trees.tensors(example))
        self.other_batch = other_batch and tuple(trees.tensors(other_batch))
        self.other_resolution = other_resolution and tuple(trees.tensors(other_resolution))
        self.value_branch = value_branch
        self.is_rounded = any(isinstance(layer, NarrowLayer) for layer in model.modules())
        self.captures: dict[tuple[str, ...], Any] = {}  # by the axes that are open

    def chosen_names(self) -> tuple[list[str], list[str]]:
        """The user's names, in order, and the default ones for the rest."""
        request, chosen = self.request, []
        for kind, given, own in (
            ("input", request.input_names, self.input_names),
            ("output", request.output_names, self.output_names),
        ):
            if len(given) > len(own):
                raise InputError(f"--{kind}-name is given {len(given)} times, but the {kind}s are: {', '.join(own)}.")
            chosen.append([*given, *own[len(given) :]])
        if repeated := [name for name, count in Counter(chosen[0] + chosen[1]).items() if count > 1]:
            raise InputError(
                f"Two of the file's inputs and outputs would be named '{repeated[0]}'. Give each its own name."
            )
        return chosen[0], chosen[1]

    def flattened(self) -> nn.Module:
        """The model with all its outputs in one tuple."""
        return _adapted(*self._arguments, flat=True)

    def answer(self, inputs: tuple[Tensor, ...]) -> list[Tensor] | None:
        """None if the model refuses these inputs."""
        try:
            return _run(self._original, inputs)
        except Exception:
            return None

    def accepts(self, sizes: Sizes) -> bool:
        return self.answer(self.axes.resized(self.example, sizes)) is not None

    def distance(self, program: Runner, inputs: tuple[Tensor, ...], expected: list[Tensor]) -> float:
        """Raises if the program does."""
        actual = _run(program, inputs)
        if [x.shape for x in actual] != [x.shape for x in expected]:
            return math.inf
        pairs = ((a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)) for a, b in zip(actual, expected, strict=True))
        return max((relative_error(a, b) for a, b in pairs), default=0.0)

    def slack(self, program: Runner) -> float:
        """How far rounding alone may take a program from the model, going by the example."""
        expected = self.answer(self.example) or []
        least = max([1e-4, *(4 * torch.finfo(y.dtype).eps for y in expected if y.is_floating_point())])
        own = self.distance(program, self.example, expected)
        return max(least, 10 * own) if own < math.inf else least

    def agrees(self, program: Runner, inputs: tuple[Tensor, ...] | None) -> bool:
        """Whether a captured program still does what the model does at another shape."""
        if inputs is None or (expected := self.answer(inputs)) is None:
            return False
        try:
            distance = self.distance(program, inputs, expected)
            return distance <= self.slack(program) or distance <= 10 * self._jitter(inputs, expected)
        except Exception:
            return False

    def _jitter(self, inputs: tuple[Tensor, ...], expected: list[Tensor]) -> float:
        """How far the inputs' last bit moves the model's own answer: a long way, where a norm has only two pixels."""

        def nudged(x: Tensor) -> Tensor:
            return x.nextafter(torch.randn_like(x)) if x.is_floating_point() else x

        with seeded():
            trials = [tuple(map(nudged, inputs)) for _ in range(4)]
        moves = [self.distance(self._original, trial, expected) for trial in trials]
        return max((move for move in moves if move <= _MOST_JITTER), default=0.0)

    def without_layout(self) -> nn.Module:
        """A copy without channels_last and its hooks, which TorchScript's compiler cannot read."""
        module = duplicate(self.module)
        for child in module.modules():
            for hooks in (child._forward_hooks, child._forward_pre_hooks):
                for key in [key for key, hook in hooks.items() if hook in LAYOUT_HOOKS]:
                    del hooks[key]
        for parameter in module.parameters():
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)
        return module

    def unexportable(self, error: BaseException) -> ExportError:
        """Only the author of a model can act on advice about its code, so a library's model gets none."""
        while error.__cause__ is not None:
            error = error.__cause__
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        if self.value_branch and "DataDependent" in type(error).__name__:
            file = next((frame.f_code.co_filename for frame, _ in frames if is_model_code(frame)), "")
            installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
            advice = "" if installed else "; use torch.where"
            return ExportError(f"{self.value_branch}, which this format cannot hold{advice}")
        where = place(frames)
        return ExportError(f"the exporter fails{f' at {where}' if where else ''} ({summary(error)})")


def _run(function: Runner, inputs: tuple[Tensor, ...]) -> list[Tensor]:
    with torch.jit.optimized_execution(False):
        return trees.tensors(run(function, inputs))


def input_names(example: Inputs) -> list[str]:
    """For each tensor: its keyword, or else `input`, `input_1` and so on."""
    keywords = {id(x): name for name, x in split(example)[1].items()}
    names = [keywords.get(id(x)) for x in trees.tensors(example)]
    return [name if name and names.count(name) == 1 else f"input_{n}" if n else "input" for n, name in enumerate(names)]

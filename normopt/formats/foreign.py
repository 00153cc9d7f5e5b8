"""Open a file that any tool wrote, as a function of a model's own arguments."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from normopt import trees
from normopt.errors import InputError, NormoptError, summary
from normopt.formats import FORMATS, pt2
from normopt.formats.axes import Axes, Sizes
from normopt.formats.base import Signature
from normopt.formats.subject import Runner
from normopt.graph.calls import Inputs, split
from normopt.host.progress import quiet
from normopt.verification.compare import InOrder

SUFFIXES = {".normopt": "native", ".onnx": "onnx", ".pt2": "pt2"}
SUFFIXES |= dict.fromkeys((".pt", ".pth", ".ts", ".torchscript"), "torchscript")


def named_arguments(model: Any, inputs: Inputs) -> dict[str, Any]:
    args, keywords, method = split(inputs)
    try:
        parameters = inspect.signature(getattr(model, method, model)).parameters.values()
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    except (TypeError, ValueError):
        names = []
    return {names[n] if n < len(names) else f"argument {n + 1}": x for n, x in enumerate(args)} | keywords


class ForeignFile:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"There is no file {path}.")
        self.path, self.name = path, SUFFIXES.get(path.suffix.lower(), "torchscript")
        self.format = FORMATS[self.name]
        declared = {"pt2": pt2.signature}.get(self.name, self.format.signature)
        try:
            with quiet():
                self.runner = self.format.load(path)
                self.signature: Signature | None = declared(path) if declared else None
        except NormoptError:
            raise
        except Exception as error:
            raise InputError(
                f"{self.format.runtime} does not load {path} ({summary(error)}). "
                "It must be an .onnx file with its side files, a .normopt or .pt2 file, or a TorchScript file."
            ) from error

    def tensors(self, model: Any, inputs: Inputs) -> list[Tensor]:
        """In the file's order: by name if its inputs are named as the model's arguments are, and else by position."""
        if self.signature is None:
            return trees.tensors(inputs)
        ports, named = self.signature.inputs, named_arguments(model, inputs)
        numbers = [x for _, x in trees.leaves(list(named.values())) if isinstance(x, Tensor | int | float)]
        by_name = [named.get(port.name) for port in ports]
        choices = (by_name, trees.tensors(inputs), numbers)
        fitting = (c for c in choices if len(c) == len(ports) and all(isinstance(x, Tensor | int | float) for x in c))
        if (chosen := next(fitting, None)) is None:
            raise InputError(
                f"{self.path} takes {len(ports)} inputs ({'; '.join(port.text() for port in ports)}), and the model "
                f"was given {len(choices[1])} tensors. Describe each with --input-shape [NAME=]SHAPE[:DTYPE]."
            )
        return [torch.as_tensor(x) for x in chosen]

    def sizes(self, model: Any, inputs: Inputs) -> Sizes | None:
        """The batch, height and width that it fixes, or None if it declares nothing."""
        if self.signature is None:
            return None
        axes = dict(zip(map(id, trees.tensors(inputs)), Axes(inputs).names, strict=True))
        return {
            name: size
            for x, port in zip(self.tensors(model, inputs), self.signature.inputs, strict=True)
            for axis, name in axes.get(id(x), {}).items()
            if len(port.shape) == x.dim() and isinstance(size := port.shape[axis], int)
        }

    def arguments(self, model: Any, inputs: Inputs) -> list[Tensor]:
        """Raises InputError if it cannot take them."""
        tensors = self.tensors(model, inputs)
        for position, port in enumerate(self.signature.inputs if self.signature else ()):
            x, dtype = tensors[position], getattr(torch, port.dtype, None)
            fits = not port.shape or len(port.shape) == x.dim()
            fits = fits and all(isinstance(a, str) or a == b for a, b in zip(port.shape, x.shape, strict=False))
            if not fits or dtype is None or (x.is_floating_point() and not dtype.is_floating_point):
                raise InputError(
                    f"{self.path} takes {port.text()}, and the model was given {list(x.shape)} of {x.dtype}. Give "
                    "inputs that both take, with --input-shape. If it does its own preprocessing, verify its bundle."
                )
            tensors[position] = x.to(dtype)
        return tensors

    def as_function(self, model: Any, load: Callable[[Path], Runner] | None = None) -> Callable[..., Any]:
        """`load` opens it on another runtime."""
        with quiet():
            return functools.partial(self._call, model, load(self.path) if load else self.runner)

    def _call(self, model: Any, runner: Runner, *inputs: Any) -> InOrder:
        args, keywords, _ = split(inputs)
        tensors = self.arguments(model, inputs)
        with quiet():
            if isinstance(runner, nn.Module) and (keywords or any(not isinstance(x, Tensor) for x in args)):
                try:  # torch's own formats keep the model's arguments as they were
                    return InOrder(trees.tensors(runner(*args, **keywords)))
                except (TypeError, ValueError, RuntimeError):
                    pass
            outputs = trees.tensors(runner(*tensors))
        if self.signature and self.signature.half:  # some converters keep the inputs and outputs in float32
            outputs = [y.half() if y.is_floating_point() else y for y in outputs]
        return InOrder(outputs)

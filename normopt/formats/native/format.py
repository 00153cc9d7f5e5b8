import functools
import itertools
import json
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import normopt_runtime
from normopt import trees
from normopt.compiler.file import write
from normopt.compiler.program import plain_weight
from normopt.errors import ExportError, InputError
from normopt.formats.base import Format, Port, Signature, Written
from normopt.formats.native.compiling import Opened, most_general
from normopt.formats.subject import Runner, Subject
from normopt.host.child import Child
from normopt.ops import backend

_NAME = "normopt_runtime"
_child = Child(_NAME, "normopt.formats.native.in_child", {})
_numbers, _dropped = itertools.count(), list[int]()


def export(subject: Subject, path: Path) -> Written:
    def build(opened: Opened) -> Runner:
        program, (inputs, outputs) = opened.compiled.program(), subject.chosen_names()
        metadata = {key: json.loads(text) for key, text in subject.request.metadata.items()}
        interface = {
            "inputs": inputs,
            "outputs": outputs,
            "structure": _structure(opened.outline),
            "metadata": metadata,
        }
        weights = {name: plain_weight(filter) for name, filter in program.filters.items()}
        write(path, program.table, program.constants | weights, interface)
        return load(path)

    return most_general(subject, build)


def _structure(tree: Any, numbers: Any = None) -> dict[str, Any]:
    numbers = numbers or itertools.count()
    if isinstance(tree, dict):
        return {"dict": [[_key(key), _structure(part, numbers)] for key, part in tree.items()]}
    if isinstance(tree, tuple | list):
        return {"list" if isinstance(tree, list) else "tuple": [_structure(part, numbers) for part in tree]}
    return {"output": next(numbers)}


def _key(key: Any) -> Any:
    """One that JSON cannot hold becomes text, as in an output's name."""
    return key if type(key) in (str, int, bool) else str(key)


def _open(path: Path) -> normopt_runtime.Model:
    try:
        return normopt_runtime.load(path, torch.get_num_threads())
    except normopt_runtime.BadFile as error:
        raise InputError(str(error)) from None


def _on_tensors(function: Callable[..., Any], *tensors: Tensor) -> Any:
    output = function(*(x.detach().numpy() for x in tensors))
    return trees.map_leaves(lambda y: torch.from_numpy(y) if isinstance(y, np.ndarray) else y, output)


def load(path: Path) -> Runner:
    return functools.partial(_on_tensors, _open(path))


def load_apart(path: Path) -> Runner:
    number, dropped = next(_numbers), [_dropped.pop() for _ in range(len(_dropped))]
    _child.call("normopt.formats.native.in_child:load", number, str(path.absolute()), torch.get_num_threads(), dropped)

    def run(*arrays: np.ndarray) -> Any:
        try:
            return _child.call("normopt.formats.native.in_child:run", number, arrays)
        except ExportError as error:
            raise RuntimeError(str(error)) from None

    weakref.finalize(run, _dropped.append, number)
    return functools.partial(_on_tensors, run)


def signature(path: Path) -> Signature:
    model = _open(path)
    inputs, outputs = (
        [Port(x.name, x.dtype.name, list(x.shape)) for x in side] for side in (model.inputs, model.outputs)
    )
    return Signature(inputs, outputs)


_OPENING = "import numpy as np, normopt_runtime\nmodel = normopt_runtime.load({path})\noutputs = model({arrays})"
NATIVE = Format(
    "model.normopt", _NAME, export, load, lambda: backend.native_status().reason, opening=_OPENING, signature=signature,
    options=("input_names", "output_names"), precisions=("int8", "bf16", "fp16"), load_apart=load_apart,
)  # fmt: skip

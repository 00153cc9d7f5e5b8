"""Write `jax/`, and run it on XLA's CPU device."""

import dataclasses
import functools
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from normopt.errors import ExportError
from normopt.formats import capturing, pt2
from normopt.formats.axes import SIDES
from normopt.formats.base import Format, Written
from normopt.formats.jax.capturing import describe, lacking
from normopt.formats.jax.constraints import constraint
from normopt.formats.jax.emulation import bfloat16_products
from normopt.formats.jax.graph import Graph, Kind, Node, Program
from normopt.formats.screening import refuse
from normopt.formats.subject import Runner, Subject
from normopt.host.child import Child
from normopt.verification.compare import relative_error

# Without these, torch-xla, jax and libtpu look for a TPU, and may ask a cloud metadata server about it.
WITHOUT_TPU = {
    "PJRT_DEVICE": "CPU",
    "JAX_PLATFORMS": "cpu",
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_WORKER_ID": "0",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
}
UNTIMED = "XLA's CPU device says nothing about a TPU"
_LEAST_SIDE = 32  # jax must know that an open height or width leaves something after each pooling
_CHILD = "normopt.formats.jax.in_child"
worker = Child("jax", _CHILD, WITHOUT_TPU | {"JAX_ENABLE_X64": "0"})


@functools.cache
def known() -> Collection[str]:
    return worker.call(f"{_CHILD}:operators")


def missing_operators(subject: Subject) -> list[Node]:
    """Each call in the model that the table has no entry for."""
    worker.start()
    return list(lacking(describe(pt2.capture(subject, dynamic_batch=False), known())[0].graph, known()))


def require_lowered(graph: Graph, table: Collection[str]) -> None:
    if absent := list(lacking(graph, table)):
        places = list({node.operator: node.place() for node in reversed(absent)}.values())[::-1]
        more = f", and {len(places) - 3} more" if len(places) > 3 else ""
        raise ExportError(f"jax has no lowering for {'; '.join(places[:3])}{more}; use other operations there")


def write(program: Program, weights: dict[str, Tensor] | None, path: Path) -> None:
    require_lowered(program.graph, known())
    path.mkdir(exist_ok=True)
    order = worker.call(f"{_CHILD}:write", program, str(path.resolve()))
    if isinstance(order, str):
        raise ExportError(order)
    if weights is not None:
        kinds = dict(zip(program.graph.inputs, [*program.weights.values(), *program.inputs], strict=True))
        kinds |= {node.name: node.result for node in program.graph.nodes}
        outputs = [(position, kinds[program.graph.outputs[position].name].dtype) for position in order]
        # Through memory, so that weights may share storage and a full disk is an OSError.
        content = safetensors.torch.save({k: x.clone() for k, x in weights.items()}, {"outputs": json.dumps(outputs)})
        (path / "weights.safetensors").write_bytes(content)


def with_open_sizes(program: Program, subject: Subject, captured: capturing.Captured) -> Program:
    shapes = subject.axes.shapes(subject.example, {axis: axis for axis in captured.sizes})
    inputs = [Kind(kind.dtype, tuple(shape)) for kind, shape in zip(program.inputs, shapes, strict=True)]
    return dataclasses.replace(program, inputs=inputs, constraints=tuple(map(constraint, captured.conditions)))


def least_sides(subject: Subject) -> dict[str, int]:
    return {axis: min(subject.axes.sizes.get(axis, 0) // 2, _LEAST_SIDE) for axis in SIDES}


def lower(subject: Subject, captured: capturing.Captured, path: Path, weights: bool = True) -> None:
    program, tensors = describe(captured.program, known(), subject.request.precision)
    write(with_open_sizes(program, subject, captured), tensors if weights else None, path)


def export(subject: Subject, path: Path) -> Written:
    def build(captured: capturing.Captured) -> Runner:
        lower(subject, captured, path)
        return JAX.load(path)

    worker.start()
    _, written = capturing.most_general(subject, build, least_sides(subject))
    return dataclasses.replace(written, bf16_error=_own_error(subject)) if subject.request.precision else written


def _own_error(subject: Subject) -> float:
    """How far the original moves when it multiplies in bfloat16. The program is not asked, or it could never fail."""
    exact = subject.answer(subject.example) or []
    with bfloat16_products():
        rounded = subject.answer(subject.example) or exact
    errors = (relative_error(a, b) for a, b in zip(rounded, exact, strict=True) if a.shape == b.shape)
    return min(max(errors, default=0.0), 1.0)


def _bfloat16() -> Any:
    import ml_dtypes  # which takes 0.4 s, and every bundle that is opened imports this file

    return ml_dtypes.bfloat16


def to_array(x: Tensor) -> np.ndarray:
    x = x.detach().cpu().resolve_conj()
    return x.view(torch.int16).numpy().view(_bfloat16()) if x.dtype == torch.bfloat16 else x.numpy()


def to_tensor(x: np.ndarray) -> Tensor:
    return torch.tensor(x.view(np.int16)).view(torch.bfloat16) if x.dtype == _bfloat16() else torch.tensor(x)


def open_in_child(module: str, path: Path) -> Runner:
    """`module` screens and runs the folder at `path`. It compiles once for each shape."""
    folder, token = str(path.resolve()), os.urandom(8)
    if suspect := worker.call(f"{module}:screen", folder, token):
        raise refuse(path, suspect)

    def run(*inputs: Tensor) -> list[Tensor]:
        return [to_tensor(y) for y in worker.call(f"{module}:run", folder, token, [to_array(x) for x in inputs])]

    return run


_OPENING = """\
import jax, numpy as np, pathlib, safetensors.numpy
folder = pathlib.Path({path})
program = jax.export.deserialize(bytearray((folder / "model.jax").read_bytes()))
outputs = jax.jit(program.call)(safetensors.numpy.load_file(folder / "weights.safetensors"), {arrays})"""
_load = functools.partial(open_in_child, _CHILD)
JAX = Format("jax", "XLA on the CPU", export, _load, imports=pt2.PT2.imports, untimed=UNTIMED, opening=_OPENING)

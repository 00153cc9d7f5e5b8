"""Runs in jax's child: write a training step, and run one."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from normopt.errors import ExportError
from normopt.formats.jax.graph import Graph, Kind, TrainingProgram
from normopt.formats.jax.in_child import PLATFORMS, foreign_call, specifier
from normopt.formats.jax.lowering import evaluate
from normopt.formats.jax.operators import OPERATORS, training

Arrays = dict[str, Any]
_TABLE = OPERATORS | training.ENTRIES
_steps: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {}  # those that are open: without and with gradients


def operators() -> set[str]:
    return set(_TABLE)


def _function(step: TrainingProgram, table: dict[str, Any]) -> Callable[..., Any]:
    program = step.program

    def train(parameters: Arrays, buffers: Arrays, key: Any, *inputs: Any) -> Any:
        def weight(name: str) -> Any:
            if name in step.constants:
                return jnp.asarray(step.constants[name])
            first, *others = step.names[name]
            if first in buffers or first in step.frozen:
                return lax.stop_gradient((parameters | buffers)[first])
            # Each name of a shared parameter gets the whole gradient, so that an optimiser keeps them equal.
            return sum(
                (parameters[other] - lax.stop_gradient(parameters[other]) for other in others), parameters[first]
            )

        weights = map(weight, program.weights)
        results = evaluate(program.graph, program.precision, *weights, *inputs, key, table=table)
        new = zip(step.buffers, results[len(results) - len(step.buffers) :], strict=True)
        new_buffers = {name: lax.stop_gradient(x).astype(buffers[name].dtype) for name, x in new}
        return jax.tree.map(results.__getitem__, program.outputs), new_buffers

    return train


def write(step: TrainingProgram, folder: str) -> str | None:
    """Returns what went wrong."""
    specify = specifier(step.program.constraints)
    state = ({name: specify(kind) for name, kind in kinds.items()} for kinds in (step.parameters, step.buffers))
    arguments = *state, specify(Kind("uint32", (2,))), *map(specify, step.program.inputs)
    try:
        exported = jax.export.export(jax.jit(_function(step, _TABLE)), platforms=PLATFORMS)(*arguments)
        content = exported.serialize(vjp_order=1)
    except ExportError as error:
        return str(error)
    Path(folder, "train.jax").write_bytes(content)
    return None


def read(folder: str) -> Any:
    return jax.export.deserialize(bytearray(Path(folder, "train.jax").read_bytes()))


def gradients(step: Callable[..., Any]) -> Callable[..., Any]:
    """Forward and backward, for a loss that weighs each output by `weights`, or else by one."""

    def both(parameters: Arrays, buffers: Arrays, key: Any, inputs: Sequence[Any], weights: Any = None) -> Any:
        def loss(parameters: Arrays) -> Any:
            output, new_buffers = step(parameters, buffers, key, *inputs)
            factors = jax.tree.map(jnp.ones_like, output) if weights is None else weights
            terms = jax.tree.map(lambda y, factor: jnp.real(y * factor).sum(), output, factors)
            return sum(jax.tree.leaves(terms), 0.0), (output, new_buffers)

        found, (output, new_buffers) = jax.grad(loss, has_aux=True, allow_int=True)(parameters)
        return output, new_buffers, {name: x for name, x in found.items() if x.dtype != jax.dtypes.float0}

    return both


def _keep(name: str, step: Callable[..., Any]) -> None:
    _steps[name] = jax.jit(step), jax.jit(gradients(step))


def open_file(name: str, folder: str) -> list[list[int | str]] | str:
    """Returns the shapes of its inputs. If it holds something suspect, that is returned, and it stays shut."""
    program = read(folder)
    if suspect := foreign_call(program.mlir_module()) or foreign_call(program.vjp().mlir_module()):
        return suspect
    _keep(name, program.call)
    (_, _, _, *inputs), _ = jax.tree.unflatten(program.in_tree, program.in_avals)
    return [[size if isinstance(size, int) else str(size) for size in x.shape] for x in inputs]


def _in_float64(part: Any) -> Any:
    if isinstance(part, Kind):
        dtype = "float64" if "float" in part.dtype else "complex128" if "complex" in part.dtype else part.dtype
        return Kind(dtype, part.shape)
    if isinstance(part, Graph):
        nodes = [dataclasses.replace(n, args=_in_float64(n.args), result=_in_float64(n.result)) for n in part.nodes]
        return dataclasses.replace(part, nodes=nodes)
    return list(map(_in_float64, part)) if isinstance(part, list | tuple) else part


def open_float64(name: str, step: TrainingProgram) -> None:
    """The same lowering, where rounding hides nothing."""
    program = dataclasses.replace(step.program, graph=_in_float64(step.program.graph), precision=None)
    _keep(name, _function(dataclasses.replace(step, program=program), _TABLE))


def close() -> None:
    _steps.clear()


def run(name: str, wide: bool, backward: bool, *arguments: Any) -> Any:
    with jax.enable_x64(wide):
        return jax.tree.map(np.asarray, _steps[name][backward](*arguments))


def uniform(key: np.ndarray, number: int, count: int) -> np.ndarray:
    """The numbers of one draw. They do not depend on its shape, so few sizes need compiling."""
    return np.asarray(_uniform(key, number, 1 << max(count - 1, 2**16 - 1).bit_length()))[:count]


_uniform = jax.jit(lambda key, number, count: training.uniform(key, number, [count]), static_argnums=2)

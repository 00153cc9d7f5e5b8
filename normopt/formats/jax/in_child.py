"""Runs in jax's child: write a program, and run one."""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
import safetensors.numpy

from normopt.errors import ExportError
from normopt.formats.jax.graph import Kind, Program
from normopt.formats.jax.lowering import evaluate
from normopt.formats.jax.operators import OPERATORS
from normopt.formats.jax.operators.base import dtype_of
from normopt.formats.jax.scope import symbolic_scope

PLATFORMS = ("cpu", "cuda", "rocm", "tpu")
# A custom call names native code, or a Python callback. These are the ones that stand for plain arithmetic.
_ARITHMETIC = r"shape_assertion|mhlo\.\w+|stablehlo\.dynamic_\w+|Eigh|Qr|ProductOfElementaryHouseholderReflectors"
_LEAVES_XLA = re.compile(
    rf'hlo\.custom_call(?! @(?:{_ARITHMETIC})\()(?: @"?[\w.$]+)?|hlo\.(?:send|recv|infeed|outfeed)\b'
)

jax.config.update("jax_traceback_in_locations_limit", 0)  # a location would hold this machine's paths
jax.config.update("jax_default_matmul_precision", "highest")  # for any product that does not name its own


def operators() -> set[str]:
    return set(OPERATORS)


def specifier(constraints: tuple[str, ...]) -> Callable[[Kind], Any]:
    scope = symbolic_scope(constraints)

    def specify(kind: Kind) -> Any:
        shape = jax.export.symbolic_shape(", ".join(map(str, kind.shape)), scope=scope)
        return jax.ShapeDtypeStruct(shape, dtype_of(kind.dtype))

    return specify


def write(program: Program, folder: str) -> list[int] | str:
    """Returns the position in the model's outputs of each of the program's, as jax sorts a dict; or what went wrong."""

    def model(weights: dict[str, Any], *inputs: Any) -> Any:
        outputs = evaluate(program.graph, program.precision, *map(weights.get, program.weights), *inputs)
        return jax.tree.map(outputs.__getitem__, program.outputs)

    specify = specifier(program.constraints)
    weights = {name: specify(kind) for name, kind in program.weights.items()}
    try:
        exported = jax.export.export(jax.jit(model), platforms=PLATFORMS)(weights, *map(specify, program.inputs))
    except ExportError as error:
        return str(error)
    Path(folder, "model.jax").write_bytes(exported.serialize())
    Path(folder, "model.mlir").write_text(exported.mlir_module(), "utf-8")
    return jax.tree.leaves(program.outputs)


def read(folder: str) -> Any:
    return jax.export.deserialize(bytearray(Path(folder, "model.jax").read_bytes()))


def foreign_call(text: str) -> str | None:
    """An operation in this StableHLO that is more than arithmetic."""
    return (found := _LEAVES_XLA.search(text)) and f"stable{found[0]}"


@functools.lru_cache(maxsize=1)
def _jitted(content: bytes) -> Callable[..., Any] | str:
    """By content, so that a file which is opened twice is compiled once."""
    program = jax.export.deserialize(bytearray(content))
    try:
        text = program.mlir_module()
    except jax.errors.JaxRuntimeError as error:  # each Python gets another jax, and none reads a much later one's files
        raise ValueError(f"jax {jax.__version__} cannot read the program; use the jax that wrote it") from error
    return foreign_call(text) or jax.jit(program.call)


@functools.lru_cache(maxsize=1)
def _open(folder: str, token: bytes) -> Callable[..., list[np.ndarray]] | str:
    """`token` tells one loading from another: the same folder may hold another program later."""
    model, file = _jitted(Path(folder, "model.jax").read_bytes()), Path(folder, "weights.safetensors")
    if isinstance(model, str):
        return model
    call = functools.partial(model, jax.device_put(safetensors.numpy.load_file(file)))
    with safetensors.safe_open(file, "numpy") as stored:
        places = json.loads(stored.metadata()["outputs"])

    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        outputs = sorted(zip(places, jax.tree.leaves(call(*inputs)), strict=True), key=lambda pair: pair[0][0])
        return [np.asarray(output).astype(jax.numpy.dtype(dtype)) for (_, dtype), output in outputs]

    return run


def screen(folder: str, token: bytes) -> str | None:
    """Opens the program, unless it holds something suspect, which is returned."""
    return opened if isinstance(opened := _open(folder, token), str) else None


def run(folder: str, token: bytes, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """The outputs in the model's order, and in its dtypes where those have 64 bits."""
    opened = _open(folder, token)
    assert not isinstance(opened, str), opened
    return opened(*inputs)

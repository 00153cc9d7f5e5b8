"""Runs in jax's child: finish a `stablehlo/` folder, and run one as its README says to, compiled once."""

import functools
import json
import re
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jax.extend import backend, mlir
from jax.interpreters.mlir import make_ir_context
from jaxlib.mlir import ir

from normopt.formats.jax.in_child import foreign_call

_PRODUCTS = ("stablehlo.convolution", "stablehlo.dot_general", "stablehlo.dot")


def ask_for_float32(folder: str) -> None:
    """Or a TPU would round each product's operands. torch-xla's own switch for that misses transposed convolutions."""

    def mark(operation: ir.Operation) -> ir.WalkResult:
        if operation.name in _PRODUCTS:
            operation.attributes["precision_config"] = highest
        return ir.WalkResult.ADVANCE

    file = Path(folder, "functions/forward.bytecode")
    code = file.read_bytes()
    version = re.findall(rb"StableHLO_v(\d+\.\d+\.\d+)", code)[0].decode()  # so that torch-xla can still read it
    with make_ir_context():
        module = mlir.deserialize_portable_artifact(code)
        highest = ir.ArrayAttr.get([ir.Attribute.parse("#stablehlo<precision HIGHEST>")] * 2)
        module.operation.walk(mark)
        file.with_suffix(".mlir").write_text(str(module), "utf-8")
        file.write_bytes(mlir.serialize_portable_artifact(module, version))


@functools.lru_cache(maxsize=1)
def _open(folder: str, token: bytes) -> Callable[..., list[np.ndarray]] | str:
    """`token` tells one loading from another: the same folder may hold another program later."""
    code = Path(folder, "functions/forward.bytecode").read_bytes()
    with make_ir_context():
        if suspect := foreign_call(str(mlir.deserialize_portable_artifact(code))):
            return suspect
    meta = json.loads(Path(folder, "functions/forward.meta").read_text("utf-8"))
    places = list(zip(meta["input_locations"], meta["input_signature"], strict=True))
    weights = {}
    for position, (place, kind) in enumerate(places):
        if place["type_"] != "input_arg":
            part, name = ("data", place["name"]) if place["name"] else ("constants", str(place["position"]))
            weights[position] = jax.device_put(np.load(Path(folder, part, Path(name).name)).view(kind["dtype"]))
    program = backend.get_backend().compile_and_load(code, jax.devices()[:1], backend.get_compile_options(1, 1))

    def run(*inputs: np.ndarray) -> list[np.ndarray]:
        arguments = []
        for position, (place, kind) in enumerate(places):
            x = weights[position] if position in weights else inputs[place["position"]]
            if (list(x.shape), str(x.dtype)) != (kind["shape"], kind["dtype"]):
                raise ValueError(f"it takes {kind['dtype']} {kind['shape']}, not {x.dtype} {list(x.shape)}")
            arguments.append(jax.device_put(x))
        return [np.asarray(y) for y in program.execute(arguments)]

    return run


def screen(folder: str, token: bytes) -> str | None:
    with jax.enable_x64():
        return opened if isinstance(opened := _open(folder, token), str) else None


def run(folder: str, token: bytes, inputs: list[np.ndarray]) -> list[np.ndarray]:
    with jax.enable_x64():
        opened = _open(folder, token)
        assert not isinstance(opened, str), opened
        return opened(*inputs)

"""Runs in jax's child: run a `stablehlo/` folder as its README says to. torch-xla's loader compiles on every call."""

import functools
import json
from collections.abc import Callable
from pathlib import Path

import jax
import numpy as np
from jax.extend import backend, mlir
from jax.interpreters.mlir import make_ir_context

from normopt.formats.jax.in_child import foreign_call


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

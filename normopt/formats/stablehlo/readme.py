"""The README of a StableHLO folder: the program's arguments in order, and where each one's value is."""

import json
from pathlib import Path
from typing import Any

_SERVING = """\
import json, pathlib
import jax, numpy as np
from jax.extend import backend

jax.config.update("jax_enable_x64", True)
folder = pathlib.Path("stablehlo")
meta = json.loads((folder / "functions/forward.meta").read_text())
code = (folder / "functions/forward.bytecode").read_bytes()
program = backend.get_backend().compile_and_load(code, jax.devices()[:1], backend.get_compile_options(1, 1))


def argument(place, kind):  # a weight, or the position of an input
    if place["type_"] == "input_arg":
        return place["position"]
    file = f"data/{place['name']}" if place["name"] else f"constants/{place['position']}"
    return jax.device_put(np.load(folder / file).view(kind["dtype"]))


arguments = list(map(argument, meta["input_locations"], meta["input_signature"]))


def model(*inputs):
    return program.execute([jax.device_put(inputs[a]) if isinstance(a, int) else a for a in arguments])
"""
_TEXT = """\
# StableHLO program

`functions/forward.mlir` is the program as text, and `functions/forward.bytecode` is the same as a portable artifact.
Its `main` takes the arguments below, in this order and in exactly these shapes. `functions/forward.meta` has the same
list as JSON. Each weight is a NumPy `.npy` file without the suffix. NumPy has no bfloat16, so the file of a bfloat16
weight holds its bits as int16.

To serve it, compile it once. This needs jax, but no torch, and runs on jax's first device:

```python
{serving}```

torch-xla's own `StableHLOGraphModule.load("stablehlo")(*inputs)` works too, but compiles again on every call.

## Arguments

| position | value | dtype | shape |
| --- | --- | --- | --- |
{arguments}

## Results

| position | model output | dtype | shape |
| --- | --- | --- | --- |
{results}
"""


def _origin(location: dict[str, Any]) -> str:
    if location["type_"] == "input_arg":
        return f"input {location['position']}"
    return f"`data/{location['name']}`" if location["name"] else f"`constants/{location['position']}`"


def _rows(names: list[str], signatures: list[dict[str, Any]]) -> str:
    return "\n".join(
        f"| {position} | {name} | {signature['dtype']} | {'x'.join(map(str, signature['shape'])) or 'scalar'} |"
        for position, (name, signature) in enumerate(zip(names, signatures, strict=False))
    )


def write_readme(folder: Path, output_names: list[str]) -> None:
    meta = json.loads((folder / "functions/forward.meta").read_text("utf-8"))
    arguments = _rows(list(map(_origin, meta["input_locations"])), meta["input_signature"])
    results = _rows(output_names, meta["output_signature"])
    (folder / "README.md").write_text(_TEXT.format(serving=_SERVING, arguments=arguments, results=results), "utf-8")

"""The README of a StableHLO folder: the program's arguments in order, and where each one's value is."""

import json
from pathlib import Path
from typing import Any

_TEXT = """\
# StableHLO program

`functions/forward.mlir` is the program as text, and `functions/forward.bytecode` is the same as a portable artifact.
Its `main` takes the arguments below, in this order and in exactly these shapes. `functions/forward.meta` has the same
list as JSON. Each weight is a NumPy `.npy` file without the suffix. NumPy has no bfloat16, so the file of a bfloat16
weight holds its bits as int16.

```python
from torch_xla.stablehlo import StableHLOGraphModule  # with no TPU, set PJRT_DEVICE=CPU and TPU_SKIP_MDS_QUERY=1 first

outputs = StableHLOGraphModule.load("stablehlo")(*inputs)
```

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
    (folder / "README.md").write_text(_TEXT.format(arguments=arguments, results=results), "utf-8")

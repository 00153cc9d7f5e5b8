"""Writes a program and its weights as one `.normopt` file. docs/native-file.md gives the layout."""

import json
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from normopt_runtime import kernels

# kernels/runtime/container.cpp reads these.
VERSION, METADATA_KEY, PROGRAM_TENSOR = 1, "normopt", "normopt.json"


def write(
    path: str | os.PathLike[str], table: dict[str, Any], constants: dict[str, Tensor], interface: dict[str, Any]
) -> None:
    """The same arguments give the same bytes. Raises ValueError for what no file can hold."""
    if any(step["kernel"] == "host" for step in table["steps"]):
        raise ValueError("a file cannot hold a step that calls back into torch")
    if any(view[1] == "bfloat16" for view in (*table["inputs"], *table["outputs"])):
        raise ValueError("a file's inputs and outputs cannot be bfloat16, which numpy lacks")
    if reserved := constants.keys() & {PROGRAM_TENSOR, "__metadata__"}:
        raise ValueError(f"a constant cannot be named {min(reserved)!r}")
    tensors = _apart(constants)
    checksums = {name: _checksum(tensor) for name, tensor in tensors.items()}
    program = {"table": table, "interface": interface, "checksums": checksums}
    text = json.dumps(program, separators=(",", ":"), allow_nan=False)
    tensors[PROGRAM_TENSOR] = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
    # Under one key, since safetensors writes several in a random order.
    stamp = json.dumps({"version": VERSION, "checksum": _checksum(tensors[PROGRAM_TENSOR])})
    try:
        save_file(tensors, path, {METADATA_KEY: stamp})
    except SafetensorError as error:
        raise OSError(None, str(error)) from error
    Path(path).chmod(Path(path).parent.stat().st_mode & 0o666)  # it is created for its owner alone


def _apart(constants: dict[str, Tensor]) -> dict[str, Tensor]:
    """Dense, and each in memory of its own, as safetensors demands."""
    tensors, storages = {}, set()
    for name, constant in constants.items():
        tensor = constant.detach().cpu().resolve_neg().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    return tensors


def _checksum(tensor: Tensor) -> str:
    elements = tensor.as_strided([tensor.numel()], [1])
    return f"{kernels.load().checksum(elements.view(torch.uint8).numpy()):016x}"

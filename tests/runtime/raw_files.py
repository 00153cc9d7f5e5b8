"""Takes a `.normopt` file apart and puts it together, from docs/native-file.md alone. It needs no torch."""

import json
from pathlib import Path

import numpy as np


def checksum(data):
    z = np.frombuffer(data + bytes(-len(data) % 8), "<u8")
    z = z + np.arange(1, len(z) + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ z >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ z >> 27) * np.uint64(0x94D049BB133111EB)
    return f"{(int((z ^ z >> 31).sum()) + len(data)) % 2**64:016x}"


def split(data):
    """A safetensors file's header, and the bytes after it."""
    start = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:start]), data[start:]


def join(header, body):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def read(path):
    """The program, and each constant's bytes."""
    header, body = split(Path(path).read_bytes())
    tensors = {name: body[slice(*entry["data_offsets"])] for name, entry in header.items() if name != "__metadata__"}
    return json.loads(tensors.pop("normopt.json")), tensors


def assemble(program, tensors, version=1):
    """A file's bytes, with the right checksums."""
    if isinstance(program, dict):
        program = json.dumps(program | {"checksums": {name: checksum(data) for name, data in tensors.items()}}).encode()
    header = {"__metadata__": {"normopt": json.dumps({"version": version, "checksum": checksum(program)})}}
    tensors, end = tensors | {"normopt.json": program}, 0
    for name, data in tensors.items():
        header[name] = {"dtype": "U8", "shape": [len(data)], "data_offsets": [end, end := end + len(data)]}
    return join(header, b"".join(tensors.values()))

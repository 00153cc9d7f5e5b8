"""Reads the safetensors container of a `.normopt` file, up to its weights. docs/native-file.md gives the layout."""

import json
import os
import stat
from collections.abc import Callable
from typing import Any, NamedTuple

from normopt_runtime.errors import BadFile

FILE_NAME = "model.normopt"
VERSION = 1
METADATA_KEY = "normopt"
PROGRAM_TENSOR = "normopt.json"
_MOST_JSON_BYTES = 100_000_000  # safetensors' own limit on a header
_WRITE_ONE = "Write one with `normopt convert MODEL --format native`."


class Contents(NamedTuple):
    table: dict[str, Any]
    interface: dict[str, Any]
    tensors: dict[str, tuple[int, int, int]]  # each one's offset in the file, bytes and checksum


def find(path: str | os.PathLike[str]) -> str:
    """The file that `path` stands for."""
    file = os.fsdecode(path)
    if os.path.isdir(file):
        folder, file = file, os.path.join(file, FILE_NAME)
        if not os.path.exists(file):
            raise BadFile(f"{folder} is a folder with no {FILE_NAME}. {_WRITE_ONE}")
    if not stat.S_ISREG(os.stat(file).st_mode):  # opening a pipe would wait
        raise BadFile(f"{file} is not a regular file")
    return file


def read(file: str, descriptor: int, checksum: Callable[[bytes], int]) -> Contents:
    """Raises `BadFile` for a file of another kind or version, and ValueError for a damaged one."""
    header, start = _read_header(file, descriptor)
    metadata = header.pop("__metadata__", None)
    if not isinstance(metadata, dict) or METADATA_KEY not in metadata:
        raise BadFile(f"{file} is a safetensors file with no program in it. {_WRITE_ONE}")
    stamp = _parse(field(metadata, METADATA_KEY, str), "the header")
    if (version := field(stamp, "version", int)) > VERSION:
        raise BadFile(f"{file} is of version {version}, and this runtime reads up to {VERSION}. Upgrade normopt.")
    if version < 1:
        raise ValueError(f"there is no version {version}")

    spans = _spans(header, start, os.fstat(descriptor).st_size)
    offset, size = field(spans, PROGRAM_TENSOR, tuple)
    del spans[PROGRAM_TENSOR]
    if size > _MOST_JSON_BYTES:
        raise ValueError(f"the program has {size:,} bytes, and the limit is {_MOST_JSON_BYTES:,}")
    text = os.pread(descriptor, size, offset)
    if checksum(text) != int(field(stamp, "checksum", str), 16):
        raise ValueError("the program's checksum is wrong")
    program = _parse(text, "the program")
    sums = field(program, "checksums", dict)
    tensors = {name: (*span, int(field(sums, name, str), 16)) for name, span in spans.items()}
    return Contents(field(program, "table", dict), field(program, "interface", dict), tensors)


def field(entry: Any, key: str, kind: type, default: Any = None) -> Any:
    """`entry[key]`, which must be of exactly that kind."""
    value = entry.get(key, default) if isinstance(entry, dict) else None
    if type(value) is not kind:
        raise ValueError(f"{key!r:.80} is missing, or is no {kind.__name__}")
    return value


def _read_header(file: str, descriptor: int) -> tuple[dict[str, Any], int]:
    first = os.pread(descriptor, 9, 0)
    size = int.from_bytes(first[:8], "little")
    if first[8:] != b"{" or size > _MOST_JSON_BYTES:
        kind = "an ONNX file, " if file.endswith(".onnx") else "" if first else "empty, and "
        raise BadFile(f"{file} is {kind}not a .normopt file. {_WRITE_ONE}")
    if 8 + size > os.fstat(descriptor).st_size:
        raise ValueError("it is truncated within its header")
    return _parse(os.pread(descriptor, size, 8), "the header"), 8 + size


def _parse(text: str | bytes, what: str) -> Any:
    try:
        return json.loads(text if isinstance(text, str) else text.decode())
    except (ValueError, RecursionError):
        raise ValueError(f"{what} is not JSON, or is nested too deeply") from None


def _spans(header: dict[str, Any], start: int, file_size: int) -> dict[str, tuple[int, int]]:
    """Each tensor's offset and bytes. They must cover the rest of the file, each byte once."""
    spans = {}
    for name, entry in header.items():
        ends = field(entry, "data_offsets", list)
        if [type(end) for end in ends] != [int, int] or ends[0] > ends[1]:
            raise ValueError(f"the tensor {name!r:.80} has no place")
        spans[name] = start + ends[0], ends[1] - ends[0]
    end = start
    for offset, size in sorted(spans.values()):
        if offset != end:
            raise ValueError("its tensors overlap, or leave a gap")
        end += size
    if end != file_size:
        raise ValueError(f"it {'is truncated: it ' * (file_size < end)}has {file_size:,} bytes, not {end:,}")
    return spans

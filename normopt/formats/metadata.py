"""Read what normopt has recorded in a file. The file may come from anywhere."""

import contextlib
import json
import zipfile
from pathlib import Path
from typing import Any

import normopt_runtime

_KEYS = ("source", "preprocessing")
_MOST_BYTES = 1 << 20


def recorded_in(path: Path) -> dict[str, dict[str, Any]]:
    """Each of `source` and `preprocessing` that it has."""
    found = {}
    for key, text in _texts(path).items():
        with contextlib.suppress(ValueError, RecursionError):
            if key in _KEYS and isinstance(table := json.loads(text), dict):
                found[key] = table
    return found


def _texts(path: Path) -> dict[str, Any]:
    if path.suffix.lower() == ".onnx":
        import onnx

        model = onnx.load(path, format="protobuf", load_external_data=False)
        return {entry.key: entry.value for entry in model.metadata_props}
    if path.suffix.lower() == ".normopt":
        native = normopt_runtime.load(path)
        return {key: json.dumps(getattr(native, key)) for key in _KEYS}
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:  # pt2 and TorchScript both have a folder of extra files
        extras = [x for x in archive.infolist() if Path(x.filename).parent.name == "extra"]
        return {Path(x.filename).name: archive.read(x) for x in extras if x.file_size < _MOST_BYTES}

"""Read JSON that normopt wrote, but that may have been damaged or replaced since."""

import json
from pathlib import Path
from typing import Any

from normopt.toml_files import levels

MOST_BYTES, MOST_LEVELS = 64 << 20, 100


def read_json(path: Path) -> Any:
    """Raises OSError or ValueError, with the cause."""
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ValueError(f"it is larger than the limit of {MOST_BYTES >> 20} MiB")
    try:
        document = json.loads(data)
        if all(depth <= MOST_LEVELS for depth, _ in enumerate(levels(document))):
            return document
    except RecursionError:
        pass
    raise ValueError(f"it nests deeper than the limit of {MOST_LEVELS} levels")

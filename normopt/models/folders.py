"""The files in a user's folder, and their names."""

import os
from collections.abc import Iterator
from pathlib import Path

IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".webp", ".bmp")


def printable(name: str | os.PathLike[str]) -> str:
    """A file name as text that any report can hold, whatever its bytes are."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def files_in(folder: Path, seen: set[Path] | None = None) -> Iterator[Path]:
    """The files under a folder, in order, without hidden ones. Links are followed, to each folder once.

    A folder that cannot be listed comes as if it were a file, so that it is counted among the unreadable ones.
    """
    seen = set(folder.resolve().parents) if seen is None else seen
    if folder.resolve() in seen:
        return
    seen.add(folder.resolve())
    try:
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))
    except OSError:
        yield folder
        return
    for path in sorted(paths, key=os.path.isdir):
        yield from files_in(path, seen) if os.path.isdir(path) else [path]

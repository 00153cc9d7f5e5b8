"""Keep the user's own files when the bundle around them is replaced."""

import itertools
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from normopt.bundle.manifest import MANIFEST, PROBES, REPORTS, ROUNDED, WEIGHTS, checksum, is_damaged, recorded
from normopt.formats import FORMATS


def carry(files: Iterable[Path], place: Path, folder: Path) -> None:
    """Copy these files, which are given by their paths within `place`, to the same paths within `folder`."""
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(place / name, folder / name, follow_symlinks=False)


def set_aside(files: list[Path], place: Path, staging: Path) -> tuple[list[Path], str | None]:
    """Of the `files` in `place`, those that the user added and that can stay where they are; and a notice.

    One that is in the way of the new bundle, or that the user changed in the old, is copied to a folder in `staging`.
    Only a file with the checksum that the manifest records is normopt's to delete.
    """
    damaged = is_damaged(place)
    written = _guessed(files) if damaged else recorded(place) or {}
    added = [name for name in files if name.as_posix() not in written and name != Path(MANIFEST)]
    changed = [name for name in files if name.as_posix() in written and not _is_as_written(place, name, written)]
    aside = changed + [name for name in added if _is_taken(staging, name)]
    if not aside:
        return added, None
    folders = (f"kept-{number}" for number in itertools.count(1))
    folder = next(name for name in folders if not os.path.lexists(place / name))
    weights = {name.with_name(f"{name.name}.data") for name in aside}  # those of a large ONNX file
    carry([*aside, *weights.intersection(files).difference(aside)], place, staging / folder)
    if damaged:  # from here on it is replaced as any bundle is, also by a later run if this one is cut short
        stub = {"format_version": 1, "libraries": {"normopt": "unknown"}, "checksums": written}
        (place / MANIFEST).unlink(missing_ok=True)
        (place / MANIFEST).write_text(json.dumps(stub), "utf-8")
    names = ", ".join(name.as_posix() for name in aside[:3]) + ", ..." * (len(aside) > 3)
    notice = f"Files that may be your own were in the way of the new bundle, and are now in its {folder}/: {names}."
    return sorted(set(added).difference(aside)), notice


def _guessed(files: list[Path]) -> dict[str, str]:
    """Those that a bundle can have. None may stay in place, where an old export would pass for the new one's."""
    paths = [FORMATS[name].path for name in FORMATS]
    usual = {MANIFEST, WEIGHTS, PROBES, ROUNDED, *REPORTS, *paths, *(f"{path}.data" for path in paths)}
    return {name.as_posix(): "unknown" for name in files if name.parts[0] in usual}


def _is_as_written(place: Path, name: Path, written: dict[str, str]) -> bool:
    return not (place / name).is_symlink() and checksum(place / name) == written[name.as_posix()]


def _is_taken(staging: Path, name: Path) -> bool:
    return (staging / name).exists() or any((staging / folder).is_file() for folder in name.parents)

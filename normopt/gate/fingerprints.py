"""Checksums that tell whether a result still stands for the same model, code and libraries."""

import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import platform
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from normopt.bundle.manifest import checksum, library_versions
from normopt.models.folders import files_in


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()


def path_digest(path: Path) -> str:
    """Of a file, or of every file in a folder."""
    try:
        if path.is_dir():
            return digest({str(file): checksum(file) for file in files_in(path) if file.is_file()})
        return checksum(path)
    except OSError:
        return "unreadable"


def _own_files(suffix: str) -> Iterator[tuple[str, Path]]:
    # They lie apart in an editable install.
    for package in ("normopt", "normopt.kernels", "normopt.sample_models", "normopt_runtime"):
        spec = importlib.util.find_spec(package)
        for folder in map(Path, (spec and spec.submodule_search_locations) or ()):
            for file in folder.rglob(f"*{suffix}"):
                yield ".".join((package, *file.relative_to(folder).parts)), file


def code_digest(suffix: str = ".py") -> str:
    """normopt's own version number does not change while someone edits it."""
    return digest({name: checksum(file) for name, file in _own_files(suffix)})[:12]


@functools.cache
def libraries() -> dict[str, str]:
    python = ".".join(platform.python_version_tuple()[:2])
    return library_versions() | {"numpy": importlib.metadata.version("numpy"), "python": python}


def changes(old: dict[str, str], new: dict[str, str]) -> str:
    """The versions that differ, in words."""
    names = [name for name in old | new if old.get(name) != new.get(name)]
    return ", ".join(f"{name} {old.get(name, 'absent')} -> {new.get(name, 'absent')}" for name in names)

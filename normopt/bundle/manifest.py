"""`manifest.json`. A bundle may come from anywhere, so nothing in it is taken on trust."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import mmap
import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from normopt.errors import InputError, summary
from normopt.json_files import read_json

FORMAT_VERSION = 2  # which only a bundle with a lower precision needs
MANIFEST, WEIGHTS, PROBES = "manifest.json", "source.safetensors", "probes.safetensors"
ROUNDED = "rounded.safetensors"
REPORTS = "report.json", "report.html"
INCOMING = ".normopt-incoming"  # within a folder that cannot be renamed: a bundle whose files are being moved in
_MOST_FILES, _MOST_PROBES = 20_000, 16
_LIBRARIES: tuple[str, ...] = ("normopt", "torch", "torchvision", "timm", "onnx", "onnxruntime", "onnxscript")
_LIBRARIES += ("jax", "torch-xla", "libtpu")


@dataclass(frozen=True)
class Manifest:
    format_version: int
    model: str
    source: dict[str, Any]  # kind, name and arguments
    weights: str
    target: str
    dtype: str
    train: bool
    recipe: dict[str, Any]
    preprocessing: dict[str, Any] | None
    probes: dict[str, Any]
    exports: dict[str, Any]  # by format: the shapes that the file takes
    libraries: dict[str, str]
    checksums: dict[str, str]  # SHA-256 of every other file, by its path within the bundle
    precision: dict[str, Any] | None = None
    state: dict[str, Any] | None = None  # of the original, besides its weights and buffers
    fingerprint: str | None = None  # of the conversion, if it was made by the command line
    keep_outputs: list[str] | None = None
    labels: list[str] | None = None

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_text(json.dumps(dataclasses.asdict(self), indent=2) + "\n", "utf-8")

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / MANIFEST
        if not path.is_file():
            if (folder / INCOMING).is_dir():
                raise InputError(
                    f"{folder} is being published, or that was cut short. Convert the model again, with --force."
                )
            if is_damaged(folder):
                raise InputError(f"{folder} is not a bundle: it has no {MANIFEST}. {_repair(folder)}")
            cause = f"it has no {MANIFEST}" if folder.is_dir() else "there is no such folder"
            raise InputError(f"{folder} is not a bundle: {cause}. `normopt convert` writes one.")
        try:
            table = read_json(path)
            if (version := table["format_version"]) > FORMAT_VERSION:
                raise InputError(
                    f"{folder} has bundle format {version}, which is newer than this normopt reads "
                    f"({FORMAT_VERSION}). Upgrade normopt."
                )
            names = [field.name for field in dataclasses.fields(cls) if field.default is dataclasses.MISSING]
            names += ["precision"] * (version > 1)
            names += table.keys() & {"state", "fingerprint", "keep_outputs", "labels"}
            manifest = cls(**{name: table[name] for name in names})
            for what, most in (("checksums", _MOST_FILES), ("probes", _MOST_PROBES)):
                if (count := len(table[what])) > most:
                    raise ValueError(f"it has {count:,} {what}, and the limit is {most:,}")
            outside = [name for name, _ in manifest.checksums.items() if not _stays_inside(folder, name)]
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise damaged(folder, error) from error
        if outside:
            raise InputError(f"{path} names {outside[0]}, which is outside the bundle. {_repair(folder)}")
        return manifest

    def altered_files(self, folder: Path, names: Iterable[str] | None = None) -> dict[str, str]:
        """What is wrong with each file that is not as it was written."""
        problems = {}
        for name in self.checksums if names is None else names:
            if not (folder / name).is_file():
                problems[name] = f"{name} is missing from the bundle."
            elif checksum(folder / name) != self.checksums.get(name):
                problems[name] = f"{name} has changed since it was written: its checksum is not the manifest's."
        return problems


def damaged(folder: Path, error: Exception) -> InputError:
    return InputError(f"{folder / MANIFEST} is damaged ({summary(error)}). {_repair(folder)}")


def _repair(folder: Path) -> str:
    if recorded(folder) is None and not is_damaged(folder):
        return "Convert the model again, into another folder."
    return f"Convert the model again, with: -o {shlex.quote(str(folder))} --force"


def _stays_inside(folder: Path, name: str) -> bool:
    if PureWindowsPath(name).anchor or ".." in PurePosixPath(name.replace("\\", "/")).parts:
        return False
    return (folder / name).resolve().is_relative_to(folder.resolve())  # also catches a link


def recorded(folder: Path) -> dict[str, str] | None:
    """The checksums that the manifest in `folder` lists, or None if that is not a bundle's of any version."""
    try:
        table = read_json(folder / MANIFEST)
        return {**table["checksums"]} if "format_version" in table and "normopt" in table["libraries"] else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def bundle_files(folder: Path) -> set[str] | None:
    """The files that the bundle in `folder` consists of, or None if it has no bundle's manifest."""
    return None if (files := recorded(folder)) is None else {MANIFEST, *files}


def is_damaged(folder: Path) -> bool:
    """Whether it is a bundle whose manifest is lost, or no longer tells which files are its own."""
    return all(os.path.isfile(folder / name) for name in (WEIGHTS, PROBES)) and recorded(folder) is None


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        if path.name == WEIGHTS:  # in one call, so that a thread need not wait for the GIL after each block
            with contextlib.suppress(OSError, ValueError), mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return hashlib.sha256(data).hexdigest()
        return hashlib.file_digest(file, "sha256").hexdigest()


def checksums(folder: Path) -> dict[str, str]:
    return {path.relative_to(folder).as_posix(): checksum(path) for path in sorted(folder.rglob("*")) if path.is_file()}


def library_versions() -> dict[str, str]:
    versions = {"normopt": "unknown"}
    for name in _LIBRARIES:
        for distribution in importlib.metadata.distributions(name=name):
            versions[name] = distribution.version
            break
    return versions

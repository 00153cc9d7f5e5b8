"""Put a finished bundle in place in one step. Whatever stops the process, the old bundle or the new one is whole."""

import contextlib
import ctypes
import fcntl
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from normopt.bundle.manifest import bundle_files
from normopt.errors import InputError

_STAGING = ".normopt-staging-"


def require_available(destination: Path, force: bool) -> None:
    """Refuse a destination that holds anything but a bundle, or a bundle without `force`."""
    try:
        if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
            parent = next(parent for parent in destination.resolve().parents if parent.exists())
            if not parent.is_dir() or not os.access(parent, os.W_OK):
                raise InputError(f"Cannot write {destination}: {parent} is not a folder that can be written to.")
            return
    except OSError as error:
        raise InputError(f"Cannot write {destination}: {error.strerror}.") from error
    if bundle_files(destination) is None:
        raise InputError(f"{destination} exists and is not a bundle, so it is left alone. Choose another folder.")
    if not force:
        raise InputError(f"{destination} already holds a bundle. Replace it with --force, or choose another folder.")


@contextlib.contextmanager
def _locked(folder: Path, wait: bool = True) -> Iterator[None]:
    """The kernel releases the lock when its process dies."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except OSError:
            if not wait:  # otherwise this file system has no locks, and the renames are still safe without
                raise
        yield
    finally:
        os.close(handle)


@contextlib.contextmanager
def staged(destination: Path, force: bool) -> Iterator[Path]:
    """A hidden folder to write into. It becomes `destination` if the block ends normally, and is removed otherwise."""
    require_available(destination, force)
    place = destination.resolve()
    staging = place.with_name(f".{place.name[:100]}{_STAGING}{secrets.token_hex(4)}")
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as held:
            with _locked(place.parent):
                _sweep(place)
                staging.mkdir()
                held.enter_context(_locked(staging))
            yield staging
            for path in (*staging.rglob("*"), staging):
                _sync(path)
            with _locked(place.parent):
                require_available(destination, force)  # another conversion may have finished meanwhile
                _move_in(staging, place)
                _sync(place.parent)
    except OSError as error:
        raise InputError(
            f"Cannot write {destination}: {error.strerror or error}. Free some space, or choose another folder. "
            "What was there is unchanged."
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _sweep(place: Path) -> None:
    """Clear up after conversions that were killed. A running one holds the lock on its folder."""
    for leftover in place.parent.glob(f".{glob.escape(place.name[:100])}{_STAGING}*"):
        with contextlib.suppress(OSError), _locked(leftover, wait=False):
            if leftover.suffix == ".old" and not place.exists():
                leftover.rename(place)
            else:
                shutil.rmtree(leftover)


def _sync(path: Path) -> None:
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def _move_in(staging: Path, place: Path) -> None:
    """Afterwards, `staging` holds the old bundle if there was one."""
    owned = bundle_files(place)
    if owned is None:
        staging.rename(place)
        return
    for path in place.rglob("*"):  # files that the user put into the old bundle go on living in the new one
        name = path.relative_to(place)
        if (path.is_symlink() or path.is_file()) and name.as_posix() not in owned and not (staging / name).exists():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(path, staging / name, follow_symlinks=False)
    if not _exchange(staging, place):
        aside = staging.with_name(f"{staging.name}.old")
        try:
            place.rename(aside)
            staging.rename(place)
        finally:
            if aside.exists():
                aside.rename(staging if place.exists() else place)


def _exchange(a: Path, b: Path) -> bool:
    """Swap two folders atomically, where Linux or macOS and the file system can."""
    libc = ctypes.CDLL(None)
    current_folder, swap = -100, 2  # AT_FDCWD; RENAME_EXCHANGE and RENAME_SWAP
    if hasattr(libc, "renameat2"):
        return libc.renameat2(current_folder, os.fsencode(a), current_folder, os.fsencode(b), swap) == 0
    return hasattr(libc, "renamex_np") and libc.renamex_np(os.fsencode(a), os.fsencode(b), swap) == 0

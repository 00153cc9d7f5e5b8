"""Put a finished bundle in place in one step. Whatever stops the process, the old bundle or the new one is whole.

A folder that cannot be renamed, such as a mount point, gets the files one by one, in a way that a later run completes.
"""

import contextlib
import ctypes
import errno
import fcntl
import glob
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

from normopt.bundle.keeping import carry, set_aside
from normopt.bundle.manifest import INCOMING, MANIFEST, bundle_files, is_damaged
from normopt.errors import InputError, cannot_write
from normopt.models.folders import printable

_STAGING = ".normopt-staging-"
_LOST = "lost+found"  # a new ext4 volume comes with it


class Occupied(InputError):
    """The destination holds a bundle that may not be replaced."""


def is_vacant(destination: Path) -> bool:
    """Raises InputError if that cannot be told."""
    try:
        return not destination.exists() or (destination.is_dir() and all(map(_is_incidental, destination.iterdir())))
    except OSError as error:
        raise InputError(f"Cannot write {destination}: {error.strerror}.") from error


def require_available(destination: Path, force: bool) -> None:
    """Refuse a destination that holds anything but a bundle, or a bundle without `force`."""
    if (name := printable(os.path.realpath(destination))).encode() != os.fsencode(os.path.realpath(destination)):
        raise InputError(f"Cannot write {name}: torch and safetensors open only UTF-8 paths. Choose another folder.")
    try:
        if is_vacant(destination):
            place = destination.resolve()
            parent = next(parent for parent in place.parents if parent.exists())
            if not os.access(place, os.W_OK) and not (parent.is_dir() and os.access(parent, os.W_OK)):
                raise InputError(f"Cannot write {destination}: {parent} is not a folder that can be written to.")
            return
    except OSError as error:
        raise InputError(f"Cannot write {destination}: {error.strerror}.") from error
    if not (bundle_files(destination) or bundle_files(destination / INCOMING) or is_damaged(destination)):
        raise InputError(f"{destination} exists and is not a bundle, so it is left alone. Choose another folder.")
    if not force:
        raise Occupied(f"{destination} already holds a bundle. Replace it with --force, or choose another folder.")


def _is_incidental(path: Path) -> bool:
    """What a folder may hold and still count as empty."""
    return path.name == _LOST or path.name.startswith(_STAGING)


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
def _exclusive(place: Path) -> Iterator[None]:
    """Containers that share a volume have the folder in common, but not its parent."""
    with _locked(place.parent), _locked(place) if place.is_dir() else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def staged(destination: Path, force: bool, notices: list[str] | None = None) -> Iterator[Path]:
    """A hidden folder to write into. It becomes `destination` if the block ends normally, and is removed otherwise.

    `notices` is told of any file of the user's that had to move.
    """
    require_available(destination, force)
    place = destination.resolve()
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as held:
            with _exclusive(place):
                _sweep(place)
                staging = _make_staging(place)
                held.callback(shutil.rmtree, staging, ignore_errors=True)
                held.enter_context(_locked(staging))
            yield staging
            for path in (*staging.rglob("*"), staging):
                _sync(path)
            with _exclusive(place):
                _settle(place)
                require_available(destination, force)  # another conversion may have finished meanwhile
                added, notice = set_aside(_files(place), place, staging)
                for path in (*staging.rglob("*"), staging) if notice else ():
                    _sync(path)
                if staging.parent == place or not _swapped(staging, place, added):
                    _fill(staging, place)
                _sync(staging.parent)
            if notice and notices is not None:
                notices.append(notice)
    except OSError as error:
        begun = os.path.exists(place / INCOMING)
        outcome = "The next conversion to it completes the bundle." if begun else "What was there is unchanged."
        raise cannot_write(destination, error, outcome) from error


def _files(place: Path) -> list[Path]:
    """By their paths within it."""
    names = (path.relative_to(place) for path in sorted(place.rglob("*")) if path.is_symlink() or path.is_file())
    return [name for name in names if not _is_incidental(Path(name.parts[0]))]


def _swapped(staging: Path, place: Path, added: list[Path]) -> bool:
    """False for a folder that turns out to stay where it is, as one does that is mounted in another container."""
    try:
        _move_in(staging, place, added)
    except OSError as error:
        if error.errno in (errno.EBUSY, errno.EXDEV, errno.EPERM) and place.is_dir():
            return False
        raise
    return True


def _fill(staging: Path, place: Path) -> None:
    try:
        staging.rename(place / INCOMING)
        _settle(place)
    except KeyboardInterrupt:
        _settle(place)
        raise


def _make_staging(place: Path) -> Path:
    """Beside `place` if it can be swapped in from there, and otherwise inside it."""
    inside = place / f"{_STAGING}{secrets.token_hex(4)}"
    beside = place.with_name(f".{place.name[:100]}{inside.name}")
    if not os.access(place, os.W_OK):
        if os.path.ismount(place):  # a read-only volume, which is to fail now rather than after the work
            inside.mkdir()
        beside.mkdir()
        return beside
    inside.mkdir()
    # A swap would leave the user's shell in a deleted folder, or lose the file system's own.
    if place.samefile(os.curdir) or (place / _LOST).exists():
        return inside
    try:
        return inside.rename(beside)  # only trying shows a bind mount, which has its parent's device
    except OSError:
        return inside


def _sweep(place: Path) -> None:
    """Clear up after conversions that were killed. A running one holds the lock on its folder."""
    _settle(place)
    for leftover in (*place.parent.glob(f".{glob.escape(place.name[:100])}{_STAGING}*"), *place.glob(f"{_STAGING}*")):
        with contextlib.suppress(OSError), _locked(leftover, wait=False):
            if leftover.suffix == ".old" and not place.exists():
                leftover.rename(place)
            else:
                shutil.rmtree(leftover)


def _settle(place: Path) -> None:
    """Move the files of the incoming bundle into place, if there is one. This can be cut short and run again.

    The old manifest goes before any new file comes, and the new one comes last, so a mixture never opens.
    """
    incoming = place / INCOMING
    if incoming.is_symlink() or not incoming.is_dir():
        return
    if new := bundle_files(incoming):
        _sync(place)
        stale = (bundle_files(place) or set()) - new
        for path in [path for path in place.rglob("*") if path.relative_to(place).as_posix() in stale]:
            path.unlink()
            with contextlib.suppress(OSError):
                os.removedirs(path.parent)  # as far as they are empty, which `place` is not
        (place / MANIFEST).unlink(missing_ok=True)
        _sync(place)
        for path in [path for path in incoming.iterdir() if path.name != MANIFEST]:
            _merge(path, place / path.name)
        _sync(place)
        (incoming / MANIFEST).rename(place / MANIFEST)
    shutil.rmtree(incoming)


def _merge(source: Path, target: Path) -> None:
    """Move a file or folder, and keep what else the folders at `target` hold."""
    if source.is_dir() and not source.is_symlink():
        if target.is_dir() and not target.is_symlink():
            for path in list(source.iterdir()):
                _merge(path, target / path.name)
            _sync(target)
            return
        target.unlink(missing_ok=True)
    elif target.is_dir() and not target.is_symlink():  # its files have been set aside
        shutil.rmtree(target)
    source.rename(target)


def _sync(path: Path) -> None:
    if path.is_symlink():  # which may lead nowhere
        return
    handle = os.open(path, os.O_RDONLY)
    try:
        os.fsync(handle)
    finally:
        os.close(handle)


def exchange(a: Path, b: Path) -> bool:
    """Swap two bundles in one folder. False if one of them is no bundle, or cannot be renamed."""
    with contextlib.suppress(OSError), _locked(a.parent):
        if bundle_files(a) is None or bundle_files(b) is None:
            return False
        if not _exchange(a, b):
            aside = b.rename(b.with_name(f"{b.name}.{secrets.token_hex(4)}"))
            a.rename(b)
            aside.rename(a)
        return True
    return False


def _move_in(staging: Path, place: Path, added: list[Path]) -> None:
    """Afterwards, `staging` holds the old bundle if there was one. The `added` files go on living in the new one."""
    if bundle_files(place) is None:
        staging.rename(place)
        return
    carry(added, place, staging)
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

"""The errors that normopt raises on purpose. Each carries the exit status that the command line gives it."""

import difflib
import errno
from collections.abc import Iterable
from typing import Any


class NormoptError(Exception):
    """Base class. The message names the cause and the way out; `report` holds what was found so far, if anything."""

    exit_code = 2

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class InputError(NormoptError, ValueError):
    """A bad argument, model, recipe, checkpoint or bundle."""


class CheckFailed(NormoptError):
    """A result differs from the original, or a bundle from its manifest."""

    exit_code = 1


class ExportError(CheckFailed):
    """The model cannot be written in a format, or the format's runtime cannot run it."""


class BackendMissing(NormoptError):
    """A format was asked for whose library is not installed."""

    exit_code = 3


def unknown(kind: str, name: str, valid: Iterable[str], where: str = "") -> InputError:
    """The error for a misspelt name: the nearest valid one, and all of them when they are few."""
    names = sorted(valid)
    message = f"{where + ': ' if where else ''}unknown {kind} '{name}'."
    by_lower = {candidate.lower(): candidate for candidate in names}
    if nearest := difflib.get_close_matches(name.lower(), by_lower, n=1, cutoff=0.5):
        message += f" Did you mean '{by_lower[nearest[0]]}'?"
    if 0 < len(names) <= 16:
        message += f" Choose from: {', '.join(names)}."
    return InputError(message)


def choose(kind: str, name: str, valid: Iterable[str], where: str = "") -> str:
    """The valid name that `name` spells, whatever its letter case and its choice of '-' or '_'."""
    names = list(valid)
    for candidate in names:
        if candidate.lower().replace("_", "-") == name.strip().lower().replace("_", "-"):
            return candidate
    raise unknown(kind, name, names, where)


def require_at_most(count: int, limit: int, what: str, where: str, advice: str) -> None:
    """For what would otherwise take minutes or gigabytes to fail."""
    if count > limit:
        raise InputError(f"{where} has {count:,} {what}, and the limit is {limit:,}. {advice}")


def cannot_write(path: object, error: OSError, outcome: str = "") -> InputError:
    """`outcome` says what has become of that which was there."""
    advice = {
        **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), "Make it writable"),
        **dict.fromkeys((errno.EBUSY, errno.EXDEV), "Mount the folder around it instead"),
    }.get(error.errno or 0, "Free some space")
    return InputError(
        f"Cannot write {path}: {error.strerror or error}. {advice}, or choose another place. {outcome}".strip()
    )


def summary(error: BaseException) -> str:
    """One line about an exception from another library."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    text = f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
    return text if len(text) <= 240 else text[:237] + "..."


def is_out_of_memory(error: BaseException | str) -> bool:
    """Of a GPU. Only torch's own allocator has a class for that; the driver, cuBLAS, cuDNN and Triton just say so."""
    text = error if isinstance(error, str) else summary(error)
    return any(sign in text for sign in ("OutOfMemoryError", "out of memory", "_ALLOC_FAILED", "_ALLOCATION_FAILED"))

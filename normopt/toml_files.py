"""Read TOML that people write: as any editor saves it, with keys in any case, and with errors that name the place."""

import codecs
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from normopt.errors import InputError, choose

_KINDS = {list: "a list", dict: "a table", str: "a string", bool: "true or false", int: "a whole number"}


def read_text(path: Path, what: str, advice: str = "") -> str:
    """`advice` follows the error for a file that cannot be opened."""
    try:
        data = path.read_bytes()
        encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}. {advice}".strip()) from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save the {what} as UTF-8.") from None


def parse(text: str, where: str, advice: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{where} is not valid TOML: {error}. {advice}") from None


def with_keys(table: Mapping[str, Any], valid: Iterable[str], where: str) -> dict[str, Any]:
    """The table under the valid spellings of its keys."""
    renamed = {choose("key", key, valid, where): value for key, value in table.items()}
    if len(renamed) < len(table):
        raise InputError(f"{where}: a key is given twice, in different spellings: {', '.join(table)}.")
    return renamed


def typed(table: Mapping[str, Any], key: str, kind: type, default: Any, where: str) -> Any:
    value = table.get(key, default)
    if key in table and type(value) is not kind:
        raise InputError(f"{where}: '{key}' must be {_KINDS.get(kind, kind.__name__)}, not {value!r}.")
    return value

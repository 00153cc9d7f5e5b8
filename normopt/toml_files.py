"""Read TOML that people write: as any editor saves it, with keys in any case, and with errors that name the place."""

import codecs
import re
import tomllib
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from normopt.errors import InputError, choose, require_at_most

MOST_BYTES, MOST_LEVELS, MOST_ITEMS = 4 << 20, 32, 10_000
# tomllib takes quadratic time and memory over a key such as a.b.c, so one that is too deep must not reach it.
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MOST_LEVELS + 1}}}""")
_KINDS = {list: "a list", dict: "a table", str: "a string", bool: "true or false", int: "a whole number"}


def read_text(path: Path, what: str, advice: str = "") -> str:
    """`advice` follows the error for a file that cannot be opened."""
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
        if len(data) > MOST_BYTES:
            raise InputError(
                f"{path} is larger than the {MOST_BYTES >> 20} MiB that a {what} may have. Is it the right file?"
            )
        encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        raise InputError(f"Cannot read the {what} {path}: {error.strerror}. {advice}".strip()) from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save the {what} as UTF-8.") from None


def parse(text: str, where: str, advice: str) -> dict[str, Any]:
    deep = InputError(f"{where} nests lists or tables more than {MOST_LEVELS} deep, which is the limit. {advice}")
    huge = InputError(f"{where} has a whole number that does not fit in 64 bits, which is the limit. {advice}")
    if _DEEP_KEY.search(text):
        raise deep
    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{where} is not valid TOML: {error}.{_excerpt(text, str(error))} {advice}") from None
    except RecursionError:
        raise deep from None
    except ValueError:  # Python's own limit on digits
        raise huge from None
    for depth, values in enumerate(levels(table)):
        if depth > MOST_LEVELS:
            raise deep
        if any(type(value) is int and not -(2**63) <= value < 2**63 for value in values):
            raise huge
        longest = max((len(value) for value in values if isinstance(value, list)), default=0)
        require_at_most(longest, MOST_ITEMS, "items in one list", where, advice)
    return table


def _excerpt(text: str, error: str) -> str:
    """The line of a syntax error. Text that was pasted brings spaces and quotes that only look like TOML's."""
    if not (place := re.search(r"at line (\d+), column (\d+)\)$", error)):
        return ""
    line, column = text.split("\n")[int(place[1]) - 1], int(place[2]) - 1
    found = line[column : column + 1]
    odd = "" if found.isascii() else f", with a {unicodedata.name(found, 'special character').lower()}"
    return f" It reads {line[max(column - 40, 0) : column + 40]!r} there{odd}."


def levels(document: Any) -> Iterator[list[Any]]:
    """The document, then all that it holds directly, then all that those hold, and so on."""
    values = [document]
    while values:
        yield values
        holders = (
            value.values() if isinstance(value, dict) else value for value in values if isinstance(value, dict | list)
        )
        values = [value for held in holders for value in held]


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

"""Write a file whole or not at all."""

import contextlib
import secrets
from pathlib import Path

from normopt.errors import cannot_write


def write(path: Path, text: str) -> None:
    place = path.resolve()
    partial = place.with_name(f".{place.name}.{secrets.token_hex(4)}")
    try:
        place.parent.mkdir(parents=True, exist_ok=True)
        partial.write_text(text, "utf-8", errors="backslashreplace")
        partial.replace(place)
    except OSError as error:
        raise cannot_write(path, error) from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()

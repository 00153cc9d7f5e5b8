"""Tell what belongs to this machine or to its user, and so stays out of what is handed to others."""

import os
import re
from pathlib import PurePath

_PATH = re.compile(r"(?<![\w/.~])(?:~|\.\.)?/[^\s'\"`(),:;]+")


class Confidential(str):
    """A notice that names the user's files, with the `public` form that a bundle stores."""

    public: str

    @classmethod
    def of(cls, text: str, public: str) -> "Confidential":
        notice = cls(text)
        notice.public = public
        return notice


def prefixed(prefix: str, notice: str) -> str:
    return (
        Confidential.of(prefix + notice, prefix + notice.public)
        if isinstance(notice, Confidential)
        else prefix + notice
    )


def is_local_path(text: str) -> bool:
    """Whether it leads out of the working directory. A label such as /m/01g317 starts at no folder that is here."""
    parts = PurePath(text).parts
    return len(parts) > 1 and (parts[0] in ("~", "..") or (parts[0] == "/" and os.path.isdir(f"/{parts[1]}")))


def public_text(text: str, *folders: str) -> str:
    """Each path is cut down to its last name. One with spaces is known only if it starts in one of `folders`."""
    for folder in sorted((*folders, os.getcwd(), os.path.expanduser("~")), key=len, reverse=True):
        text = text.replace(f"{folder}/", "~/") if " " in folder else text
    return _PATH.sub(lambda found: PurePath(found[0]).name if is_local_path(found[0]) else found[0], text)

"""Refuse an exported file that could run code when it is opened."""

from pathlib import Path

import numpy as np

from normopt.errors import CheckFailed
from normopt.models.screening import suspects_in_pt2, suspects_in_torchscript


def refuse(path: Path, content: str) -> CheckFailed:
    return CheckFailed(f"{path.name} was not opened: it holds {content[:120]}, which could run code. Convert it again.")


def screen_pt2(path: Path) -> None:
    for suspect in suspects_in_pt2(path):
        raise refuse(path, suspect)


def screen_torchscript(path: Path) -> None:
    for suspect in suspects_in_torchscript(path):
        raise refuse(path, suspect)


def screen_stablehlo(path: Path) -> None:
    """normopt does not unpickle these arrays, but torch-xla's loader would."""
    for file in (*path.glob("data/*"), *path.glob("constants/*")):
        try:
            array = np.load(file, mmap_mode="r", allow_pickle=False)
        except ValueError:
            array = None
        if not isinstance(array, np.ndarray):
            raise refuse(path, f"{file.name}, a file that is not a plain array")

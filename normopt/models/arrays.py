"""Read .npy, .npz and .safetensors files a few items at a time."""

import contextlib
import math
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
import safetensors
import torch
from torch import Tensor

from normopt.errors import InputError, summary

SUFFIXES = (".npy", ".npz", ".safetensors")
_PIECE = 2**20  # elements


@dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    rows: Callable[[int, int], Tensor]  # the items from start to stop along the first axis


def held(x: Tensor | np.ndarray) -> Array:
    """An array that is in memory."""
    tensor = x.detach().cpu() if isinstance(x, Tensor) else torch.tensor(np.ascontiguousarray(x))
    return Array(tuple(tensor.shape), lambda start, stop: tensor[start:stop])


def _numpy_array(file: IO[bytes]) -> Array:
    formats = np.lib.format
    read_header = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    shape, column_major, dtype = read_header(file)
    origin = file.tell()

    def rows(start: int, stop: int) -> Tensor:
        if dtype.kind not in "fiub":
            raise ValueError(f"it holds {dtype} values, not numbers")
        count, row = min(stop, shape[0]) - start, math.prod(shape[1:])
        if column_major:  # an item lies all over the file, which is read a piece at a time
            file.seek(origin)
            step, block = max(1, _PIECE // shape[0]), np.empty((row, count), dtype)
            for first in range(0, row, step):
                piece = np.frombuffer(file.read(min(step, row - first) * shape[0] * dtype.itemsize), dtype)
                block[first : first + step] = piece.reshape(min(step, row - first), shape[0])[:, start:stop]
        else:
            file.seek(origin + start * row * dtype.itemsize)
            block = np.frombuffer(file.read(count * row * dtype.itemsize), dtype)
        items = block.reshape(-1).reshape((count, *shape[1:]), order="F" if column_major else "C")
        return torch.from_numpy(np.array(items, dtype.newbyteorder("="), order="C"))

    return Array(shape, rows)


@contextlib.contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, Array]]:
    """The file's arrays by name. Nothing is unpickled."""
    try:
        with contextlib.ExitStack() as files:
            if path.suffix.lower() == ".safetensors":
                store = files.enter_context(safetensors.safe_open(path, "pt"))
                slices = {name: store.get_slice(name) for name in store.keys()}  # noqa: SIM118 (it is not a dict)
                yield {
                    name: Array(tuple(s.get_shape()), lambda a, b, s=s: s[a : min(b, s.get_shape()[0])])  # type: ignore[misc]
                    for name, s in slices.items()
                }
            elif zipfile.is_zipfile(path):
                archive = files.enter_context(zipfile.ZipFile(path))
                members = {name: files.enter_context(archive.open(name)) for name in archive.namelist()}
                yield {name.removesuffix(".npy"): _numpy_array(member) for name, member in members.items()}
            else:
                yield {path.stem: _numpy_array(files.enter_context(path.open("rb")))}
    except InputError:
        raise
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
        way = "Rename it" if "not valid UTF-8" in str(error) else "Save it again"
        raise InputError(f"{path} cannot be read as arrays ({summary(error)}). {way}.") from error

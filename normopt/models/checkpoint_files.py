"""Read the tensors out of a checkpoint file, without running anything in it."""

import argparse
import collections
import datetime
import pathlib
import pickle
import re
import types
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from normopt.errors import InputError, summary


def _inert_types() -> list[Any]:
    """What training scripts save beside the weights. Building any of these only stores data."""
    scalar, array = np.float64(0).__reduce__()[0], np.zeros(0).__reduce__()[0]
    numpy_spellings = [
        (function, f"numpy.{core}.multiarray.{function.__name__}")  # type: ignore[union-attr]
        for function in (scalar, array)
        for core in ("core", "_core")
    ]
    dtypes = {type(np.dtype(code)) for code in "?bBhHiIlLqQefdUS"}
    paths = [(pathlib.PurePosixPath, f"pathlib.{name}Path") for name in ("Posix", "Windows", "PurePosix")]
    containers = [argparse.Namespace, types.SimpleNamespace, collections.defaultdict, dict, list, int, float, range]
    times = [datetime.datetime, datetime.date, datetime.timedelta]
    return [
        *numpy_spellings,
        np.ndarray,
        np.dtype,
        *dtypes,
        *paths,
        *containers,
        *times,
        torch.torch_version.TorchVersion,
    ]


def read(path: Path) -> dict[str, Tensor]:
    """Every tensor in the file, under its keys joined by dots: `{"model": {"fc.bias": t}}` gives `model.fc.bias`."""
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise InputError(f"Cannot read the checkpoint {path}: {error.strerror}.") from None
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull` to fetch them.")
    if head.lstrip().lower().startswith((b"<!doctype", b"<html")):
        raise InputError(f"{path} is a web page, not a checkpoint. Download the file itself.")
    if not head:
        raise InputError(f"{path} is empty. Save or download the checkpoint again.")
    tensors = dict(_flatten(_load(path, is_safetensors=head[8:9] == b"{"), ""))
    if not tensors:
        raise InputError(f"{path} holds no named tensors. Save it with torch.save(model.state_dict(), path).")
    return tensors


def _load(path: Path, is_safetensors: bool) -> Any:
    try:
        if is_safetensors:
            return safetensors.torch.load_file(path)
        with warnings.catch_warnings(action="ignore"), torch.serialization.safe_globals(_inert_types()):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        named = re.search(r"GLOBAL (\S+)", str(error))
        if isinstance(error, pickle.UnpicklingError) and named:
            raise InputError(
                f"{path} holds a pickled {named[1]}, and loading that could run code, so it is refused. "
                "If you trust the file, load it yourself and save only its state_dict."
            ) from error
        if "TorchScript" in str(error):
            raise InputError(f"{path} is a TorchScript program. Pass the state_dict that it was made from.") from error
        if isinstance(error, pickle.UnpicklingError) and zipfile.is_zipfile(path):
            raise InputError(
                f"{path} uses objects or a pickle protocol that torch's safe loader does not read. If you trust "
                "the file, load it yourself and save only its state_dict, with torch.save's default protocol."
            ) from error
        cause = "not a readable pickle" if isinstance(error, pickle.UnpicklingError) else summary(error)[:100]
        raise InputError(
            f"{path} is truncated, damaged or not a checkpoint ({cause}). Save or download it again."
        ) from error


def _flatten(tree: Any, prefix: str, depth: int = 0) -> Any:
    if isinstance(tree, Tensor) and prefix:
        yield prefix[:-1], tree
    elif isinstance(tree, Mapping | list | tuple) and depth < 8:  # a pickle may contain itself
        for key, child in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _flatten(child, f"{prefix}{key}.", depth + 1)

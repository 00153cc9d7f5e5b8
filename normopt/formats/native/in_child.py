"""Runs native files in a process that cannot import torch, as their users' will be."""

import sys
from typing import Any

import normopt_runtime

sys.modules["torch"] = None  # type: ignore[assignment]
_models: dict[int, normopt_runtime.Model] = {}


def load(number: int, path: str, threads: int, dropped: list[int]) -> None:
    for old in dropped:
        _models.pop(old, None)
    _models[number] = normopt_runtime.load(path, threads)


def run(number: int, arrays: list[Any]) -> Any:
    return _models[number](*arrays)

"""Where in a model's code something happened."""

from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType

_MACHINERY = ("torch", "normopt", "onnx", "onnxscript", "onnx_ir", "sympy", "contextlib", "functools")
_MODELS = ("normopt.sample_models", "normopt.formats.unscripting")  # the second runs a scripted model's code


def is_model_code(frame: FrameType) -> bool:
    name = frame.f_globals.get("__name__", "torch")
    return name.partition(".")[0] not in _MACHINERY or name.startswith(_MODELS)


def position(frames: Iterable[tuple[FrameType, int]]) -> tuple[CodeType, int] | None:
    """Like `place`, but to the instruction."""
    return next(((frame.f_code, frame.f_lasti) for frame, _ in frames if is_model_code(frame)), None)


def place(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The first of these frames that is the model's, as `file.py:12`."""
    return next((f"{Path(f.f_code.co_filename).name}:{line}" for f, line in frames if is_model_code(f)), None)
